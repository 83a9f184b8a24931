package apicache

import (
	"maps"
	"sync"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// recipient is a handler that may outlive its informer. It remembers what the handler
// holds, so that the next informer's first list reaches it as a difference.
type recipient struct {
	handler toolscache.ResourceEventHandler

	// mu is held while the handler runs, so that two informers never call it at once.
	mu      sync.Mutex
	current *delivery
	held    map[client.ObjectKey]client.Object
	// unlisted are the objects from earlier informers that the current one has not given yet.
	unlisted map[client.ObjectKey]client.Object
}

func newRecipient(handler toolscache.ResourceEventHandler) *recipient {
	return &recipient{handler: handler, held: map[client.ObjectKey]client.Object{}}
}

// delivery is the handler that one informer gets. It passes nothing on once there is a later one.
type delivery struct{ to *recipient }

// begin returns the handler for the next informer, and whether any earlier one has left objects.
func (r *recipient) begin() (_ *delivery, resumes bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current, r.unlisted = &delivery{to: r}, maps.Clone(r.held)
	return r.current, len(r.held) > 0
}

func (d *delivery) pass(f func(r *recipient)) {
	d.to.mu.Lock()
	defer d.to.mu.Unlock()
	if d.to.current == d {
		f(d.to)
	}
}

func (d *delivery) OnAdd(added any, inFirstList bool) {
	d.pass(func(r *recipient) {
		object, _ := added.(client.Object) // The feed sends nothing else.
		key := client.ObjectKeyFromObject(object)
		before, held := r.held[key]
		r.held[key] = object
		delete(r.unlisted, key)
		switch {
		case !held:
			r.handler.OnAdd(object, inFirstList)
		case before.GetUID() == object.GetUID():
			r.handler.OnUpdate(before, object)
		default:
			r.handler.OnDelete(before)
			r.handler.OnAdd(object, inFirstList)
		}
	})
}

func (d *delivery) OnUpdate(before, after any) {
	d.pass(func(r *recipient) {
		object, _ := after.(client.Object)
		r.held[client.ObjectKeyFromObject(object)] = object
		r.handler.OnUpdate(before, after)
	})
}

func (d *delivery) OnDelete(deleted any) {
	d.pass(func(r *recipient) {
		if object, ok := deleted.(client.Object); ok {
			delete(r.held, client.ObjectKeyFromObject(object))
		}
		r.handler.OnDelete(deleted)
	})
}

// listed deletes what the informer's first list has lacked.
func (d *delivery) listed() {
	d.pass(func(r *recipient) {
		for key, object := range r.unlisted {
			delete(r.held, key)
			r.handler.OnDelete(object)
		}
		r.unlisted = nil
	})
}
