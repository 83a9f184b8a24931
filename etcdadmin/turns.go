package etcdadmin

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// turnWait bounds the wait for another change, which may be a long defragmentation.
const turnWait = 10 * time.Second

var (
	errChangeBusy   = errors.New("another change to this etcd is in progress")
	errDatabaseBusy = errors.New("a snapshot, a defragmentation or a verification of this etcd is in progress")
)

// turnKind tells a cluster's two turns apart.
type turnKind int

const (
	// changeTurn lets one change at a time act on a cluster.
	changeTurn turnKind = iota
	// databaseTurn keeps snapshots and defragmentations apart: a member that is asked to
	// defragment while it sends a snapshot serves nothing until the whole snapshot has been read.
	// This turn is separate from changeTurn so that a slow backup does not hold up a repair.
	databaseTurn
)

// turnKey names one turn. The turn belongs either to a cluster's key or to an etcd, which several keys may lead to.
type turnKey struct {
	cluster types.NamespacedName
	etcd    string
	kind    turnKind
}

// turn is the set of turns that one call holds. The call must end it with end.
type turn struct {
	admin *Admin
	key   types.NamespacedName
	what  string
	kinds []turnKind

	held    []turnKey
	giveUp  time.Time
	release func()
}

func (a *Admin) newTurn(key types.NamespacedName, what string, kinds ...turnKind) *turn {
	return &turn{admin: a, key: key, what: what, kinds: kinds, giveUp: time.Now().Add(turnWait), release: func() {}}
}

func (t *turn) end() { t.release() }

// inspect returns a report that was made while this call held its turns. A pool
// that has not connected yet learns only from the inspection which etcd the key
// leads to. inspect then takes that etcd's turns too, and inspects again.
func (t *turn) inspect(ctx context.Context) (Report, error) {
	for {
		if err := t.take(ctx); err != nil {
			return Report{}, err
		}
		r, err := t.admin.Inspect(ctx, t.key)
		if err != nil || t.holds(t.needed()) {
			return r, err
		}
	}
}

func (t *turn) take(ctx context.Context) error {
	needed := t.needed()
	if t.holds(needed) {
		return nil
	}
	t.release()
	t.held, t.release = nil, func() {}
	release, err := t.admin.turns.take(ctx, needed, time.Until(t.giveUp))
	switch {
	case errors.Is(err, context.Canceled):
		return err
	case err != nil:
		return &NotYetError{Name: t.key.String(), Change: t.what, Err: err}
	}
	t.held, t.release = needed, release
	return nil
}

func (t *turn) holds(keys []turnKey) bool {
	return !slices.ContainsFunc(keys, func(key turnKey) bool { return !slices.Contains(t.held, key) })
}

// needed returns the turns that the call must hold: those of the cluster's key, and those of
// each etcd that the key is known to lead to.
func (t *turn) needed() (keys []turnKey) {
	members := t.admin.pool.Status(t.key).Members
	for _, kind := range t.kinds {
		keys = append(keys, turnKey{cluster: t.key, kind: kind})
		for _, m := range members {
			if key := (turnKey{etcd: m.Etcd, kind: kind}); m.Etcd != "" && !slices.Contains(keys, key) {
				keys = append(keys, key)
			}
		}
	}
	return keys
}

// turns gives each turn to one call at a time. The zero value is ready.
type turns struct {
	mu    sync.Mutex
	taken map[turnKey]chan struct{} // closed on release
}

// take waits until it can have all of several turns, and holds none meanwhile.
// The caller must call release. The error says what is in the way.
func (t *turns) take(ctx context.Context, keys []turnKey, patience time.Duration) (release func(), err error) {
	for limit := time.After(patience); ; {
		busy, released := t.tryTake(keys)
		if busy == nil {
			return func() { t.giveBack(keys, released) }, nil
		}
		select {
		case <-released:
			continue
		case <-ctx.Done():
		case <-limit:
		}
		switch {
		case errors.Is(ctx.Err(), context.Canceled):
			return nil, ctx.Err()
		case busy.kind == databaseTurn:
			return nil, errDatabaseBusy
		default:
			return nil, errChangeBusy
		}
	}
}

// tryTake takes all of keys, or none. If a turn is busy, it returns that turn and the channel that
// its release closes. Otherwise busy is nil, and released is the channel to pass to giveBack.
func (t *turns) tryTake(keys []turnKey) (busy *turnKey, released chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range keys {
		if t.taken[key] != nil {
			return &key, t.taken[key]
		}
	}
	if t.taken == nil {
		t.taken = map[turnKey]chan struct{}{}
	}
	released = make(chan struct{})
	for _, key := range keys {
		t.taken[key] = released
	}
	return nil, released
}

func (t *turns) giveBack(keys []turnKey, released chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range keys {
		delete(t.taken, key)
	}
	close(released)
}
