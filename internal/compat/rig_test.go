//go:build etcdproc

package compat

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func TestMain(m *testing.M) { testutil.Main(m) }

var key = types.NamespacedName{Namespace: "default", Name: "c1"}

// unguarded turns off etcd's own check of a change, which waits for 5 s and hides
// whether ours holds.
var unguarded = []string{"--strict-reconfig-check=false"}

// site is a cluster whose first member leads, with a pool and an Admin that have
// default options.
type site struct {
	*etcdproc.Cluster
	t     *testing.T
	pool  *etcdpool.Pool
	admin *etcdadmin.Admin
}

func newSite(t *testing.T, options etcdproc.Options) *site {
	t.Helper()
	s := &site{Cluster: etcdproc.New(t, options), t: t}
	s.MoveLeader(s.Member(0))
	s.routeTo(s.Members()...)
	s.awaitHealthy(len(s.Members()))
	return s
}

func routeTo(members ...*etcdproc.Member) (route etcdpool.Direct) {
	for _, m := range members {
		route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Node: m.Node, Address: m.Relay.Addr()})
	}
	return route
}

// routeTo starts a new pool and Admin, as a restart of the operator does.
func (s *site) routeTo(members ...*etcdproc.Member) {
	s.connect("root", etcdpool.Options{Profile: etcdpool.Profile{Route: routeTo(members...)}})
}

func (s *site) connect(user string, options etcdpool.Options) {
	options.Credentials = kubeconfig.Secrets{Reader: s.Secrets(key, user)}
	s.pool = testutil.Must(etcdpool.New(options))
	s.t.Cleanup(s.pool.Close)
	s.admin = etcdadmin.New(s.pool)
}

func (s *site) inspect() etcdadmin.Report {
	s.t.Helper()
	r, err := s.admin.Inspect(s.t.Context(), key)
	testutil.NoError(s.t, err)
	return r
}

// await inspects until a report passes a test.
func (s *site) await(what string, passes func(etcdadmin.Report) bool) (r etcdadmin.Report) {
	s.t.Helper()
	testutil.Eventually(s.t, what, func() (err error) {
		if r, err = s.admin.Inspect(s.t.Context(), key); err == nil && !passes(r) {
			err = fmt.Errorf("got %+v", r)
		}
		return err
	})
	return r
}

func (s *site) awaitHealthy(want int) etcdadmin.Report {
	s.t.Helper()
	return s.await(fmt.Sprint(want, " members are Healthy"), func(r etcdadmin.Report) bool {
		return r.Linearizable && count(r, etcdadmin.Healthy) == want
	})
}

func count(r etcdadmin.Report, health etcdadmin.Health) (n int) {
	for _, m := range r.Members {
		if m.Health == health {
			n++
		}
	}
	return n
}

func entryOf(r etcdadmin.Report, of *etcdproc.Member) etcdadmin.Member {
	for _, m := range r.Members {
		if m.ID == of.ID() {
			return m
		}
	}
	return etcdadmin.Member{}
}

// put writes through the first member, and returns the revision.
func (s *site) put(key, value string) int64 {
	s.t.Helper()
	reply, err := s.Member(0).Admin.Put(s.t.Context(), key, value)
	testutil.NoError(s.t, err)
	return reply.Header.GetRevision()
}

// fill makes so many revisions, each with a key of its own.
func (s *site) fill(prefix string, count, size int) {
	var writers sync.WaitGroup
	for writer := range 8 {
		writers.Go(func() {
			for i := writer; i < count; i += 8 {
				if _, err := s.Member(0).Admin.Put(s.t.Context(), fmt.Sprint(prefix, i), strings.Repeat("x", size)); err != nil {
					s.t.Error(err)
					return
				}
			}
		})
	}
	writers.Wait()
}

// keepWriting rewrites a key through a member until the test ends.
func (s *site) keepWriting(via *etcdproc.Member, pause time.Duration) {
	var writer sync.WaitGroup
	s.t.Cleanup(writer.Wait)
	writer.Go(func() {
		for ctx := s.t.Context(); ctx.Err() == nil; time.Sleep(pause) {
			bounded, cancel := context.WithTimeout(ctx, 2*time.Second)
			_, _ = via.Admin.Put(bounded, "lease", "renewed") // The test may be failing it on purpose.
			cancel()
		}
	})
}

// settle waits until the members have applied every write, and have it in their files.
func (s *site) settle(members ...*etcdproc.Member) {
	for _, m := range members {
		testutil.Must(m.Admin.Get(s.t.Context(), "any"))
		m.Snapshot()
	}
}

// wantVoters checks a member's list, and that the cluster takes a write through it.
func (s *site) wantVoters(via *etcdproc.Member, want int) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 5*time.Second)
	defer cancel()
	if _, err := via.Admin.Put(ctx, "probe", ""); err != nil {
		s.t.Fatalf("the cluster takes no write: %v", err)
	}
	voters := 0
	for _, m := range testutil.Must(via.Admin.MemberList(ctx)).Members {
		if !m.GetIsLearner() {
			voters++
		}
	}
	if voters != want {
		s.t.Fatalf("there are %d voters, want %d", voters, want)
	}
}

func isA[E error](err error) bool {
	_, is := errors.AsType[E](err)
	return is
}

// wantA checks an error's type, and that it says all of some words.
func wantA[E error](t *testing.T, err error, words ...string) {
	t.Helper()
	if !isA[E](err) {
		t.Errorf("got %v, want a %T", err, *new(E))
		return
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q is missing from: %v", word, err)
		}
	}
}

// reconcile repeats a change for as long as it is told "not yet", and returns what follows.
func reconcile(t *testing.T, change func() error) (err error) {
	t.Helper()
	testutil.Eventually(t, "the change is due", func() error {
		if err = change(); isA[*etcdadmin.NotYetError](err) {
			return err
		}
		return nil
	})
	return err
}

// join follows the manual's steps for a new member, which the route must name.
func (s *site) join(m *etcdproc.Member) {
	s.t.Helper()
	var id uint64
	testutil.NoError(s.t, reconcile(s.t, func() (err error) {
		id, err = s.admin.AddLearner(s.t.Context(), key, m.PeerURL())
		return err
	}))
	testutil.Eventually(s.t, m.Name+" serves", func() error {
		if !m.Running() { // It gives up if the member that it asks has yet to list it.
			initialCluster, err := s.inspect().InitialCluster(id, m.Name)
			testutil.NoError(s.t, err)
			m.Join(initialCluster)
		}
		return m.Identify()
	})
	testutil.NoError(s.t, reconcile(s.t, func() error { return s.admin.Promote(s.t.Context(), key, id) }))
}

func (s *site) snapshot(options ...etcdadmin.SnapshotOption) (etcdadmin.SnapshotResult, []byte) {
	s.t.Helper()
	var data bytes.Buffer
	result, err := s.admin.Snapshot(s.t.Context(), key, &data, options...)
	testutil.NoError(s.t, err)
	return result, data.Bytes()
}

func (s *site) compact(revision int64) {
	for _, m := range s.Members() { // Each waits for its own, and only the first is new.
		_, _ = m.Admin.Compact(s.t.Context(), revision, clientv3.WithCompactPhysical())
	}
}
