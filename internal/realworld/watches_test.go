//go:build real

package realworld

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// A witness holds what an informer's handler and an etcd watch have been told.
type witness struct {
	mu       sync.Mutex
	accounts map[string]string // resourceVersions by name
	keys     []string          // in the order of their events
	etcdErr  error
}

func (o *operator) watch(t *testing.T) *witness {
	w := &witness{accounts: map[string]string{}}
	note := func(object any) {
		w.mu.Lock()
		defer w.mu.Unlock()
		a := object.(*corev1.ServiceAccount)
		w.accounts[a.Name] = a.ResourceVersion
	}
	informer, err := o.pool.Watch(o.site.Key, "witness", &corev1.ServiceAccount{}, toolscache.ResourceEventHandlerFuncs{AddFunc: note})
	testutil.NoError(t, err)
	testutil.NoError(t, informer.WaitForSync(t.Context()))

	events := o.etcd.Watch(t.Context(), keyPrefix, clientv3.WithPrefix(), clientv3.WithRev(1))
	go func() {
		for response := range events {
			w.mu.Lock()
			w.etcdErr = response.Err()
			for _, event := range response.Events {
				w.keys = append(w.keys, string(event.Kv.Key))
			}
			w.mu.Unlock()
		}
	}()
	return w
}

// holdings returns what a witness of all that has happened would hold. The tests write each object and key once.
func (s *site) holdings(t *testing.T) (accounts map[string]string, keys []string) {
	t.Helper()
	list, err := s.accounts().List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	stored, err := s.Etcd.Admin().Get(t.Context(), keyPrefix,
		clientv3.WithPrefix(), clientv3.WithKeysOnly(), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
	testutil.NoError(t, err)
	for _, kv := range stored.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return versions(list), keys
}

func versions(list *corev1.ServiceAccountList) map[string]string {
	byName := map[string]string{}
	for _, a := range list.Items {
		byName[a.Name] = a.ResourceVersion
	}
	return byName
}

// watchesKeepUp makes a change on each server. Every operator's cache, handler and etcd watch
// must then have just what the servers hold, with no etcd event lost, repeated or out of order.
func watchesKeepUp(t *testing.T, s *site) {
	s.addAccount(t)
	s.addKey(t)
	accounts, keys := s.holdings(t)
	s.each(t, func(t *testing.T, o *operator) {
		testutil.Eventually(t, "the watches have caught up", func() error {
			var cached corev1.ServiceAccountList
			if err := o.cached.List(t.Context(), &cached); err != nil {
				return err
			}
			w := o.seen
			w.mu.Lock()
			defer w.mu.Unlock()
			switch {
			case !maps.Equal(versions(&cached), accounts), !maps.Equal(w.accounts, accounts):
				return fmt.Errorf("the cache has %v and the handler %v, want %v", versions(&cached), w.accounts, accounts)
			case w.etcdErr != nil:
				return fmt.Errorf("the etcd watch has ended: %w", w.etcdErr)
			case !slices.Equal(w.keys, keys):
				return fmt.Errorf("the etcd watch has had %v, want %v", w.keys, keys)
			default:
				return nil
			}
		})
	})
}
