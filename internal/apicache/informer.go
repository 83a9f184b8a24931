package apicache

import (
	"context"
	"errors"
	"fmt"
	"time"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
)

// spanning presents the informers of several namespaces as one informer. It replaces controller-runtime's version,
// which leaks goroutines, and the whole cache, if it is stopped before it syncs.
type spanning struct {
	cache.Informer // all[0], for the methods that spanning does not override
	ctx            context.Context
	all            []toolscache.SharedIndexInformer
	synced         *allDone
}

// span returns one informer that covers all the feeds.
func span(ctx context.Context, feeds []*feed) cache.Informer {
	if len(feeds) == 1 {
		return feeds[0].informer
	}
	s := &spanning{Informer: feeds[0].informer, ctx: ctx}
	var checkers []toolscache.DoneChecker
	for _, f := range feeds {
		s.all, checkers = append(s.all, f.informer), append(checkers, f.informer.HasSyncedChecker())
	}
	s.synced = whenAllDone(ctx, checkers)
	return s
}

func (s *spanning) HasSynced() bool                          { return toolscache.IsDone(s.synced) }
func (s *spanning) HasSyncedChecker() toolscache.DoneChecker { return s.synced }

func (s *spanning) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	return s.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{})
}

func (s *spanning) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, period time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return s.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (s *spanning) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	ctx, cancel := context.WithCancel(s.ctx)
	r := &registrations{cancel: cancel}
	var checkers []toolscache.DoneChecker
	for _, informer := range s.all {
		one, err := informer.AddEventHandlerWithOptions(handler, options)
		if err != nil {
			return nil, errors.Join(err, s.RemoveEventHandler(r))
		}
		r.all, checkers = append(r.all, one), append(checkers, one.HasSyncedChecker())
	}
	r.ResourceEventHandlerRegistration, r.synced = r.all[0], whenAllDone(ctx, checkers)
	return r, nil
}

func (s *spanning) RemoveEventHandler(handle toolscache.ResourceEventHandlerRegistration) (err error) {
	r, ok := handle.(*registrations)
	if !ok {
		return fmt.Errorf("a %T is not a registration of this informer", handle)
	}
	r.cancel()
	for i, one := range r.all {
		err = errors.Join(err, s.all[i].RemoveEventHandler(one))
	}
	return err
}

func (s *spanning) AddIndexers(indexers toolscache.Indexers) (err error) {
	for _, informer := range s.all {
		err = errors.Join(err, informer.AddIndexers(indexers))
	}
	return err
}

// registrations is one handler's registration with each informer of a spanning, in the order of spanning.all.
type registrations struct {
	toolscache.ResourceEventHandlerRegistration // all[0], for the methods that are not overridden
	all                                         []toolscache.ResourceEventHandlerRegistration
	synced                                      *allDone
	cancel                                      context.CancelFunc
}

func (r *registrations) HasSynced() bool                          { return toolscache.IsDone(r.synced) }
func (r *registrations) HasSyncedChecker() toolscache.DoneChecker { return r.synced }

// allDone is a toolscache.DoneChecker that is done once its channel is closed.
type allDone struct {
	name string
	done chan struct{}
}

// whenAllDone returns a checker that is done when all the checkers are. If ctx ends first, it is never done.
func whenAllDone(ctx context.Context, checkers []toolscache.DoneChecker) *allDone {
	a := &allDone{name: checkers[0].Name(), done: make(chan struct{})}
	go func() {
		for _, checker := range checkers {
			select {
			case <-checker.Done():
			case <-ctx.Done():
				return
			}
		}
		close(a.done)
	}()
	return a
}

func (a *allDone) Name() string          { return a.name }
func (a *allDone) Done() <-chan struct{} { return a.done }
