//go:build soak

package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file checks how stale cached reads are. A heartbeat writes ever higher
// numbers to one object, past the pool, and a caller reads it from the cache.

var sentinel = client.ObjectKey{Namespace: "default", Name: "sentinel"}

const beatLabel = "beat"

// beats are the heartbeat's acknowledged writes since the last restore.
type beats struct {
	mu      sync.Mutex
	written []beat
	worst   time.Duration
}

type beat struct {
	number int
	at     time.Duration
}

func (b *beats) wrote(number int, at time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.written = append(b.written, beat{number, at})
}

// forget is for a restore, which brings back an old number. Any of them counts as
// current until the next beat.
func (b *beats) forget() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.written = nil
}

// behind returns for how long a number had been overwritten when its read began.
func (b *beats) behind(number int, began time.Duration) time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	next, _ := slices.BinarySearchFunc(b.written, number+1, func(b beat, n int) int { return cmp.Compare(b.number, n) })
	if next == len(b.written) {
		return 0
	}
	return max(began-b.written[next].at, 0)
}

func (b *beats) note(age time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.worst = max(b.worst, age)
}

func (b *beats) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return fmt.Sprintf("at most %v of %v behind", b.worst.Round(time.Millisecond), staleBound)
}

// startHeartbeat writes through whichever server works. Each write is conditional,
// so one that arrives late cannot put back a lower number.
func (w *world) startHeartbeat(ctx context.Context) {
	account := testutil.Must(w.API.Client.CoreV1().ServiceAccounts(sentinel.Namespace).Create(ctx,
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: sentinel.Name, Labels: map[string]string{beatLabel: "0"}}}, metav1.CreateOptions{}))
	failures := 0
	w.repeat("heartbeat", 200*time.Millisecond, w.recorded(func(n int) (err error) {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout/2)
		defer cancel()
		servers := w.servers()
		accounts := servers[failures%len(servers)].Client.CoreV1().ServiceAccounts(sentinel.Namespace)
		if account == nil {
			account, err = accounts.Get(ctx, sentinel.Name, metav1.GetOptions{})
		}
		if err == nil {
			account.Labels[beatLabel] = strconv.Itoa(n)
			account, err = accounts.Update(ctx, account, metav1.UpdateOptions{})
		}
		if err != nil {
			account, failures = nil, failures+1
			return err
		}
		w.beats.wrote(n, w.now())
		return nil
	}))
}

func (w *world) startCachedReads(ctx context.Context) {
	w.start("cached read", remoteerr.APIServer, 20*time.Millisecond, func(int) error {
		c, err := w.getters.Client(ctx, w.Key)
		if err != nil {
			return err
		}
		stop := w.clock.start("a cached read", callBound)
		began, account := w.now(), &corev1.ServiceAccount{}
		err = c.Get(ctx, sentinel, account)
		stop()
		if apierrors.IsNotFound(err) && !errors.Is(err, remoteerr.ErrConnection) {
			w.t.Errorf("the cache lied: %v", err)
		}
		if err != nil {
			return err
		}
		w.checkAge(testutil.Must(strconv.Atoi(account.Labels[beatLabel])), began)
		return nil
	})
}

func (w *world) checkAge(number int, began time.Duration) {
	age := w.beats.behind(number, began)
	if age > staleBound && !w.t.Failed() {
		w.t.Errorf("a cached read at %v was %v behind, which is staler than its bound of %v; the pool is %v", began, age, staleBound, w.pool.Status(w.Key).State)
	}
	w.beats.note(age)
}

func TestAReadIsBehindFromTheFirstWriteThatItMisses(t *testing.T) {
	for _, tc := range []struct {
		name        string
		restored    bool // before beat 7
		read        int
		began, want time.Duration
	}{
		{name: "the latest, however old", read: 7, began: 900},
		{name: "one that is not acknowledged yet", read: 8, began: 900},
		{name: "one that was overwritten during the read", read: 1, began: 15},
		{name: "several behind", read: 1, began: 100, want: 80},
		{name: "one whose outcome was unknown", read: 4, began: 100, want: 30},
		{name: "one that a restore has brought back", restored: true, read: 1, began: 60},
		{name: "the same after the next write", restored: true, read: 1, began: 100, want: 30},
		{name: "one that a restore has undone", restored: true, read: 2, began: 100, want: 30},
	} {
		var b beats
		b.wrote(1, 10)
		b.wrote(2, 20)
		if tc.restored {
			b.forget()
		}
		b.wrote(7, 70)
		if got := b.behind(tc.read, tc.began); got != tc.want {
			t.Errorf("%s: got %v, want %v", tc.name, got, tc.want)
		}
	}
}
