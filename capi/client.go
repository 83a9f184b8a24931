package capi

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// mark makes a connection error match Cluster API's ErrClusterNotConnected too.
func mark(err error) error {
	if _, ok := remoteerr.Find(err); ok {
		return notConnected{err}
	}
	return err
}

// notConnected matches ErrClusterNotConnected through Is, and does not wrap it. kcpadapter.Result would
// take a wrapped sentinel for a second, unrelated error, and would return the error instead of a requeue.
type notConnected struct{ error }

func (e notConnected) Error() string {
	return clustercache.ErrClusterNotConnected.Error() + ": " + e.error.Error()
}
func (e notConnected) Unwrap() error      { return e.error }
func (notConnected) Is(target error) bool { return target == clustercache.ErrClusterNotConnected }

func marked[T any](value T, err error) (T, error) { return value, mark(err) }

// markingClient applies mark to the errors of calls. In an outage Cluster API's cached client
// serves old data, whereas the pool's client fails. Controllers keep their conditions when they
// see ErrClusterNotConnected, so they must get that error from a read as well as from a getter.
type markingClient struct{ client.Client }

func marking(c client.Client, err error) (client.Client, error) {
	if err != nil {
		return nil, mark(err)
	}
	return markingClient{apiclient.Decorate(c, func(ctx context.Context, call apiclient.ObjectCall) error {
		return mark(call(ctx, c))
	})}, nil
}

func (c markingClient) IsObjectNamespaced(object runtime.Object) (bool, error) {
	return marked(c.Client.IsObjectNamespaced(object))
}

func (c markingClient) RESTMapper() meta.RESTMapper { return markingMapper{c.Client.RESTMapper()} }

// markingMapper marks the errors of discovery.
type markingMapper struct{ meta.RESTMapper }

func (m markingMapper) Reset() { meta.MaybeResetRESTMapper(m.RESTMapper) }

func (m markingMapper) KindFor(resource schema.GroupVersionResource) (schema.GroupVersionKind, error) {
	return marked(m.RESTMapper.KindFor(resource))
}

func (m markingMapper) KindsFor(resource schema.GroupVersionResource) ([]schema.GroupVersionKind, error) {
	return marked(m.RESTMapper.KindsFor(resource))
}

func (m markingMapper) ResourceFor(resource schema.GroupVersionResource) (schema.GroupVersionResource, error) {
	return marked(m.RESTMapper.ResourceFor(resource))
}

func (m markingMapper) ResourcesFor(resource schema.GroupVersionResource) ([]schema.GroupVersionResource, error) {
	return marked(m.RESTMapper.ResourcesFor(resource))
}

func (m markingMapper) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	return marked(m.RESTMapper.RESTMapping(kind, versions...))
}

func (m markingMapper) RESTMappings(kind schema.GroupKind, versions ...string) ([]*meta.RESTMapping, error) {
	return marked(m.RESTMapper.RESTMappings(kind, versions...))
}

func (m markingMapper) ResourceSingularizer(resource string) (string, error) {
	return marked(m.RESTMapper.ResourceSingularizer(resource))
}
