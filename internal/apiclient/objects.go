package apiclient

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/mapper"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// objects is controller-runtime's client, with discovery as part of each call.
//
// controller-runtime's client looks up a kind with no context, and under a lock that all kinds share. A slow lookup
// would ignore the caller's deadline, and hold up calls for other kinds. So that client is given a mapper that never
// asks the server. A call for an unknown kind then fails before anything is sent, and objects.call discovers the kind
// and repeats the call.
type objects struct {
	client.Client
	config  *rest.Config
	options client.Options
	// latest is replaced after each Reset of the mapper, because controller-runtime's client never forgets a mapping.
	latest atomic.Pointer[knowingClient]
	mapper *mapper.Mapper
	budget cluster.Budget
	scope  rules.Scope
}

// knowingClient is a client, and the mapper's generation at the time when the client was made.
type knowingClient struct {
	client.Client
	generation int
}

// NewObjectClient is client.New for a cluster of the pool.
func NewObjectClient(
	name string, config *rest.Config, options client.Options, m *mapper.Mapper, budget cluster.Budget,
) (client.Client, error) {
	options.Mapper = m.Offline()
	inner, err := client.New(config, options)
	if err != nil {
		return nil, err
	}
	o := &objects{config: config, options: options, mapper: m, budget: budget, scope: rules.Scope{Cluster: name, Target: remoteerr.APIServer}}
	o.Client = Decorate(inner, o.call)
	o.latest.Store(&knowingClient{Client: inner, generation: m.Generation()})
	return o, nil
}

// current returns a client that holds no mapping from before the mapper's latest Reset.
func (o *objects) current() (client.Client, error) {
	generation := o.mapper.Generation()
	if latest := o.latest.Load(); latest.generation == generation {
		return latest.Client, nil
	}
	inner, err := client.New(o.config, o.options)
	if err == nil {
		o.latest.Store(&knowingClient{Client: inner, generation: generation})
	}
	return inner, err
}

// lacksResource reports whether err says that the server has no such resource, as opposed to no such object. That can
// mean that the mapping is out of date, because a CRD was recreated with another plural or scope.
func lacksResource(err error) bool {
	failure, isStatus := errors.AsType[*apierrors.StatusError](err)
	if !isStatus || !apierrors.IsNotFound(err) {
		return false
	}
	details := failure.ErrStatus.Details
	return details == nil || details.Name == "" && details.Kind == "" || apierrors.IsUnexpectedServerError(err)
}

// call runs try, and runs it again after discovering a kind that was not known. If the server lacks the resource, the
// mapping may be out of date, so call also resets the mapper and tries again, but only once.
func (o *objects) call(ctx context.Context, try ObjectCall) error {
	ctx = o.budget.Begin(ctx)
	for rediscovered := false; ; {
		inner, err := o.current()
		if err != nil {
			return err
		}
		err = try(ctx, inner)
		if lacksResource(err) && !rediscovered {
			rediscovered = true
			o.mapper.Reset()
			continue
		}
		if err == context.DeadlineExceeded { //nolint:errorlint // client-go returns it unwrapped if the request has not begun.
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

func (o *objects) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	err := o.Client.List(ctx, list, options...)
	if err == nil && strays(list, new(client.ListOptions).ApplyOptions(options).Namespace) {
		o.mapper.Reset()
		return o.Client.List(ctx, list, options...)
	}
	return err
}

// strays reports whether a list for one namespace holds an object from another. That happens if a cluster-scoped kind
// has become namespaced: the path in the old mapping now lists all namespaces.
func strays(list client.ObjectList, namespace string) bool {
	if namespace == "" {
		return false
	}
	items, _ := meta.ExtractList(list) // The client has just filled it.
	return slices.ContainsFunc(items, func(item runtime.Object) bool {
		object, ok := item.(client.Object)
		return ok && object.GetNamespace() != "" && object.GetNamespace() != namespace
	})
}

// Decorate returns a controller-runtime client whose calls to the server all pass through around. around makes each
// call on a client of its choice, and may repeat the call. Methods that need no server go straight to c.
func Decorate(c client.Client, around func(context.Context, ObjectCall) error) client.Client {
	return decorated{c, around}
}

type decorated struct {
	client.Client
	around func(context.Context, ObjectCall) error
}

// An ObjectCall is one call of a client's method, with its arguments.
type ObjectCall func(context.Context, client.Client) error

func (d decorated) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.Get(ctx, key, object, options...) })
}

func (d decorated) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.List(ctx, list, options...) })
}

func (d decorated) Apply(ctx context.Context, object runtime.ApplyConfiguration, options ...client.ApplyOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.Apply(ctx, object, options...) })
}

func (d decorated) Create(ctx context.Context, object client.Object, options ...client.CreateOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.Create(ctx, object, options...) })
}

func (d decorated) Update(ctx context.Context, object client.Object, options ...client.UpdateOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.Update(ctx, object, options...) })
}

func (d decorated) Patch(ctx context.Context, object client.Object, patch client.Patch, options ...client.PatchOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.Patch(ctx, object, patch, options...) })
}

func (d decorated) Delete(ctx context.Context, object client.Object, options ...client.DeleteOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.Delete(ctx, object, options...) })
}

func (d decorated) DeleteAllOf(ctx context.Context, object client.Object, options ...client.DeleteAllOfOption) error {
	return d.around(ctx, func(ctx context.Context, c client.Client) error { return c.DeleteAllOf(ctx, object, options...) })
}

func (d decorated) Status() client.SubResourceWriter { return d.SubResource("status") }

func (d decorated) SubResource(name string) client.SubResourceClient {
	return &subResource{SubResourceClient: d.Client.SubResource(name), name: name, around: d.around}
}

type subResource struct {
	client.SubResourceClient
	name   string
	around func(context.Context, ObjectCall) error
}

func (s *subResource) Get(ctx context.Context, object, sub client.Object, options ...client.SubResourceGetOption) error {
	return s.around(ctx, func(ctx context.Context, c client.Client) error {
		return c.SubResource(s.name).Get(ctx, object, sub, options...)
	})
}

func (s *subResource) Create(ctx context.Context, object, sub client.Object, options ...client.SubResourceCreateOption) error {
	return s.around(ctx, func(ctx context.Context, c client.Client) error {
		return c.SubResource(s.name).Create(ctx, object, sub, options...)
	})
}

func (s *subResource) Update(ctx context.Context, object client.Object, options ...client.SubResourceUpdateOption) error {
	return s.around(ctx, func(ctx context.Context, c client.Client) error {
		return c.SubResource(s.name).Update(ctx, object, options...)
	})
}

func (s *subResource) Patch(ctx context.Context, object client.Object, patch client.Patch, options ...client.SubResourcePatchOption) error {
	return s.around(ctx, func(ctx context.Context, c client.Client) error {
		return c.SubResource(s.name).Patch(ctx, object, patch, options...)
	})
}

func (s *subResource) Apply(ctx context.Context, object runtime.ApplyConfiguration, options ...client.SubResourceApplyOption) error {
	return s.around(ctx, func(ctx context.Context, c client.Client) error {
		return c.SubResource(s.name).Apply(ctx, object, options...)
	})
}
