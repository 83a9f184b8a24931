package etcdpool

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Watch is a handler on one kind of object in one cluster. It lasts through
// outages and rotations, until it is stopped, the cluster is forgotten, or its
// Secrets have been gone for the IdleTimeout. Where the informer has to list
// again, as after a restore, the handler gets the events that lead from the old
// state to the new.
type Watch struct{ inner *apicache.Watch }

// Watch gives handler the events of object's kind, beginning with an add for
// each that exists. If the cluster has a watch of that name already, it returns
// that one and drops handler, so a reconciler can call it on every pass.
//
// It does not block, and works while the cluster is down or does not serve the
// kind yet. Controllers use kcpadapter.NewWatcher, which is built on it.
func (p *Pool) Watch(key types.NamespacedName, name string, object client.Object, handler toolscache.ResourceEventHandler) (*Watch, error) {
	if name == "" || handler == nil {
		return nil, errors.New("etcdpool: a watch needs a name and a handler")
	}
	a, err := p.use(key, remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	inner, err := a.handle.cache.Watch(name, object, handler)
	if err != nil {
		return nil, err
	}
	return &Watch{inner}, nil
}

// HasSynced reports whether the handler has returned from every object of the
// first list. An informer's own HasSynced is true before that.
func (w *Watch) HasSynced() bool { return w.inner.HasSynced() }

// WaitForSync waits until HasSynced. It gives up as a read from [Pool.Client]
// does, with the same errors.
func (w *Watch) WaitForSync(ctx context.Context) error { return w.inner.WaitForSync(ctx) }

// Stop ends the watch and frees its name. The handler may still get one event
// that was being delivered.
func (w *Watch) Stop() { w.inner.Stop() }

// Done returns a channel that is closed when the watch has ended, for whatever
// reason. Call [Pool.Watch] again to begin another. If an eviction ended this one, the
// next of the same name also gets the deletions that were made in between.
func (w *Watch) Done() <-chan struct{} { return w.inner.Done() }
