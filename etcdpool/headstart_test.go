package etcdpool_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// heldProof is a gateway that holds back the proof of each new API connection, and
// counts what arrives meanwhile.
type heldProof struct {
	lists, upgrades atomic.Int32
	release         func(verdict testutil.Hook)
	// upgradesHang leaves each request for a tunnel unanswered.
	upgradesHang atomic.Bool
}

func holdProof(f *fixture) *heldProof {
	held, release := context.WithCancel(f.t.Context())
	var verdict testutil.Hook
	h := &heldProof{release: func(hook testutil.Hook) {
		verdict = hook
		release()
	}}
	f.Front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		switch {
		case needsEtcd(r):
			if <-held.Done(); verdict != nil {
				verdict(w, r, next)
				return
			}
		case strings.HasSuffix(r.URL.Path, "/portforward"):
			h.upgrades.Add(1)
			if h.upgradesHang.Load() {
				<-f.t.Context().Done()
			}
		case strings.HasSuffix(r.URL.Path, "/pods") && !r.URL.Query().Has("watch"):
			h.lists.Add(1)
		}
		next.ServeHTTP(w, r)
	})
	return h
}

func (f *fixture) readAllMembers() error {
	for _, n := range f.Nodes() {
		member, err := f.pool.EtcdMember(f.t.Context(), f.Key, n.Name)
		if err == nil {
			err = readEtcd(f.t.Context(), member)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func TestTheFirstDialListsThePodsAndOpensSocketsBesideItsProof(t *testing.T) {
	t.Parallel()
	for members, opened := range map[int]int{1: 4, 3: 4, 4: 5} {
		t.Run(fmt.Sprint(members, " members"), func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(members), noPoolTimeouts)
			held := holdProof(f)
			result := inBackground(t, f.readAllMembers)
			testutil.EventuallyEqual(t, "lists before the proof", held.lists.Load, 1)
			testutil.EventuallyEqual(t, "sockets before the proof", f.Relay().Open, 4)
			wantEqual(t, "members known before the proof", len(f.status().Members), 0)

			held.release(nil)
			testutil.NoError(t, result())
			testutil.EventuallyEqual(t, "sockets left", f.Relay().Open, 1+members)
			wantEqual(t, "sockets ever opened", f.Relay().Accepted(), opened)
			wantEqual(t, "lists", held.lists.Load(), 1)
		})
	}
}

func TestMembersWhoseSocketsAreOpenDoNotQueueAgain(t *testing.T) {
	t.Parallel()
	registry := prometheus.NewPedanticRegistry()
	f := newFixture(t, behindGateway(3), noPoolTimeouts, func(o *etcdpool.Options) { o.ConcurrentDials, o.Metrics = 1, registry })
	held := holdProof(f)
	held.upgradesHang.Store(true)
	inBackground(t, f.readAllMembers)
	testutil.EventuallyEqual(t, "sockets before the proof", f.Relay().Open, 4)
	held.release(nil)
	testutil.EventuallyEqual(t, "a tunnel was asked for", func() bool { return held.upgrades.Load() > 0 }, true)
	wantEqual(t, "members", len(f.status().Members), 3)
	_, queued := scrape(registry, "etcdpool_queued_jobs{", "limit=ConcurrentDials,")
	wantEqual(t, "queued jobs", queued, 0)
}

func TestACallerWhoWantsOnlyTheAPIOpensOneSocket(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), noPoolTimeouts)
	testutil.NoError(t, readAPI(t.Context(), f.live()))
	wantEqual(t, "sockets", f.Relay().Accepted(), 1)
}

func TestAfterACutTunnelsOpenBesideTheProofAndServeOnlyIfItPasses(t *testing.T) {
	t.Parallel()
	for name, verdict := range map[string]testutil.Hook{"passes": nil, "fails": answersStatus(http.StatusUnauthorized, "Unauthorized")} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(3), noPoolTimeouts)
			testutil.NoError(t, f.readAllMembers())
			held := holdProof(f)
			f.Relay().Cut()
			testutil.EventuallyEqual(t, "tunnels before the proof", func() bool { return held.upgrades.Load() >= 3 && f.Relay().Open() == 4 }, true)
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			wantReason(t, errOf(f.pool.Etcd(ctx, f.Key)), remoteerr.Timeout)

			upgrades := held.upgrades.Load()
			held.release(verdict)
			if verdict != nil {
				wantReason(t, f.readAllMembers(), remoteerr.Unauthorized)
				testutil.EventuallyEqual(t, "sockets left", f.Relay().Open, 0)
				return
			}
			testutil.NoError(t, f.readAllMembers())
			wantEqual(t, "upgrades", held.upgrades.Load(), upgrades)
		})
	}
}

func TestAMembersDialDoesNotSpendItsTimeOnTheAPIServers(t *testing.T) {
	t.Parallel()
	const dialTimeout = 2 * short
	f := newFixture(t, behindGateway(1), noPoolTimeouts, func(o *etcdpool.Options) { o.DialTimeout = dialTimeout })
	f.live()
	f.Front.Intercept(only(pathHas("/portforward"), hangs))
	result := inBackground(t, f.readAllMembers)
	testutil.EventuallyEqual(t, "members", func() int { return len(f.status().Members) }, 1)

	// The time that passes is what is tested. Each wait fits a dial, and both do not.
	time.Sleep(dialTimeout * 6 / 10)
	held := holdProof(f)
	f.Relay().Cut()
	time.Sleep(dialTimeout * 6 / 10)
	held.release(nil)
	testutil.NoError(t, result())
}
