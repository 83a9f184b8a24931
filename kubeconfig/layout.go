package kubeconfig

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Item is one credential: a key of a Secret, or inline bytes. The zero Item
// means that there is none. Printed or marshalled, it omits Data.
type Item struct {
	// Secret is the Secret that holds the credential.
	Secret types.NamespacedName
	// Key is the key in that Secret's data.
	Key string
	// Data, if not empty, is the credential itself, and no Secret is read.
	Data []byte
	// Origin is what messages call Data, such as the path of the file that it was read from. The
	// default is "inline data".
	Origin string
}

// inline reports whether Data is the credential. That includes empty but non-nil Data, as read from an empty file, if
// no Secret is named. Loading then fails, instead of treating the credential as not configured.
func (i Item) inline() bool { return len(i.Data) > 0 || i.Data != nil && i.Secret.Name == "" }

func (i Item) zero() bool {
	return !i.inline() && i.Key == "" && i.Secret == types.NamespacedName{}
}

// String says where the credential is.
func (i Item) String() string {
	switch {
	case i.inline():
		return cmp.Or(i.Origin, "inline data")
	case i.zero():
		return "none"
	default:
		return fmt.Sprintf("Secret %s, key %q", i.Secret, i.Key)
	}
}

// Format prints [Item.String], whatever the verb.
func (i Item) Format(f fmt.State, verb rune) { format(f, verb, i.String()) }

// MarshalJSON gives [Item.String], for the sake of structured loggers.
func (i Item) MarshalJSON() ([]byte, error) { return json.Marshal(i.String()) }

func format(f fmt.State, verb rune, text string) {
	if verb != 'q' {
		verb = 's'
	}
	_, _ = fmt.Fprintf(f, fmt.FormatString(f, verb), text)
}

// Layout says where one cluster's credentials are.
type Layout struct {
	// Kubeconfig gives access to the API server.
	Kubeconfig Item
	// EtcdCA is the PEM bundle that verifies etcd. All of it is trusted.
	EtcdCA Item
	// EtcdCAKey is the key of one CA in EtcdCA. If it is there, the client
	// certificate is minted.
	EtcdCAKey Item
	// EtcdClientCert and EtcdClientKey are the client certificate, with any
	// intermediates, and its key. They are read only when there is neither a
	// [Signer] nor a CA key.
	EtcdClientCert, EtcdClientKey Item
	// EtcdUser and EtcdPassword log in to an etcd that has authentication on. Give both or neither. A line break at
	// the end of a value is ignored. With them a client certificate is optional: to do without one, leave EtcdCAKey,
	// EtcdClientCert and EtcdClientKey zero.
	//
	// The password may be there before etcd's authentication is turned on. All clients of one cluster share a token for as
	// long as etcd accepts it, and each login adds an entry to etcd's log. A call whose token is refused is sent again
	// after a login. etcd gives no token without a quorum.
	EtcdUser, EtcdPassword Item
}

// ClusterAPILayout returns Cluster API's layout: the Secrets <name>-kubeconfig, <name>-etcd and
// <name>-apiserver-etcd-client, all in the cluster's namespace. The last is used only if <name>-etcd
// does not have the CA's key.
func ClusterAPILayout(cluster types.NamespacedName) Layout {
	item := func(suffix, key string) Item {
		return Item{Secret: types.NamespacedName{Namespace: cluster.Namespace, Name: cluster.Name + suffix}, Key: key}
	}
	return Layout{
		Kubeconfig:     item("-kubeconfig", "value"),
		EtcdCA:         item("-etcd", corev1.TLSCertKey),
		EtcdCAKey:      item("-etcd", corev1.TLSPrivateKeyKey),
		EtcdClientCert: item("-apiserver-etcd-client", corev1.TLSCertKey),
		EtcdClientKey:  item("-apiserver-etcd-client", corev1.TLSPrivateKeyKey),
	}
}

// Secrets returns each Secret that the layout names, once. These are the Secrets to watch for changes.
func (l Layout) Secrets() []types.NamespacedName {
	var names []types.NamespacedName
	for _, item := range []Item{l.Kubeconfig, l.EtcdCA, l.EtcdCAKey, l.EtcdClientCert, l.EtcdClientKey, l.EtcdUser, l.EtcdPassword} {
		if !item.inline() && item.Secret.Name != "" && !slices.Contains(names, item.Secret) {
			names = append(names, item.Secret)
		}
	}
	return names
}

// ErrNotFound means that a Secret is certainly absent. A [Source] must not return it for a cache miss or a failed read,
// since the pool closes connections when their Secret is gone.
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
	// Cached, if set, serves the reads that are not Live. Reader is asked when Cached fails, is slow, or has no data
	// for the Secret.
	Cached client.Reader
}

// cacheWait bounds a read from Secrets.Cached, so that a cache that has not synced cannot use up the whole deadline.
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
		// Only the API server's own NotFound shows that the Secret is absent. A 404 with no Status in its body, as from
		// a gateway with no backend, is an unexpected server error and goes to the default case.
		return nil, ErrNotFound
	default:
		return nil, err
	}
}
