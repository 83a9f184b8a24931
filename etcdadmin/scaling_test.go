package etcdadmin_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// ledger writes distinct keys, and notes those that etcd acknowledged.
type ledger struct {
	acknowledged []string
	failed       int
	count        atomic.Int64
}

func (l *ledger) write(ctx context.Context, kv clientv3.KV) {
	pace := time.Tick(20 * time.Millisecond)
	for i := 0; ctx.Err() == nil; i++ {
		name := fmt.Sprint("ledger/", i)
		call, cancel := context.WithTimeout(ctx, 2*time.Second)
		if _, err := kv.Put(call, name, name); err == nil {
			l.acknowledged = append(l.acknowledged, name)
			l.count.Add(1)
		} else {
			l.failed++
		}
		cancel()
		<-pace
	}
}

func TestScalingAndReplacingEveryMemberLosesNoWrite(t *testing.T) {
	t.Parallel()
	c, p := tunnelledCluster(t, 1)
	admin, ctx := etcdadmin.New(p), t.Context()
	client := testutil.Must(p.Etcd(ctx, key))
	var l ledger
	var writer sync.WaitGroup
	writing, stop := context.WithCancel(ctx)
	writer.Go(func() { l.write(writing, client) })
	defer writer.Wait()
	defer stop()

	// reconcile repeats a change only for as long as it is told "not yet".
	reconcile := func(change func() error) {
		t.Helper()
		var err error
		testutil.Eventually(t, "the change is due", func() error {
			err = change()
			if isA[*etcdadmin.NotYetError](err) {
				return err
			}
			return nil
		})
		testutil.NoError(t, err)
		if r, err := admin.Inspect(ctx, key); err != nil || !r.Quorum {
			t.Fatalf("no quorum after a change: %s, %v", summary(r), err)
		}
		before := l.count.Load()
		testutil.EventuallyEqual(t, "writes go on", func() bool { return l.count.Load() > before }, true)
	}
	grow := func() {
		t.Helper()
		m := testutil.Must(c.Etcd.Prepare())
		var id uint64
		reconcile(func() (err error) { id, err = admin.AddLearner(ctx, key, m.PeerURL()); return err })
		testutil.NoError(t, m.Start(ctx))
		testutil.Must(c.AddNode(ctx, m))
		reconcile(func() error { return admin.Promote(ctx, key, id) })
		testutil.NoError(t, admin.Promote(ctx, key, id))
		if r := awaitHealthy(t, admin, len(c.Nodes())); slices.ContainsFunc(r.Members, func(m etcdadmin.Member) bool { return m.Learner }) {
			t.Fatalf("a learner is left: %+v", r)
		}
	}
	// shrink makes the oldest member lead, and removes it.
	shrink := func() {
		t.Helper()
		n := c.Node(0)
		reconcile(func() error { return admin.MoveLeader(ctx, key, n.Member.ID()) })
		reconcile(func() error {
			return admin.Remove(ctx, key, n.Member.ID(), etcdadmin.WithPreferredSuccessors(c.Node(1).Member.ID()))
		})
		testutil.NoError(t, c.RemoveNode(ctx, n))
		wantMembers(t, c.Node(0).Member, len(c.Nodes()))
	}

	for _, size := range []int{2, 1, 3, 5, 3, 4, 3, 4, 3, 4, 3} {
		for len(c.Nodes()) < size {
			grow()
		}
		for len(c.Nodes()) > size {
			shrink()
		}
	}
	stop()
	writer.Wait()

	for _, n := range c.Nodes() {
		stored := map[string]string{}
		for _, kv := range testutil.Must(n.Member.Admin().Get(ctx, "ledger/", clientv3.WithPrefix())).Kvs {
			stored[string(kv.Key)] = string(kv.Value)
		}
		for _, name := range l.acknowledged {
			if stored[name] != name {
				t.Fatalf("%s lacks %s, which was acknowledged", n.Name, name)
			}
		}
	}
	t.Logf("%d writes were acknowledged and %d were not", len(l.acknowledged), l.failed)
}
