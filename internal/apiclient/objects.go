package apiclient

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// objects is controller-runtime's client, with discovery as part of each call.
//
// That client looks up a kind with no context, and under a lock that all kinds
// share. So it gets a mapper that never asks the server. A call for a kind that
// is not known yet fails before anything is sent, and is made again here.
type objects struct {
	client.Client
	mapper   *mapper.Mapper
	settings *cluster.Settings
	scope    state.Scope
}

// NewObjectClient is client.New for a cluster of the pool.
func NewObjectClient(
	name string, config *rest.Config, options client.Options, m *mapper.Mapper, settings *cluster.Settings,
) (client.Client, error) {
	options.Mapper = m.Offline()
	inner, err := client.New(config, options)
	if err != nil {
		return nil, err
	}
	return &objects{Client: inner, mapper: m, settings: settings, scope: state.Scope{Cluster: name, Target: remoteerr.APIServer}}, nil
}

func (o *objects) call(ctx context.Context, try func(context.Context) error) error {
	ctx = o.settings.WithBudget(ctx)
	for {
		err := try(ctx)
		if err == context.DeadlineExceeded { //nolint:errorlint // client-go returns the bare one if it has not begun the request.
			return cluster.GaveUp(ctx, o.scope, "an answer")
		}
		unknown, undiscovered := errors.AsType[*mapper.UndiscoveredError](err)
		if !undiscovered {
			return err
		}
		err = o.mapper.Discover(ctx, unknown.Kind, cluster.Allow(ctx, task.Never))
		if err != nil {
			return err
		}
	}
}

func (o *objects) RESTMapper() meta.RESTMapper { return o.mapper }

func (o *objects) IsObjectNamespaced(object runtime.Object) (bool, error) {
	return apiutil.IsObjectNamespaced(object, o.Scheme(), o.mapper)
}

func (o *objects) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.Get(ctx, key, object, options...) })
}

func (o *objects) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.List(ctx, list, options...) })
}

func (o *objects) Apply(ctx context.Context, object runtime.ApplyConfiguration, options ...client.ApplyOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.Apply(ctx, object, options...) })
}

func (o *objects) Create(ctx context.Context, object client.Object, options ...client.CreateOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.Create(ctx, object, options...) })
}

func (o *objects) Update(ctx context.Context, object client.Object, options ...client.UpdateOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.Update(ctx, object, options...) })
}

func (o *objects) Patch(ctx context.Context, object client.Object, patch client.Patch, options ...client.PatchOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.Patch(ctx, object, patch, options...) })
}

func (o *objects) Delete(ctx context.Context, object client.Object, options ...client.DeleteOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.Delete(ctx, object, options...) })
}

func (o *objects) DeleteAllOf(ctx context.Context, object client.Object, options ...client.DeleteAllOfOption) error {
	return o.call(ctx, func(ctx context.Context) error { return o.Client.DeleteAllOf(ctx, object, options...) })
}

func (o *objects) Status() client.SubResourceWriter { return o.SubResource("status") }

func (o *objects) SubResource(name string) client.SubResourceClient {
	return &subResource{SubResourceClient: o.Client.SubResource(name), objects: o}
}

type subResource struct {
	client.SubResourceClient
	objects *objects
}

func (s *subResource) Get(ctx context.Context, object, sub client.Object, options ...client.SubResourceGetOption) error {
	return s.objects.call(ctx, func(ctx context.Context) error { return s.SubResourceClient.Get(ctx, object, sub, options...) })
}

func (s *subResource) Create(ctx context.Context, object, sub client.Object, options ...client.SubResourceCreateOption) error {
	return s.objects.call(ctx, func(ctx context.Context) error { return s.SubResourceClient.Create(ctx, object, sub, options...) })
}

func (s *subResource) Update(ctx context.Context, object client.Object, options ...client.SubResourceUpdateOption) error {
	return s.objects.call(ctx, func(ctx context.Context) error { return s.SubResourceClient.Update(ctx, object, options...) })
}

func (s *subResource) Patch(ctx context.Context, object client.Object, patch client.Patch, options ...client.SubResourcePatchOption) error {
	return s.objects.call(ctx, func(ctx context.Context) error { return s.SubResourceClient.Patch(ctx, object, patch, options...) })
}

func (s *subResource) Apply(ctx context.Context, object runtime.ApplyConfiguration, options ...client.SubResourceApplyOption) error {
	return s.objects.call(ctx, func(ctx context.Context) error { return s.SubResourceClient.Apply(ctx, object, options...) })
}
