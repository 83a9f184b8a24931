package kubeconfig

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Loader loads one cluster's credentials. It is a plain value, cheap to make
// for each load. Its methods block only in the Source and the Signer, to read a
// RESTConfig's files, and to generate a key.
type Loader struct {
	// Source reads the Secrets. A layout of inline items needs none.
	Source Source
	// Cluster is passed to the Source and the Signer, and named in errors.
	Cluster types.NamespacedName
	// Layout says where the credentials are. It has no default.
	Layout Layout
	// RESTConfig, if set, takes the place of Layout.Kubeconfig. It is trusted, so it may name files and programs. It is
	// never changed.
	RESTConfig *rest.Config
	// Policy lists the risks that the credentials may take.
	Policy Policy
	// Certificate shapes the minted etcd client certificate.
	Certificate CertificateOptions
	// Live asks the Source to bypass its caches.
	Live bool
}

// maxValue is Kubernetes' own limit on a Secret.
const maxValue = 1 << 20

// load is one call of a Loader. It remembers what it read, so that a
// certificate and its key come from the same version of their Secret.
type load struct {
	Loader
	target  remoteerr.Target
	secrets map[types.NamespacedName]readResult
}

type readResult struct {
	data map[string][]byte
	err  error
}

func (l Loader) start(target remoteerr.Target) *load {
	return &load{Loader: l, target: target, secrets: map[types.NamespacedName]readResult{}}
}

func (l *load) secret(ctx context.Context, name types.NamespacedName) readResult {
	result, ok := l.secrets[name]
	if !ok {
		if l.Source == nil {
			return readResult{err: errors.New("the Loader has no Source")}
		}
		result.data, result.err = task.Guard("the Source", func() (map[string][]byte, error) {
			return l.Source.Read(ctx, Request{Cluster: l.Cluster, Secret: name, Live: l.Live})
		})
		l.secrets[name] = result
	}
	return result
}

// read returns an item's value, which is not blank, as UTF-8 text.
func (l *load) read(ctx context.Context, item Item) (string, error) {
	value := item.Data
	if !item.inline() {
		if item.Secret.Name == "" || item.Key == "" {
			return "", l.invalid(item, errors.New("the layout is incomplete; give both the Secret's name and the key"))
		}
		secret := l.secret(ctx, item.Secret)
		if errors.Is(secret.err, ErrNotFound) {
			return "", l.hookFailed(fmt.Errorf("%s: %w; create it, or wait until the cluster's provider has", item, secret.err), true)
		}
		if secret.err != nil {
			return "", l.hookFailed(fmt.Errorf("%s: cannot be read: %w; check that its store is reachable and that the operator may get it", item, secret.err), false)
		}
		var ok bool
		if value, ok = secret.data[item.Key]; !ok {
			return "", l.fail(remoteerr.CredentialsMissing, fmt.Errorf("%s: %w (it has %.64q); add it, or correct the layout",
				item, errNoKey, slices.Sorted(maps.Keys(secret.data))))
		}
	}
	if len(value) > maxValue {
		return "", l.invalid(item, fmt.Errorf("the value has %d bytes, over the limit of 1 MiB; store only this cluster's credential there", len(value)))
	}
	text := decodeText(value)
	if text == "" {
		return "", l.invalid(item, fmt.Errorf("%w; store the credential there", errEmpty))
	}
	return text, nil
}

// ErrExpired matches the error of a load that failed because a certificate has
// expired. Its reason is CredentialsInvalid.
var ErrExpired = errors.New("expired")

var (
	errNoKey = errors.New("the Secret has no such key")
	errEmpty = errors.New("the value is empty")
)

func (l *load) fail(reason remoteerr.Reason, cause error) error {
	err := remoteerr.New(l.target, reason, cause)
	if l.Cluster.Name != "" {
		err.Name = l.Cluster.String()
	}
	return err
}

func (l *load) invalid(item Item, cause error) error {
	return l.fail(remoteerr.CredentialsInvalid, fmt.Errorf("%s: %w", item, cause))
}

// hookFailed reports the failure of a Source or a Signer, which may have chosen its own Reason and RetryAfter. absent
// says whether the error is to match ErrNotFound.
func (l *load) hookFailed(cause error, absent bool) error {
	hidden := &hookError{text: cause.Error(), cause: cause, absent: absent}
	err, _ := remoteerr.Find(l.fail(remoteerr.CredentialsMissing, hidden))
	if chosen, ok := remoteerr.Find(cause); ok {
		err.Reason = chosen.Reason
		if chosen.RetryAfter > 0 {
			err.RetryAfter = chosen.RetryAfter
		}
		if chosen.Err != nil {
			hidden.text = strings.Replace(hidden.text, chosen.Error(), chosen.Err.Error(), 1)
		}
	}
	return err
}

// hookError wraps the error of a Source or a Signer. errors.Is and errors.As reach the cause, but not its API status,
// because a reconciler would mistake the management cluster's NotFound for an answer from the remote cluster. It has no
// Unwrap method, which would expose that status.
type hookError struct {
	text   string
	cause  error
	absent bool
}

func (e *hookError) Error() string { return e.text }

func (e *hookError) Is(target error) bool {
	if target == ErrNotFound {
		return e.absent
	}
	return errors.Is(e.cause, target)
}

func (e *hookError) As(target any) bool {
	switch target.(type) {
	case *apierrors.APIStatus, **apierrors.StatusError:
		return false
	default:
		return errors.As(e.cause, target)
	}
}
