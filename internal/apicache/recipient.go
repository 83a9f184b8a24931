package apicache

import (
	"maps"
	"sync"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// recipient remembers what a watch's handlers have been given. It outlives informers, so
// the next informer's first list can show what was deleted in between.
type recipient struct {
	// mu is held while a handler runs, so that two informers never call it at once.
	mu      sync.Mutex
	current *delivery
	held    map[client.ObjectKey]client.Object
	// unlisted are the objects from earlier informers that the current one has not given yet.
	unlisted map[client.ObjectKey]client.Object
}

func newRecipient() *recipient { return &recipient{held: map[client.ObjectKey]client.Object{}} }

// delivery is the handler that one informer gets. It passes nothing on once there is a later one.
type delivery struct {
	to      *recipient
	handler toolscache.ResourceEventHandler
	// newHandler is set if the handler has had no list before, and so gets an add for each object.
	newHandler bool
}

// begin returns the delivery for the next informer, and whether any earlier one has left objects.
func (r *recipient) begin(handler toolscache.ResourceEventHandler, isNew bool) (_ *delivery, resumes bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current, r.unlisted = &delivery{to: r, handler: handler, newHandler: isNew}, maps.Clone(r.held)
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
		case held && before.GetUID() != object.GetUID():
			d.handler.OnDelete(before)
			d.handler.OnAdd(object, inFirstList)
		case held && !d.newHandler:
			d.handler.OnUpdate(before, object)
		default:
			d.handler.OnAdd(object, inFirstList)
		}
	})
}

func (d *delivery) OnUpdate(before, after any) {
	d.pass(func(r *recipient) {
		object, _ := after.(client.Object)
		r.held[client.ObjectKeyFromObject(object)] = object
		d.handler.OnUpdate(before, after)
	})
}

func (d *delivery) OnDelete(deleted any) {
	d.pass(func(r *recipient) {
		if object, ok := deleted.(client.Object); ok {
			delete(r.held, client.ObjectKeyFromObject(object))
		}
		d.handler.OnDelete(deleted)
	})
}

// listed deletes what the informer's first list has lacked.
func (d *delivery) listed() {
	d.pass(func(r *recipient) {
		for key, object := range r.unlisted {
			delete(r.held, key)
			d.handler.OnDelete(object)
		}
		r.unlisted = nil
	})
}
