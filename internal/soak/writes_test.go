//go:build soak

package soak

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file checks that each write is applied as often as its caller was told.

const (
	keyPrefix = "write/"
	// accountPrefix is where the API server stores the accounts that are written.
	accountPrefix = "/registry/serviceaccounts/default/"
)

// outcome is what a caller knows of a write.
type outcome int

const (
	acknowledged outcome = iota
	// unknown is MaybeSent, or an answer such as etcd's own timeout.
	unknown
	unsent
)

func outcomeOf(err error) outcome {
	switch failure, failed := remoteerr.Find(err); {
	case err == nil:
		return acknowledged
	case isShed(err), failed && !failure.MaybeSent:
		return unsent
	default:
		return unknown
	}
}

// ledger holds writes that each have a name of their own.
type ledger struct {
	mu      sync.Mutex
	results map[string]error
	applied map[string]int
}

func (l *ledger) told(name string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.results == nil {
		l.results = map[string]error{}
	}
	l.results[name] = err
}

// found takes in how often each write is in the store. It keeps those that a restore has undone.
func (l *ledger) found(applied map[string]int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, times := range l.applied {
		applied[name] = max(applied[name], times)
	}
	l.applied = applied
}

func (l *ledger) check(t *testing.T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, err := range l.results {
		times, outcome := l.applied[name], outcomeOf(err)
		if times > 1 || outcome == acknowledged && times == 0 || outcome == unsent && times > 0 {
			t.Errorf("the write %s was applied %d times, and returned: %v", name, times, err)
		}
	}
}

func (l *ledger) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := map[outcome]int{}
	for _, err := range l.results {
		n[outcomeOf(err)]++
	}
	return fmt.Sprintf("%d acknowledged, %d with an unknown outcome and %d unsent", n[acknowledged], n[unknown], n[unsent])
}

func (w *world) startWriters(ctx context.Context) {
	start := func(name string, target remoteerr.Target, pause time.Duration, l *ledger, prefix string, write func(name string) error) {
		w.start(name, target, pause, w.recorded(func(n int) error {
			name := prefix + strconv.Itoa(n)
			err := write(name)
			l.told(name, err)
			return err
		}))
	}
	start("API write", remoteerr.APIServer, 150*time.Millisecond, &w.accounts, "account", func(name string) error {
		c, err := w.getters.LiveClient(ctx, w.Key)
		if err != nil {
			return err
		}
		defer w.clock.start("an API write", callBound)()
		return createAccount(ctx, c, name)
	})
	start("etcd write", remoteerr.Etcd, 60*time.Millisecond, &w.keys, keyPrefix, func(key string) error {
		c, err := w.getters.Etcd(ctx, w.Key)
		if err != nil {
			return err
		}
		defer w.clock.start("an etcd write", callBound)()
		_, err = c.Put(ctx, key, "")
		return err
	})
}

// createAccount has the server complete the name, which lets a second attempt
// succeed too, and so show.
func createAccount(ctx context.Context, c client.Client, name string) error {
	return c.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: "default", GenerateName: name + "-"}})
}

// countWrites enters what the stores hold in the ledgers.
func (w *world) countWrites() {
	accounts, keys := map[string]int{}, map[string]int{}
	for _, kv := range testutil.Must(w.stored(w.API.Store, accountPrefix)) {
		name, _, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), accountPrefix), "-")
		accounts[name]++
	}
	for _, kv := range testutil.Must(w.stored(w.Etcd, keyPrefix)) {
		keys[string(kv.Key)] = int(kv.Version)
	}
	w.accounts.found(accounts)
	w.keys.found(keys)
}

// stored reads past the pool and the API servers.
func (w *world) stored(e *testutil.Etcd, prefix string) ([]*mvccpb.KeyValue, error) {
	ctx, cancel := context.WithTimeout(w.t.Context(), time.Minute)
	defer cancel()
	response, err := e.Admin().Get(ctx, prefix, clientv3.WithPrefix())
	if err != nil {
		return nil, err
	}
	return response.Kvs, nil
}
