// Package mapper finds the resources that a cluster serves for each kind.
package mapper

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// Mapper is a RESTMapper that discovers on demand, and can forget what it knows.
//
// Clients and caches only ask for the resource of a kind in a given version. That takes one small request, made under
// no lock. Any other lookup needs discovery of the whole API, whose result takes some 300 KiB of memory for each
// cluster.
type Mapper struct {
	config *rest.Config
	client *http.Client

	mu    sync.Mutex
	known *knowledge
	// asking lets one Discover at a time ask for each kind.
	asking map[schema.GroupVersionKind]*semaphore.Weighted

	resets atomic.Int64
}

// knowledge is what a Mapper has discovered since its last Reset. An answer is stored in the knowledge that was current
// when the request began, so the answer to a request from before a Reset is forgotten too.
type knowledge struct {
	mappings map[schema.GroupVersionKind]meta.RESTMapping // under the Mapper's mutex
	full     func() (meta.RESTMapper, error)
}

// New returns a Mapper that knows nothing yet.
func New(config *rest.Config, client *http.Client) *Mapper {
	m := &Mapper{config: config, client: client, asking: map[schema.GroupVersionKind]*semaphore.Weighted{}}
	m.Reset()
	return m
}

// Reset forgets all that was discovered.
func (m *Mapper) Reset() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.known = &knowledge{
		mappings: map[schema.GroupVersionKind]meta.RESTMapping{},
		full:     sync.OnceValues(func() (meta.RESTMapper, error) { return apiutil.NewDynamicRESTMapper(m.config, m.client) }),
	}
	m.resets.Add(1)
}

// Generation changes with each Reset.
func (m *Mapper) Generation() int { return int(m.resets.Load()) }

// ask puts a question to the mapper that does full discovery, which is made on first use after each Reset.
func ask[T any](m *Mapper, question func(meta.RESTMapper) (T, error)) (T, error) {
	m.mu.Lock()
	known := m.known
	m.mu.Unlock()
	full, err := known.full()
	if err != nil {
		var none T
		return none, err
	}
	return question(full)
}

// KindFor implements meta.RESTMapper.
func (m *Mapper) KindFor(resource schema.GroupVersionResource) (schema.GroupVersionKind, error) {
	return ask(m, func(i meta.RESTMapper) (schema.GroupVersionKind, error) { return i.KindFor(resource) })
}

// KindsFor implements meta.RESTMapper.
func (m *Mapper) KindsFor(resource schema.GroupVersionResource) ([]schema.GroupVersionKind, error) {
	return ask(m, func(i meta.RESTMapper) ([]schema.GroupVersionKind, error) { return i.KindsFor(resource) })
}

// ResourceFor implements meta.RESTMapper.
func (m *Mapper) ResourceFor(input schema.GroupVersionResource) (schema.GroupVersionResource, error) {
	return ask(m, func(i meta.RESTMapper) (schema.GroupVersionResource, error) { return i.ResourceFor(input) })
}

// ResourcesFor implements meta.RESTMapper.
func (m *Mapper) ResourcesFor(input schema.GroupVersionResource) ([]schema.GroupVersionResource, error) {
	return ask(m, func(i meta.RESTMapper) ([]schema.GroupVersionResource, error) { return i.ResourcesFor(input) })
}

// RESTMapping implements meta.RESTMapper.
func (m *Mapper) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	if len(versions) == 1 && versions[0] != "" {
		return m.Mapping(context.Background(), kind.WithVersion(versions[0]))
	}
	return ask(m, func(i meta.RESTMapper) (*meta.RESTMapping, error) { return i.RESTMapping(kind, versions...) })
}

// RESTMappings implements meta.RESTMapper.
func (m *Mapper) RESTMappings(kind schema.GroupKind, versions ...string) ([]*meta.RESTMapping, error) {
	return ask(m, func(i meta.RESTMapper) ([]*meta.RESTMapping, error) { return i.RESTMappings(kind, versions...) })
}

// ResourceSingularizer implements meta.RESTMapper.
func (m *Mapper) ResourceSingularizer(resource string) (string, error) {
	return ask(m, func(i meta.RESTMapper) (string, error) { return i.ResourceSingularizer(resource) })
}

// The rest of this file finds the resource of a single kind. Unlike meta.RESTMapper's methods, it can use a context.

// Offline returns a mapper that fails with an [UndiscoveredError] instead of asking the server for a kind's resource.
func (m *Mapper) Offline() meta.RESTMapper {
	return offline{m}
}

// UndiscoveredError means that a kind is not known yet. Call [Mapper.Discover], and try again.
type UndiscoveredError struct{ Kind schema.GroupVersionKind }

