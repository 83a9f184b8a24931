//go:build soak

package soak

import (
	"context"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const churnInterval = 100 * time.Millisecond

// churn has both Secrets alternate between what was last published and other
// credentials that are as good. It follows an endpoint that moves meanwhile.
func (w *world) churn(s step) (undo func()) {
	certificate := testutil.Must(w.API.CA.Client(w.User, testutil.MastersGroup))
	bundle := testutil.Bundle(w.Etcd.CA(), testutil.Must(testutil.NewCA(testutil.CertOptions{})))
	change := func(other bool) {
		w.mu.Lock()
		defer w.mu.Unlock()
		next := w.published
		if other {
			next.config.Client, next.config.Token, next.bundle = certificate, "", bundle
		}
		w.store(next)
	}

	ctx, cancel := context.WithCancel(w.t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		for other := true; ctx.Err() == nil; other = !other {
			change(other)
			w.pool.Refresh(w.Key)
			w.churned.Add(1)
			task.Pause(ctx, churnInterval, nil)
		}
	})
	return func() {
		cancel()
		wg.Wait()
		w.publish(s.watched)
	}
}
