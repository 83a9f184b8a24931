//go:build etcdproc

package compat

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// reinstall restarts a member with another program. The function returns only when the member is back, so no
// inspection finds it down, and only its request counter can show the restart.
func (s *site) reinstall(m *etcdproc.Member, server string) {
	s.t.Helper()
	testutil.NoError(s.t, reconcile(s.t, func() error {
		return s.admin.Restart(s.t.Context(), key, m.ID(), func(context.Context) error {
			m.Stop()
			m.Install(server)
			m.Start()
			m.AwaitReady()
			return nil
		})
	}))
	if status := testutil.Must(m.Admin.Status(s.t.Context(), "")); status.Leader == 0 {
		s.t.Errorf("%s is back with no leader", m.Name)
	}
}

// roll restarts all members in the order of NextToStop, and calls before ahead of each.
func (s *site) roll(server string, before func(r etcdadmin.Report, id uint64)) {
	s.t.Helper()
	for due := s.Members(); len(due) > 0; {
		var ids []uint64
		for _, m := range due {
			ids = append(ids, m.ID())
		}
		r := s.awaitHealthy(len(s.Members()))
		id, verdict := r.NextToStop(ids...)
		if !verdict.Allowed || id == r.Leader && len(due) > 1 {
			s.t.Fatalf("got member %x and %+v, while %x leads", id, verdict, r.Leader)
		}
		before(r, id)
		i := slices.Index(ids, id)
		s.reinstall(due[i], server)
		due = slices.Delete(due, i, i+1)
	}
}

// write puts new keys through the pool until the function that it returns is called. That checks that no write has
// failed, and that every member holds them all.
func (s *site) write() (finish func()) {
	etcd := testutil.Must(s.pool.Etcd(s.t.Context(), key))
	writing, stop := context.WithCancel(s.t.Context())
	var writer sync.WaitGroup
	var written int64
	writer.Go(func() {
		for ; writing.Err() == nil; time.Sleep(time.Millisecond) {
			if _, err := etcd.Put(context.Background(), fmt.Sprint("written/", written), ""); err != nil {
				s.t.Errorf("write %d: %v", written, err)
			}
			written++
		}
	})
	s.t.Cleanup(writer.Wait)
	return func() {
		stop()
		writer.Wait()
		for _, m := range s.Members() {
			if got := testutil.Must(m.Admin.Get(s.t.Context(), "written/", clientv3.WithPrefix(), clientv3.WithCountOnly())).Count; got != written || got == 0 {
				s.t.Errorf("%s holds %d of %d writes", m.Name, got, written)
			}
		}
		s.t.Log(written, "writes")
	}
}

// With one release this is a rolling restart. With two it is an upgrade from the first to the last, and the way back.
func TestARollingRestartFailsNoWrite(t *testing.T) {
	t.Parallel()
	servers := filepath.SplitList(os.Getenv("TEST_ETCD_SERVERS"))
	oldest, newest := servers[0], servers[len(servers)-1]
	s := newSite(t, etcdproc.Options{Servers: oldest})
	from := s.inspect().Members[0].Version
	defer s.write()()

	if oldest == newest {
		s.roll(newest, func(r etcdadmin.Report, id uint64) { wantVerdict(t, r.MayUpgrade(id, from), true, "stays") })
		if note := testutil.Must(s.Member(0).Admin.Get(t.Context(), "etcdpool/restart")); note.Count != 0 {
			t.Errorf("a note is left: %s", note.Kvs[0].Value)
		}
		return
	}

	// One member goes up and back, which needs no downgrade.
	tried := s.Member(1)
	s.reinstall(tried, newest)
	r := s.awaitHealthy(3)
	to := entryOf(r, tried).Version
	wantVersions(t, r, from, "")
	wantVerdict(t, r.MayUpgrade(tried.ID(), from), true, "may go back")
	s.reinstall(tried, oldest)

	ready := version.MustParseGeneric(from).AtLeast(version.MustParseGeneric("3.5.32"))
	s.roll(newest, func(r etcdadmin.Report, id uint64) { wantVerdict(t, r.MayUpgrade(id, to), ready, "") })
	wantVerdict(t, s.inspect().MayUpgrade(tried.ID(), from), false, "enable etcd's downgrade")
	r = s.await("all members store the new format", func(r etcdadmin.Report) bool {
		return !slices.ContainsFunc(r.Members, func(m etcdadmin.Member) bool { return !strings.HasPrefix(m.StorageVersion, minorOf(to)) })
	})
	wantVersions(t, r, to, "")

	testutil.Must(tried.Admin.Downgrade(t.Context(), clientv3.DowngradeEnable, minorOf(from)))
	r = s.await("the downgrade may begin", func(r etcdadmin.Report) bool { return r.MayUpgrade(tried.ID(), from).Allowed })
	wantVersions(t, r, from, minorOf(from))
	s.roll(oldest, func(r etcdadmin.Report, id uint64) { wantVerdict(t, r.MayUpgrade(id, from), true, "downgrade") })
	for _, m := range s.Members() {
		if got := testutil.Must(m.Admin.Status(t.Context(), "")).Version; got != from {
			t.Errorf("%s runs %s, want %s", m.Name, got, from)
		}
	}
}

func minorOf(release string) string { return release[:strings.LastIndex(release, ".")] }

func wantVersions(t *testing.T, r etcdadmin.Report, release, downgradeTo string) {
	t.Helper()
	if r.ClusterVersion != minorOf(release) || r.DowngradeTo != downgradeTo {
		t.Errorf("the cluster is at %q and goes down to %q, want %q and %q", r.ClusterVersion, r.DowngradeTo, minorOf(release), downgradeTo)
	}
}

func wantVerdict(t *testing.T, got etcdadmin.Verdict, allowed bool, reason string) {
	t.Helper()
	if got.Allowed != allowed || !strings.Contains(got.Reason, reason) {
		t.Errorf("got %+v, want %v because of %q", got, allowed, reason)
	}
}

func TestAVoterWithAStalledDiskIsNotCountedOnForARestart(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{})
	s.Member(2).StallDisk(etcdproc.LogFiles)
	err := s.admin.Restart(t.Context(), key, s.Member(1).ID(), func(context.Context) error {
		t.Error("the function was called")
		return nil
	})
	wantA[*etcdadmin.UnsafeError](t, err, "1 of 3 voters")

	// The restart is the cure for the stalled member itself.
	testutil.NoError(t, s.admin.Restart(t.Context(), key, s.Member(2).ID(), func(context.Context) error {
		s.Member(2).Kill()
		s.Member(2).Start()
		return nil
	}))
	s.wantVoters(s.Member(2), 3)
}

func TestARestartThatLosesDataOrMeetsARestoreFailsAtOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{Members: 1, Election: 200 * time.Millisecond})
	m := s.Member(0)
	old := m.Snapshot()
	for _, tc := range []struct {
		restart func()
		want    string
	}{
		{func() { m.LoseWrites(5) }, "lost data"},
		{func() { s.Restore(old, m) }, "cluster's ID went"},
	} {
		s.fill(tc.want, 10, 1)
		err := s.admin.Restart(t.Context(), key, m.ID(), func(context.Context) error { tc.restart(); return nil }, etcdadmin.WithAcceptedOutage())
		if err == nil || isA[*etcdadmin.OutcomeUnknownError](err) || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("got %v, want %q", err, tc.want)
		}
	}
}
