// Package mapper finds the resources that a cluster serves for each kind.
package mapper

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// Mapper is a RESTMapper that discovers on demand, and can forget what it knows.
//
// Clients and caches only ask for the resource of a kind in a given version.
// That takes one small request, under no lock. Any other question takes full
// discovery, which holds some 300 KiB for each cluster.
type Mapper struct {
	config *rest.Config
	client *http.Client

	mu    sync.Mutex
	known *knowledge
	// turns has each kind that a Discover is asking for.
	turns map[schema.GroupVersionKind]chan struct{}

	resets atomic.Int64
}

// knowledge is what a Mapper has discovered since its last Reset. An answer is
// stored in the knowledge that was current when the question was asked, so one
// that comes from before a Reset is forgotten with the rest.
type knowledge struct {
	mappings map[schema.GroupVersionKind]meta.RESTMapping // under the Mapper's mutex
	full     func() (meta.RESTMapper, error)
}

// New returns a Mapper that knows nothing yet.
func New(config *rest.Config, client *http.Client) *Mapper {
	m := &Mapper{config: config, client: client, turns: map[schema.GroupVersionKind]chan struct{}{}}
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
