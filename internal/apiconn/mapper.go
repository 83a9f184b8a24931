package apiconn

import (
	"net/http"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// Mapper is a RESTMapper that discovers on demand, and can forget what it knows.
type Mapper struct {
	config *rest.Config
	client *http.Client
	inner  atomic.Pointer[meta.RESTMapper]
}

// NewMapper returns a Mapper that knows nothing yet.
func NewMapper(config *rest.Config, client *http.Client) *Mapper {
	return &Mapper{config: config, client: client}
}

// Reset forgets all that was discovered.
func (m *Mapper) Reset() { m.inner.Store(nil) }

func ask[T any](m *Mapper, question func(meta.RESTMapper) (T, error)) (T, error) {
	inner := m.inner.Load()
	if inner == nil {
		fresh, err := apiutil.NewDynamicRESTMapper(m.config, m.client)
		if err != nil {
			var none T
			return none, err
		}
		m.inner.CompareAndSwap(nil, &fresh)
		return ask(m, question)
	}
	return question(*inner)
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
