// Package apicache is one cluster's informers. They start on first use, outlive
// connections, and are read only while they are known to be whole and current.
//
// Each kind has a controller-runtime cache of its own, so that a slow or forbidden kind delays no other. The cache's
// reflector never uses the network: it lists and watches a feed, which an [apiclient.Follower] fills.
package apicache

import (
	"errors"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
)

// Options are shared by all clusters of a pool, and do not change.
type Options struct {
	Scheme *runtime.Scheme
	// ListTimeout bounds each page of a list.
	ListTimeout time.Duration
	// APITimeout bounds a reader's wait for an informer, and MaxStaleness the age of what it reads.
	APITimeout, MaxStaleness time.Duration
	Budget                   cluster.Budget
	Backoff                  func(failures int) time.Duration

	Defaults cache.ByObject
	ByKind   map[schema.GroupVersionKind]cache.ByObject
	Indexes  []Index
	// Uncached has the kinds that clients read from the server.
	Uncached map[schema.GroupVersionKind]bool
}

// CheckIndex refuses a field index on an uncached kind. A client lists such a kind from the server, so it could never
// use the index.
func (o *Options) CheckIndex(index Index) error {
	if index.Raw == nil && o.Uncached[index.Kind.GroupVersionKind] {
		return fmt.Errorf("a client reads each %s from the server, which knows no index %q: "+
			"to cache the kind, name it in Cache.ByObject and not in Cache.Uncached", index.Kind.Kind, index.Field)
	}
	return nil
}

// Index is a field index on one kind.
type Index struct {
	Kind    Kind
	Field   string
	Extract client.IndexerFunc
	// Raw, if set, makes this a plain client-go index named Field, and Extract is not used.
	Raw toolscache.IndexFunc
}

// Kind is what one informer holds: objects of one kind, in one Go form.
type Kind struct {
	schema.GroupVersionKind
	form form
}

// form is the Go form of an object: a struct of the scheme, an Unstructured, or a PartialObjectMetadata.
type form uint8

const (
	typed form = iota
	untyped
	metadata
)

// KindOf returns the kind of an object, or of a list's items.
func (o *Options) KindOf(object runtime.Object) (Kind, error) {
	if object == nil {
		return Kind{}, errors.New("the object is nil: pass an empty one of the kind that is meant")
	}
	gvk, err := apiutil.GVKForObject(object, o.Scheme)
	if err != nil {
		return Kind{}, err
	}
	kind := Kind{GroupVersionKind: gvk}
	switch object.(type) {
	case runtime.Unstructured:
		kind.form = untyped
	case *metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList:
		kind.form = metadata
	}
	if _, isList := object.(metav1.ListInterface); isList {
		if _, isObject := object.(metav1.Object); !isObject {
			kind.Kind = strings.TrimSuffix(kind.Kind, "List")
		}
	}
	return kind, nil
}

// empty returns a new object of a kind.
func (o *Options) empty(kind Kind) (client.Object, error) {
	var object client.Object
	switch kind.form {
	case untyped:
		object = &unstructured.Unstructured{}
	case metadata:
		object = &metav1.PartialObjectMetadata{}
	default:
		made, err := o.Scheme.New(kind.GroupVersionKind)
		if err != nil {
			return nil, err
		}
		object, ok := made.(client.Object)
		if !ok {
			return nil, fmt.Errorf("%T has no metadata, so it cannot be cached", made)
		}
		return object, nil
	}
	object.GetObjectKind().SetGroupVersionKind(kind.GroupVersionKind)
	return object, nil
}

// forKind returns the options of a cache that holds one kind alone.
func (o *Options) forKind(kind Kind) cache.Options {
	by := o.ByKind[kind.GroupVersionKind]
	if by.Transform == nil {
		by.Transform = o.Defaults.Transform
	}
	if by.SyncPeriod == nil {
		by.SyncPeriod = o.Defaults.SyncPeriod
	}
	return cache.Options{
		Scheme:                       o.Scheme,
		DefaultNamespaces:            by.Namespaces,
		DefaultLabelSelector:         by.Label,
		DefaultFieldSelector:         by.Field,
		DefaultTransform:             by.Transform,
		DefaultUnsafeDisableDeepCopy: by.UnsafeDisableDeepCopy,
		SyncPeriod:                   by.SyncPeriod,
	}
}
