package etcdpool_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// expect takes the next events, which must have these types in any order.
func expect(t *testing.T, events <-chan etcdpool.Event, want ...etcdpool.EventType) (last etcdpool.Event) {
	t.Helper()
	for len(want) > 0 {
		select {
		case last = <-events:
		case <-time.After(time.Minute):
			t.Fatalf("no event came, want %v", want)
		}
		i := slices.Index(want, last.Type)
		if i < 0 {
			t.Fatalf("got %+v, want %v", last, want)
		}
		want = slices.Delete(want, i, i+1)
	}
	return last
}

func TestEveryChangeIsAnEvent(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	events := f.pool.Subscribe(t.Context(), time.Second, time.Hour)
	testutil.NoError(t, f.pool.Connect(f.Key))
	wantEqual(t, "cluster", expect(t, events, etcdpool.EventConnected).Cluster, f.Key)
	f.etcd()
	wantEqual(t, "node", expect(t, events, etcdpool.EventMemberUp).Node, f.Node(0).Name)

	f.publish(f.kubeconfig(f.TokenKubeconfig()))
	expect(t, events, etcdpool.EventCredentialsChanged)

	f.Node(0).Kubelet.Stop()
	wantReason(t, expect(t, events, etcdpool.EventMemberDown).Err, remoteerr.TunnelFailed)
	f.Node(0).Kubelet.Start()
	expect(t, events, etcdpool.EventMemberUp)

	f.cutOff()
	expect(t, events, etcdpool.EventDisconnected, etcdpool.EventMemberDown)
	still := expect(t, events, etcdpool.EventStillDown)
	wantEqual(t, "threshold", still.DownFor, time.Second)
	wantReason(t, still.Err, remoteerr.Refused)

	late := f.pool.Subscribe(t.Context(), time.Second)
	expect(t, late, etcdpool.EventDisconnected, etcdpool.EventMemberDown, etcdpool.EventStillDown)

	f.Relay().Heal()
	expect(t, events, etcdpool.EventConnected, etcdpool.EventMemberUp)
	testutil.NoError(t, f.Node(0).DeletePod(t.Context(), f.Node(0).Pod))
	expect(t, events, etcdpool.EventMemberDown)
	f.pool.Forget(f.Key)
	wantReason(t, expect(t, events, etcdpool.EventDisconnected).Err, remoteerr.Closed)
	f.pool.Close()
	_, open := <-events
	wantEqual(t, "open after Close", open, false)
}

func TestAStalledSubscriberBlocksNobodyAndSeesTheLatest(t *testing.T) {
	t.Parallel()
	const flaps = 20
	f := newFixture(t, members(0))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stalled, prompt := f.pool.Subscribe(ctx), f.pool.Subscribe(t.Context())
	testutil.NoError(t, f.pool.Connect(f.Key))
	for range flaps {
		expect(t, prompt, etcdpool.EventConnected)
		f.cutOff()
		expect(t, prompt, etcdpool.EventDisconnected)
		f.Relay().Heal()
	}
	expect(t, prompt, etcdpool.EventConnected)
	f.publish(f.kubeconfig(f.TokenKubeconfig())) // marks the end
	expect(t, prompt, etcdpool.EventCredentialsChanged)

	var seen []etcdpool.EventType
	for event := range stalled {
		if event.Type == etcdpool.EventCredentialsChanged {
			cancel()
			continue
		}
		seen = append(seen, event.Type)
	}
	if len(seen) >= flaps || seen[len(seen)-1] != etcdpool.EventConnected {
		t.Errorf("saw %v", seen)
	}
}
