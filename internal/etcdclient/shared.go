package etcdclient

import (
	"context"
	"sync"
)

// sharedStreams lets all the clients of one [Stubs] use a single stream on the server for their watches, and another for
// their keep-alives. A server allows only so many streams, and calls need them too. Each stream's S lasts from the start of
// its first use to the end of its last.
type sharedStreams[S interface{ end() }] struct {
	mu     sync.Mutex
	active map[streamKey]*sharedStream[S]
}

type streamKey struct {
	history context.Context
	// requiresLeader separates the uses that require a leader from the others. clientv3 gives the two kinds of watch a
	// stream each. When it ends the first kind of keep-alive, it mixes up the contexts of others for the same lease.
	requiresLeader bool
}

type sharedStream[S any] struct {
	value S
	users int
}

// acquire returns the S for a key, and calls create if there is none. The caller must call release once.
func (all *sharedStreams[S]) acquire(key streamKey, create func() S) (_ S, release func()) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.active == nil {
		all.active = map[streamKey]*sharedStream[S]{}
	}
	if all.active[key] == nil {
		all.active[key] = &sharedStream[S]{value: create()}
	}
	s := all.active[key]
	s.users++
	return s.value, func() {
		if all.leave(key) {
			s.value.end()
		}
	}
}

func (all *sharedStreams[S]) leave(key streamKey) (wasLast bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.active[key].users--
	wasLast = all.active[key].users == 0
	if wasLast {
		delete(all.active, key)
	}
	return wasLast
}

// closer ends one client's uses of a shared stream. The zero value is ready.
type closer struct {
	once  sync.Once
	life  context.Context
	close context.CancelFunc
}

// open returns a context that ends on Close.
func (c *closer) open() context.Context {
	c.once.Do(func() { c.life, c.close = context.WithCancel(context.Background()) })
	return c.life
}

// Close ends the client's watches or keep-alives, and returns nil.
func (c *closer) Close() error {
	c.open()
	c.close()
	return nil
}
