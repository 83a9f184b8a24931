package etcdpool_test

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// slowLink takes half a second for each of createLarge's objects.
const slowLink = 400 << 10

// createLarge creates accounts of 200 KiB that hardly compress.
func (f cacheFixture) createLarge(n int) {
	noise := make([]byte, 150<<10)
	for i := range n {
		_, _ = rand.Read(noise)
		large := account(f.namespace, "large-"+strconv.Itoa(i))
		large.Annotations = map[string]string{"noise": base64.StdEncoding.EncodeToString(noise)}
		testutil.Must(f.API.Client.CoreV1().ServiceAccounts(f.namespace).Create(f.t.Context(), large, metav1.CreateOptions{}))
	}
}

func TestAListOnASlowLinkFinishesWhileCallsTimeOutBehindIt(t *testing.T) {
	t.Parallel()
	f := newCacheFixture(t, members(0), func(o *etcdpool.Options) { o.APITimeout = short / 2 })
	f.createLarge(10)
	cached, live := f.cached(), f.live()
	testutil.Eventually(t, "a first call", func() error { return readAPI(t.Context(), live) })
	f.Relay().Throttle(slowLink)
	var timeouts atomic.Int32
	for range 3 {
		repeat(t, 50*time.Millisecond, func(int) {
			if hasReason(readAPI(t.Context(), live), remoteerr.Timeout) == nil {
				timeouts.Add(1)
			}
		})
	}
	testutil.Eventually(t, "the list", func() error { return cached.List(t.Context(), &corev1.ServiceAccountList{}) })
	wantEqual(t, "calls have timed out", timeouts.Load() >= 3, true)
	wantEqual(t, "lists", f.lists(), 1)
	wantEqual(t, "connections", f.Relay().Accepted(), 1)
}

func TestABacklogOnASlowLinkDoesNotPassForCurrent(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		http1         bool
		objects, rate int
	}{
		"HTTP/2": {objects: 4, rate: slowLink},
		"HTTP/1": {objects: 4, rate: slowLink, http1: true},
		// The one event takes longer than a short watch.
		"a link that crawls": {objects: 1, rate: slowLink / 8},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, behindGateway(0))
			if tc.http1 {
				f.Front.SpeakOnlyHTTP1()
			}
			cached := f.resumable()
			f.cutOff()
			f.awaitState(etcdpool.StateDown)
			f.createLarge(tc.objects)
			f.create("new")
			f.Relay().Heal()
			f.Relay().Throttle(tc.rate)
			f.awaitWithNoOldAnswer(cached, "new")
		})
	}
}

func TestWatchesPastTheStreamLimitTakeFewSockets(t *testing.T) {
	const watches, streamLimit = 400, 100
	f := newFixture(t, members(0), func(o *etcdpool.Options) { o.APITimeout = time.Minute })
	limits := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().LimitRanges(f.ID)
	f.Relay().Delay(25 * time.Millisecond)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var opening sync.WaitGroup
	for range watches {
		opening.Go(func() {
			if _, err := limits.Watch(ctx, metav1.ListOptions{}); err != nil {
				t.Error(err)
			}
		})
	}
	opening.Wait()
	if got := f.Relay().Accepted(); got < 2 || got > watches/streamLimit+2 {
		t.Errorf("%d watches took %d sockets", watches, got)
	}
}