func (e *UndiscoveredError) Error() string { return e.Kind.String() + " has not been discovered" }

type offline struct{ *Mapper }

func (o offline) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	if len(versions) != 1 {
		return o.Mapper.RESTMapping(kind, versions...)
	}
	if _, mapping := o.lookup(kind.WithVersion(versions[0])); mapping != nil {
		return mapping, nil
	}
	return nil, &UndiscoveredError{Kind: kind.WithVersion(versions[0])}
}

// Only returns a fixed mapper that knows one kind and its list kind, and never asks the server.
func Only(mapping *meta.RESTMapping) meta.RESTMapper {
	kind := mapping.GroupVersionKind
	only := meta.NewDefaultRESTMapper([]schema.GroupVersion{mapping.GroupVersionKind.GroupVersion()})
	for _, name := range []string{kind.Kind + "List", kind.Kind} {
		only.AddSpecific(mapping.GroupVersionKind.GroupVersion().WithKind(name), mapping.Resource, mapping.Resource, mapping.Scope)
	}
	return only
}

// Discover asks the server for a kind's resource, unless that is known already. Callers for the same kind go one at a
// time, so that the first makes the request and the others find its answer. A caller stops waiting for the others when
// ctx ends or patience has passed. It then calls Mapping all the same, so that the error for running out of time comes
// from the transport, as it does for any other request.
func (m *Mapper) Discover(ctx context.Context, kind schema.GroupVersionKind, patience time.Duration) error {
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	m.mu.Lock()
	if m.asking[kind] == nil {
		m.asking[kind] = semaphore.NewWeighted(1)
	}
	asking := m.asking[kind]
	m.mu.Unlock()
	if asking.Acquire(waiting, 1) == nil {
		defer asking.Release(1)
	}
	_, err := m.Mapping(ctx, kind)
	return err
}

// lookup returns the present knowledge, and the kind's mapping or nil.
func (m *Mapper) lookup(kind schema.GroupVersionKind) (*knowledge, *meta.RESTMapping) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if mapping, ok := m.known.mappings[kind]; ok {
		return m.known, &mapping
	}
	return m.known, nil
}

// Mapping returns the resource of a kind, and asks the server if that is not known.
func (m *Mapper) Mapping(ctx context.Context, kind schema.GroupVersionKind) (*meta.RESTMapping, error) {
	return m.MappingThrough(ctx, m.client.Transport, kind)
}

// MappingThrough is like Mapping, but sends its request through another transport to the same server.
func (m *Mapper) MappingThrough(ctx context.Context, transport http.RoundTripper, kind schema.GroupVersionKind) (*meta.RESTMapping, error) {
	known, mapping := m.lookup(kind)
	if mapping != nil {
		return mapping, nil
	}
	client := *m.client
	client.Transport = withContext{ctx, transport}
	mapping, err := m.request(&client, kind)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	known.mappings[kind] = *mapping
	return mapping, nil
}

func (m *Mapper) request(httpClient *http.Client, kind schema.GroupVersionKind) (*meta.RESTMapping, error) {
	if kind.Version == "" { // Use the server's preferred version.
		full, err := apiutil.NewDynamicRESTMapper(m.config, httpClient)
		if err != nil {
			return nil, err
		}
		return full.RESTMapping(kind.GroupKind())
	}
	client, err := discovery.NewDiscoveryClientForConfigAndClient(m.config, httpClient)
	if err != nil {
		return nil, err
	}
	served, err := client.ServerResourcesForGroupVersion(kind.GroupVersion().String())
	if apierrors.IsNotFound(err) {
		served = &metav1.APIResourceList{}
	} else if err != nil {
		return nil, err
	}
	// Like client-go's mapper, this one also maps list kinds, such as PodList.
	for _, name := range []string{kind.Kind, strings.TrimSuffix(kind.Kind, "List")} {
		i := slices.IndexFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Kind == name && !strings.Contains(r.Name, "/") })
		if i < 0 {
			continue
		}
		resource := served.APIResources[i]
		mapping := &meta.RESTMapping{Resource: kind.GroupVersion().WithResource(resource.Name), GroupVersionKind: kind, Scope: meta.RESTScopeRoot}
		if resource.Namespaced {
			mapping.Scope = meta.RESTScopeNamespace
		}
		return mapping, nil
	}
	return nil, &meta.NoKindMatchError{GroupKind: kind.GroupKind(), SearchedVersions: []string{kind.Version}}
}

// withContext gives a context to the requests of client-go's discovery, which takes none.
type withContext struct {
	ctx  context.Context
	next http.RoundTripper
}

func (w withContext) RoundTrip(req *http.Request) (*http.Response, error) {
	return w.next.RoundTrip(req.WithContext(w.ctx))
}
