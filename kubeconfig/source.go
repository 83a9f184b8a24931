package kubeconfig

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// ErrNotFound means that a Secret is certainly absent. A [Source] must not
// return it for a cache miss or a failed read, since it closes connections.
var ErrNotFound = errors.New("the Secret does not exist")

// Source reads Secrets, from Kubernetes or from any other store.
type Source interface {
	// Read returns the data of one Secret, or an error that wraps
	// [ErrNotFound]. It is called concurrently and must return when ctx ends.
	// The caller neither changes nor keeps the data. The text of an error is
	// shown to users, so it must hold no credential.
	Read(ctx context.Context, req Request) (map[string][]byte, error)
}

// Request asks a [Source] for one Secret.
type Request struct {
	// Cluster is the cluster whose credentials are wanted.
	Cluster types.NamespacedName
	// Secret is the Secret to read.
	Secret types.NamespacedName
	// Live asks the Source to bypass its caches.
	Live bool
}

// SourceFunc is a function that serves as a [Source].
type SourceFunc func(ctx context.Context, req Request) (map[string][]byte, error)

// Read calls f.
func (f SourceFunc) Read(ctx context.Context, req Request) (map[string][]byte, error) {
	return f(ctx, req)
}

// Secrets is the [Source] that reads Kubernetes Secrets.
type Secrets struct {
	// Reader reads from the API server, as a manager's GetAPIReader does. Its
	// NotFound is taken as certain, so it must not be a cache.
	Reader client.Reader
	// Cached, if set, serves the reads that are not Live. Reader is asked when
	// it fails, is slow, or has no data for the Secret.
	Cached client.Reader
}

// cacheWait keeps a cache that has not synced from using up the whole deadline.
const cacheWait = time.Second

// Read implements [Source].
func (s Secrets) Read(ctx context.Context, req Request) (map[string][]byte, error) {
	if s.Reader == nil {
		return nil, errors.New("kubeconfig.Secrets has no Reader")
	}
	if s.Cached != nil && !req.Live {
		cacheCtx, cancel := context.WithTimeout(ctx, cacheWait)
		defer cancel()
		var cached corev1.Secret
		if err := s.Cached.Get(cacheCtx, req.Secret, &cached); err == nil && len(cached.Data) > 0 {
			return cached.Data, nil
		}
	}
	var secret corev1.Secret
	switch err := s.Reader.Get(ctx, req.Secret, &secret); {
	case err == nil:
		return secret.Data, nil
	case apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err):
		// A bare 404, as from a gateway with no backend, proves nothing.
		return nil, ErrNotFound
	default:
		return nil, err
	}
}
