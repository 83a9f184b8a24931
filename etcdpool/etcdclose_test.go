package etcdpool_test

import (
	"errors"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// delivers reports whether a channel gives a value, rather than being closed.
func delivers[T any](t *testing.T, values <-chan T) bool {
	t.Helper()
	select {
	case _, open := <-values:
		return open
	case <-time.After(time.Minute):
		t.Fatal("the channel is silent")
		return false
	}
}

func TestAnEtcdClientsWatcherAndLeaseCloseSeparately(t *testing.T) {
	t.Parallel()
	kinds := map[string]func(*etcdpool.EtcdClient) (clientv3.Watcher, clientv3.Lease){
		"EtcdClient": func(c *etcdpool.EtcdClient) (clientv3.Watcher, clientv3.Lease) { return c.Watcher, c.Lease },
		"clientv3.Client": func(c *etcdpool.EtcdClient) (clientv3.Watcher, clientv3.Lease) {
			plain := c.Client()
			return plain.Watcher, plain.Lease
		},
	}
	for name, tc := range map[string]struct {
		close           func(clientv3.Watcher, clientv3.Lease) error
		watches, renews bool
	}{
		"Lease":   {close: func(_ clientv3.Watcher, l clientv3.Lease) error { return l.Close() }, watches: true},
		"Watcher": {close: func(w clientv3.Watcher, _ clientv3.Lease) error { return w.Close() }, renews: true},
		"both":    {close: func(w clientv3.Watcher, l clientv3.Lease) error { return errors.Join(w.Close(), l.Close()) }},
	} {
		for kind, parts := range kinds {
			t.Run(kind+"/"+name, func(t *testing.T) {
				t.Parallel()
				const ttl = 6 // seconds; renewed every two
				f := newFixture(t, members(1))
				watcher, lease := parts(f.etcd())
				events := watcher.Watch(t.Context(), "key")
				renewals := testutil.Must(lease.KeepAlive(t.Context(), testutil.Must(lease.Grant(t.Context(), ttl)).ID))
				wantEqual(t, "the first renewal came", delivers(t, renewals), true)

				testutil.NoError(t, tc.close(watcher, lease))
				f.write(1)
				wantEqual(t, "the watch goes on", delivers(t, events), tc.watches)
				for len(renewals) > 0 {
					<-renewals // It may be from before the close.
				}
				wantEqual(t, "the keep-alive goes on", delivers(t, renewals), tc.renews)
			})
		}
	}
}
