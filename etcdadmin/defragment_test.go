package etcdadmin_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// upkeepRig is a healthy cluster, reached through tunnels.
type upkeepRig struct {
	*testutil.Cluster
	pool  *etcdpool.Pool
	admin *etcdadmin.Admin
}

func newUpkeepRig(t *testing.T, etcd testutil.EtcdOptions, options etcdpool.Options) upkeepRig {
	t.Helper()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Key: key, Etcd: etcd})
	options.Credentials = kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)}
	options.Profile.Route = etcdpool.PortForward{Selector: c.Selector()}
	p := testutil.Must(etcdpool.New(options))
	t.Cleanup(p.Close)
	r := upkeepRig{c, p, etcdadmin.New(p, etcdadmin.WithGrace(2*time.Second))}
	r.awaitHealthy(t)
	return r
}

func (r upkeepRig) awaitHealthy(t *testing.T) (report etcdadmin.Report) {
	t.Helper()
	testutil.Eventually(t, "all are healthy", func() (err error) {
		report, err = r.admin.Inspect(t.Context(), key)
		for _, m := range report.Members {
			err = errors.Join(err, m.Cause)
		}
		return err
	})
	return report
}

// put writes the i-th value of 64 KiB.
func (r upkeepRig) put(t *testing.T, i int) error {
	_, err := r.Etcd.Admin().Put(t.Context(), fmt.Sprint("bulk/", i), strings.Repeat(fmt.Sprintf("%8d", i), 8<<10))
	return err
}

func (r upkeepRig) fill(t *testing.T) {
	t.Helper()
	for i := range 24 {
		testutil.NoError(t, r.put(t, i))
	}
}

func (r upkeepRig) deleteAndCompact(t *testing.T) {
	t.Helper()
	client := testutil.Must(r.pool.Etcd(t.Context(), key))
	deleted, err := client.Delete(t.Context(), "bulk/", clientv3.WithPrefix())
	testutil.NoError(t, err)
	// etcd counts freed pages at a commit with no older read open. Each request makes one.
	testutil.EventuallyEqual(t, "a member has counted the free pages", func() bool {
		if _, err := client.Compact(t.Context(), deleted.Header.Revision, clientv3.WithCompactPhysical()); !errors.Is(err, rpctypes.ErrCompacted) {
			testutil.NoError(t, err)
		}
		return slices.ContainsFunc(r.awaitHealthy(t).Members, func(m etcdadmin.Member) bool { return m.DBSizeInUse < m.DBSize/4 })
	}, true)
}

// fragment leaves most of every member's file unused.
func (r upkeepRig) fragment(t *testing.T) {
	t.Helper()
	r.fill(t)
	r.deleteAndCompact(t)
	testutil.Eventually(t, "the free pages are counted", func() error {
		_, err := r.Etcd.Admin().Put(t.Context(), "tick", "")
		for _, m := range r.awaitHealthy(t).Members {
			if m.DBSizeInUse > m.DBSize/4 {
				return fmt.Errorf("got %+v", m)
			}
		}
		return err
	})
}

func TestFullDatabaseIsCuredByCompactDefragmentDisarm(t *testing.T) {
	t.Parallel()
	const quota = 2 << 20
	r := newUpkeepRig(t, testutil.EtcdOptions{Members: 3, QuotaBytes: quota}, etcdpool.Options{})
	var err error
	for i := 0; err == nil && i < 1000; i++ {
		err = r.put(t, i)
	}
	client := testutil.Must(r.pool.Etcd(t.Context(), key))
	for range 20 {
		if _, err := client.Put(t.Context(), "k", "v"); !errors.Is(err, rpctypes.ErrNoSpace) {
			t.Fatalf("got %v, want no space", err)
		}
	}
	if alarms := r.awaitHealthy(t).Alarms; len(alarms) == 0 || alarms[0].Type != etcdadmin.AlarmNoSpace {
		t.Fatalf("got the alarms %v", alarms)
	}
	for _, m := range r.pool.Status(key).Members {
		if m.State != etcdpool.StateConnected || m.Failures != 0 {
			t.Errorf("got %+v", m)
		}
	}

	r.deleteAndCompact(t)
	for remaining := 2; remaining >= 0; remaining-- {
		leader := r.awaitHealthy(t).Leader
		done, err := r.admin.Defragment(t.Context(), key)
		testutil.NoError(t, err)
		if done.Member == nil || done.Remaining != remaining || done.Member.ID == leader && remaining > 0 {
			t.Fatalf("got %+v of %+v, want %d remaining and the leader %d last", done, done.Member, remaining, leader)
		}
	}
	if done, err := r.admin.Defragment(t.Context(), key); err != nil || done.Member != nil {
		t.Errorf("got %+v, %v, want nothing left to do", done, err)
	}
	for _, alarm := range r.awaitHealthy(t).Alarms {
		testutil.NoError(t, r.admin.Disarm(t.Context(), key, alarm))
		testutil.NoError(t, r.admin.Disarm(t.Context(), key, alarm))
	}
	testutil.NoError(t, r.put(t, 0))
	report := r.awaitHealthy(t)
	for _, m := range report.Members {
		if m.DBSize > quota/4 || len(report.Alarms) > 0 {
			t.Errorf("got %+v", m)
		}
	}
}

