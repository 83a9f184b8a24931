package etcdpool_test

import (
	"context"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// manyWatches is a member that allows few streams on a socket, and three times as many clients that each watch a key.
type manyWatches struct {
	*hostedEtcd
	ctx     context.Context
	clients []*etcdpool.EtcdClient
	watches []clientv3.WatchChan

	mu      sync.Mutex
	sockets []*deafSocket
}

// deafSocket drops all that it receives once deaf is set.
type deafSocket struct {
	net.Conn
	deaf atomic.Bool
}

func (s *deafSocket) Read(p []byte) (int, error) {
	for {
		if n, err := s.Conn.Read(p); err != nil || !s.deaf.Load() {
			return n, err
		}
	}
}

func newManyWatches(t *testing.T) *manyWatches {
	t.Helper()
	const streams = 20
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{MaxStreams: streams})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	m := &manyWatches{ctx: ctx}
	m.hostedEtcd = newHostedEtcd(t, e, e.Endpoints(), watchful, func(o *etcdpool.Options) {
		o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			route := directTo(e.Endpoints()...)
			route.Dial = m.dial
			return etcdpool.Profile{Route: route}, nil
		}
	})
	for i := range 3 * streams {
		client := m.anyVoter()
		m.clients, m.watches = append(m.clients, client), append(m.watches, client.Watch(ctx, strconv.Itoa(i)))
	}
	return m
}

func (m *manyWatches) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	socket := &deafSocket{Conn: conn}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sockets = append(m.sockets, socket)
	return socket, nil
}

// wantEvents writes a value to each key, and expects it as the next event of that key's watch.
func (m *manyWatches) wantEvents(value string) {
	m.t.Helper()
	for i := range m.watches {
		testutil.NoError(m.t, errOf(m.anyVoter().Put(m.ctx, strconv.Itoa(i), value)))
	}
	for i, watch := range m.watches {
		if response := <-watch; len(response.Events) != 1 || string(response.Events[0].Kv.Value) != value {
			m.t.Fatalf("watch %d got %v, and the error %v", i, response.Events, response.Err())
		}
	}
}

func TestWatchesFromManyClientsLeaveRoomForCalls(t *testing.T) {
	t.Parallel()
	for name, then := range map[string]func(*manyWatches){
		"each may ask for progress": func(m *manyWatches) {
			last := len(m.clients) - 1
			testutil.NoError(m.t, m.clients[last].RequestProgress(m.ctx))
			response := <-m.watches[last]
			wantEqual(m.t, "it is a notification", response.IsProgressNotify(), true)
		},
		"they resume after a cut": func(m *manyWatches) {
			m.Member(0).Relay.Cut()
			testutil.Eventually(m.t, "a read", func() error { return errOf(m.anyVoter().Get(m.ctx, "key")) })
		},
		"they leave sockets that go silent while the first one works": func(m *manyWatches) {
			m.mu.Lock()
			defer m.mu.Unlock()
			for _, socket := range m.sockets[1:] {
				socket.deaf.Store(true)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newManyWatches(t)
			m.wantEvents("first")
			then(m)
			m.wantEvents("second")
			for _, client := range m.clients {
				testutil.NoError(t, client.Close())
			}
			testutil.EventuallyEqual(t, "open sockets", m.Member(0).Relay.Open, 1)
		})
	}
}

func TestAWatchThatFindsNoRoomSaysSo(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{MaxStreams: 8})
	h := newHostedEtcd(t, e, e.Endpoints(), func(o *etcdpool.Options) { o.EtcdTimeout = 2 * time.Second })
	client := h.anyVoter()
	e.Member(0).Relay.Refuse()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	response := <-client.Watch(ctx, "key")
	testutil.NoError(t, hasReason(response.Err(), remoteerr.Unreachable, "allows no more streams", "refused"))
}

func TestStreamsLeaveRoomForCallsOnAnyLimit(t *testing.T) {
	t.Parallel()
	for _, limit := range []uint32{2, 9} {
		e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2, MaxStreams: limit})
		h := newHostedEtcd(t, e, e.Endpoints())
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		clients := []*etcdpool.EtcdClient{h.named(e.Member(0)), h.named(e.Member(1)), h.anyVoter()}
		e.Member(0).Relay.Refuse() // Streams for any voter must then go to the other.
		var watches []clientv3.WatchChan
		for range 4 {
			watches = append(watches, h.anyVoter().Watch(ctx, "key"))
		}
		for _, client := range clients[1:] {
			<-testutil.Must(client.KeepAlive(ctx, testutil.Must(client.Grant(ctx, 60)).ID))
		}
		for _, client := range clients {
			testutil.Must(client.Put(ctx, "key", "value"))
		}
		for _, watch := range watches {
			if response := <-watch; len(response.Events) == 0 {
				t.Errorf("with a limit of %d, a watch ended with %v", limit, response.Err())
			}
		}
	}
}
