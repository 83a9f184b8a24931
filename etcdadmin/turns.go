package etcdadmin

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// turnWait bounds the wait for another change, which may be a long defragmentation.
const turnWait = 10 * time.Second

var (
	errChangeBusy   = errors.New("another change to this cluster is in progress")
	errDatabaseBusy = errors.New("a snapshot or a defragmentation of this cluster is in progress")
)

// turnKind tells a cluster's two turns apart. A call that needs both takes the
// databaseTurn first.
type turnKind int

const (
	// changeTurn lets one change at a time act on a cluster.
	changeTurn turnKind = iota
	// databaseTurn keeps snapshots and defragmentations apart: a member that is
	// asked to defragment serves nothing until its snapshot has been read. It is
	// separate so that a slow backup does not hold up a repair.
	databaseTurn
)

// turnKey names one turn of one cluster.
type turnKey struct {
	cluster types.NamespacedName
	kind    turnKind
}

// turns gives each turn to one call at a time. The zero value is ready.
type turns struct {
	mu    sync.Mutex
	taken map[turnKey]chan struct{} // closed on release
}

// take waits for a turn, for at most turnWait. The caller must call release.
func (t *turns) take(ctx context.Context, key turnKey, change string) (release func(), err error) {
	limit := time.After(turnWait)
	for {
		t.mu.Lock()
		released, busy := t.taken[key]
		if !busy {
			if t.taken == nil {
				t.taken = map[turnKey]chan struct{}{}
			}
			released = make(chan struct{})
			t.taken[key] = released
		}
		t.mu.Unlock()
		if !busy {
			return func() {
				t.mu.Lock()
				defer t.mu.Unlock()
				delete(t.taken, key)
				close(released)
			}, nil
		}
		select {
		case <-released:
			continue
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.Canceled) {
				return nil, ctx.Err()
			}
		case <-limit:
		}
		cause := errChangeBusy
		if key.kind == databaseTurn {
			cause = errDatabaseBusy
		}
		return nil, &NotYetError{Name: key.cluster.String(), Change: change, Err: cause}
	}
}