func TestALeaderHandsOverBeforeItIsDefragmented(t *testing.T) {
	t.Parallel()
	for members, want := range map[int]string{1: "defragment@1", 2: "defragment@2 move@1 defragment@1"} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			r := newUpkeepRig(t, testutil.EtcdOptions{Members: members}, etcdpool.Options{})
			testutil.NoError(t, r.Etcd.MoveLeader(t.Context(), r.Etcd.Member(0)))
			r.fragment(t)
			p := &tap{Pool: r.pool}
			admin := etcdadmin.New(p)
			for range members + 1 {
				r.awaitHealthy(t)
				testutil.Must(admin.Defragment(t.Context(), key, etcdadmin.WithThresholds(45, 0), etcdadmin.WithHandover()))
			}
			p.wantSent(t, strings.ReplaceAll(want, "@", "@"+r.ID+"-cp-"))
		})
	}
}

func TestDefragmentingMemberIsNotTakenForDead(t *testing.T) {
	t.Parallel()
	const probeTimeout = 2 * time.Second
	r := newUpkeepRig(t, testutil.EtcdOptions{}, etcdpool.Options{ProbeInterval: 100 * time.Millisecond, ProbeTimeout: probeTimeout})
	r.fragment(t)
	if done, err := r.admin.Defragment(t.Context(), key); err != nil || done.Member != nil {
		t.Fatalf("got %+v, %v, want a small file left alone", done, err)
	}

	member := r.Etcd.Member(0)
	dials, since := member.Relay.Accepted(), r.pool.Status(key).Members[0].Since
	release := member.HoldBackend()
	defer release()
	done := make(chan error, 1)
	go func() {
		_, err := r.admin.Defragment(t.Context(), key, etcdadmin.WithThresholds(45, 0))
		done <- err
	}()
	testutil.Eventually(t, "the member gives no status for several probes", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 3*probeTimeout)
		defer cancel()
		if _, err := member.Admin().Status(ctx, member.Admin().Endpoints()[0]); !errors.Is(err, context.DeadlineExceeded) {
			return errors.Join(errors.New("it answers"), err)
		}
		return nil
	})
	if m := r.pool.Status(key).Members[0]; m.State != etcdpool.StateConnected || !m.Since.Equal(since) || member.Relay.Accepted() != dials {
		t.Errorf("got %+v and %d new connections", m, member.Relay.Accepted()-dials)
	}
	release()
	testutil.NoError(t, <-done)
}

func TestDefragmentationWithoutReplyHasUnknownOutcome(t *testing.T) {
	t.Parallel()
	r := newUpkeepRig(t, testutil.EtcdOptions{}, etcdpool.Options{})
	r.fragment(t)

	t.Log("a failure that the member reports is no unknown outcome")
	diskFull := status.Error(codes.Unknown, "no space left on device")
	p := &tap{Pool: r.pool, before: func(string) error { return diskFull }}
	if _, err := etcdadmin.New(p).Defragment(t.Context(), key, etcdadmin.WithThresholds(0, 0)); !errors.Is(err, diskFull) || isA[*etcdadmin.OutcomeUnknownError](err) {
		t.Errorf("got %v", err)
	}
	p.wantSent(t, "defragment@"+r.Etcd.Member(0).Node)

	member := r.Etcd.Member(0)
	release := member.HoldBackend()
	defer release()
	done := make(chan error, 1)
	go func() {
		_, err := r.admin.Defragment(t.Context(), key, etcdadmin.WithThresholds(0, 0))
		done <- err
	}()
	testutil.Eventually(t, "the member defragments", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		if _, err := member.Admin().Status(ctx, member.Admin().Endpoints()[0]); err == nil {
			return errors.New("it answers")
		}
		return nil
	})
	member.Relay.Cut()
	if err := <-done; !errors.As(err, new(*etcdadmin.OutcomeUnknownError)) {
		t.Errorf("got %v, want an unknown outcome", err)
	}
	release()
	r.awaitHealthy(t)
	if again, err := r.admin.Defragment(t.Context(), key, etcdadmin.WithThresholds(0, 0)); err != nil || again.Member != nil {
		t.Errorf("got %+v, %v, want the work found done", again, err)
	}
}

func TestDefragmentAndDisarmRejectBadArguments(t *testing.T) {
	admin := etcdadmin.New(nil)
	if _, err := admin.Defragment(t.Context(), key, etcdadmin.WithThresholds(101, 0)); err == nil {
		t.Error("101% was accepted")
	}
	if err := admin.Disarm(t.Context(), key, etcdadmin.Alarm{}); err == nil {
		t.Error("an alarm without a type was accepted")
	}
}

func TestCorruptAlarmOfTheWholeClusterCanBeDisarmed(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	admin := etcdadmin.New(direct(t, e.CA(), e.Members()...))
	_, err := pb.NewMaintenanceClient(e.Member(0).Admin().ActiveConnection()).Alarm(t.Context(),
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_CORRUPT})
	testutil.NoError(t, err)
	testutil.NoError(t, admin.Disarm(t.Context(), key, await(t, admin, "cp-1=Unhealthy quorum+0").Alarms[0]))
	await(t, admin, "cp-1=Healthy quorum+0")
}
