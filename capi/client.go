package capi

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// mark makes a connection error match Cluster API's sentinel too.
func mark(err error) error {
	if _, ok := remoteerr.Find(err); ok {
		return notConnected{err}
	}
	return err
}

// notConnected matches the sentinel without wrapping it, which kcpadapter.Result
// would take for a second error and one that it must not hide.
type notConnected struct{ error }

func (e notConnected) Error() string {
	return clustercache.ErrClusterNotConnected.Error() + ": " + e.error.Error()
}
func (e notConnected) Unwrap() error      { return e.error }
func (notConnected) Is(target error) bool { return target == clustercache.ErrClusterNotConnected }

func marked[T any](value T, err error) (T, error) { return value, mark(err) }

// markingClient marks the errors of calls. Cluster API's cached client serves old
// data in an outage and the pool's fails, so controllers that keep their
// conditions on the sentinel must get it from a read as well as from a getter.
type markingClient struct{ client.Client }

func marking(c client.Client, err error) (client.Client, error) {
	if err != nil {
		return nil, mark(err)
	}
	return markingClient{c}, nil
}

func (c markingClient) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	return mark(c.Client.Get(ctx, key, object, options...))
}

func (c markingClient) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return mark(c.Client.List(ctx, list, options...))
}

func (c markingClient) Apply(ctx context.Context, config runtime.ApplyConfiguration, options ...client.ApplyOption) error {
	return mark(c.Client.Apply(ctx, config, options...))
}

func (c markingClient) Create(ctx context.Context, object client.Object, options ...client.CreateOption) error {
	return mark(c.Client.Create(ctx, object, options...))
}

func (c markingClient) Update(ctx context.Context, object client.Object, options ...client.UpdateOption) error {
	return mark(c.Client.Update(ctx, object, options...))
}

func (c markingClient) Patch(ctx context.Context, object client.Object, patch client.Patch, options ...client.PatchOption) error {
	return mark(c.Client.Patch(ctx, object, patch, options...))
}

func (c markingClient) Delete(ctx context.Context, object client.Object, options ...client.DeleteOption) error {
	return mark(c.Client.Delete(ctx, object, options...))
}

func (c markingClient) DeleteAllOf(ctx context.Context, object client.Object, options ...client.DeleteAllOfOption) error {
	return mark(c.Client.DeleteAllOf(ctx, object, options...))
}

func (c markingClient) IsObjectNamespaced(object runtime.Object) (bool, error) {
	return marked(c.Client.IsObjectNamespaced(object))
}

func (c markingClient) RESTMapper() meta.RESTMapper { return markingMapper{c.Client.RESTMapper()} }

func (c markingClient) Status() client.SubResourceWriter { return c.SubResource("status") }

func (c markingClient) SubResource(name string) client.SubResourceClient {
	return markingSubResource{c.Client.SubResource(name)}
}

type markingSubResource struct{ client.SubResourceClient }

func (c markingSubResource) Get(ctx context.Context, object, sub client.Object, options ...client.SubResourceGetOption) error {
	return mark(c.SubResourceClient.Get(ctx, object, sub, options...))
}

func (c markingSubResource) Apply(ctx context.Context, config runtime.ApplyConfiguration, options ...client.SubResourceApplyOption) error {
	return mark(c.SubResourceClient.Apply(ctx, config, options...))
}

func (c markingSubResource) Create(ctx context.Context, object, sub client.Object, options ...client.SubResourceCreateOption) error {
	return mark(c.SubResourceClient.Create(ctx, object, sub, options...))
}

func (c markingSubResource) Update(ctx context.Context, object client.Object, options ...client.SubResourceUpdateOption) error {
	return mark(c.SubResourceClient.Update(ctx, object, options...))
}

func (c markingSubResource) Patch(ctx context.Context, object client.Object, patch client.Patch, options ...client.SubResourcePatchOption) error {
	return mark(c.SubResourceClient.Patch(ctx, object, patch, options...))
}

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
