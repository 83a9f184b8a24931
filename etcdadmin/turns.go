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

var errBusy = errors.New("another change to this cluster is in progress")

// turns lets one change at a time act on each cluster. The zero value is ready.
type turns struct {
	mu    sync.Mutex
	taken map[types.NamespacedName]chan struct{} // closed on release
}

// take waits for the cluster's turn. The caller must call release.
func (t *turns) take(ctx context.Context, key types.NamespacedName, change string) (release func(), err error) {
	limit := time.After(turnWait)
	for {
		t.mu.Lock()
		released, busy := t.taken[key]
		if !busy {
			if t.taken == nil {
				t.taken = map[types.NamespacedName]chan struct{}{}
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
		return nil, &NotYetError{Name: key.String(), Change: change, Err: errBusy}
	}
}
