package mapper

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file finds the resource of one kind, under a context.

// Offline returns a mapper that fails with an [UndiscoveredError] where it would
// have to ask for a kind.
func (m *Mapper) Offline() meta.RESTMapper {
	return offline{m}
}

// UndiscoveredError asks for a call of [Mapper.Discover].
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

// Only returns a mapper that knows one kind and its list for good, and never asks the server.
func Only(mapping *meta.RESTMapping) meta.RESTMapper {
	kind := mapping.GroupVersionKind
	only := meta.NewDefaultRESTMapper([]schema.GroupVersion{mapping.GroupVersionKind.GroupVersion()})
	for _, name := range []string{kind.Kind + "List", kind.Kind} {
		only.AddSpecific(mapping.GroupVersionKind.GroupVersion().WithKind(name), mapping.Resource, mapping.Resource, mapping.Scope)
	}
	return only
}

// Discover makes a kind known. Callers take turns, so that a crowd makes one
// request. One that has no turn by the time that ctx or patience ends asks out
// of turn, which gets it the transport's error for being out of time.
func (m *Mapper) Discover(ctx context.Context, kind schema.GroupVersionKind, patience time.Duration) error {
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for waiting.Err() == nil {
		done, ours := m.takeTurn(kind)
		if ours {
			defer m.endTurn(kind)
			break
		}
		task.Pause(waiting, task.Never, done)
		if _, mapping := m.lookup(kind); mapping != nil {
			return nil
		}
	}
	_, err := m.Mapping(ctx, kind)
	return err
}

// takeTurn returns a channel that is closed when the kind's present turn ends.
func (m *Mapper) takeTurn(kind schema.GroupVersionKind) (done <-chan struct{}, ours bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.turns[kind] == nil {
		m.turns[kind], ours = make(chan struct{}), true
	}
	return m.turns[kind], ours
}

func (m *Mapper) endTurn(kind schema.GroupVersionKind) {
	m.mu.Lock()
	defer m.mu.Unlock()
	close(m.turns[kind])
	delete(m.turns, kind)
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
	known, mapping := m.lookup(kind)
	if mapping != nil {
		return mapping, nil
	}
	client := *m.client
	client.Transport = withContext{ctx, m.client.Transport}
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
	if kind.Version == "" { // The server chooses one.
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
	// Like client-go's, this mapper knows the kinds of lists too.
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
