package etcdadmin_test

import (
	"context"
	"errors"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// witness is an Admin's pool and its lock. It notes the inspections, the lock's
// calls, and each request on the wire that changes or holds up a member.
type witness struct {
	*etcdpool.Pool
	admin *etcdadmin.Admin

	mu     sync.Mutex
	notes  []string
	faults faults
}

type faults struct {
	lock, extend error
	// answer, if set, takes the place of the member that a request is for.
	answer func(context.Context) error
}

// newWitness has each member report a file of 4 GiB, of which so much is in use.
func newWitness(t *testing.T, e *testutil.Etcd, inUse int64) *witness {
	w := &witness{}
	intercept := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		alarm, isAlarm := request.(*pb.AlarmRequest)
		name := path.Base(method)
		if reads := slices.Contains([]string{"Status", "MemberList", "Range"}, name) || isAlarm && alarm.Action == pb.AlarmRequest_GET; !reads {
			if answer := w.note(name).answer; answer != nil {
				return answer(ctx)
			}
		}
		err := invoke(ctx, method, request, reply, conn, options...)
		if status, ok := reply.(*pb.StatusResponse); ok {
			status.DbSize, status.DbSizeInUse = 4<<30, inUse
		}
		return err
	}
	w.Pool = testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials:     kubeconfig.Secrets{Reader: testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM))},
		Profile:         etcdpool.Profile{Route: routeTo(e.Members()...)},
		EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(intercept)},
	}))
	t.Cleanup(w.Close)
	w.admin = etcdadmin.New(w, etcdadmin.WithLocker(w), etcdadmin.WithGrace(5*time.Second))
	awaitHealthy(t, w.admin, len(e.Members()))
	return w
}

const fragmented, packed = 1 << 20, 4 << 30

func (w *witness) note(what string) faults {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.notes = append(w.notes, what)
	return w.faults
}

func (w *witness) inject(f faults) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.faults = f
}

// watch makes a call, and returns its notes with no repeats.
func (w *witness) watch(f faults, call func() error) (string, error) {
	w.mu.Lock()
	w.notes, w.faults = nil, f
	w.mu.Unlock()
	err := call()
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Join(slices.Compact(w.notes), " "), err
}

func (w *witness) EtcdNodes(ctx context.Context, key types.NamespacedName) ([]string, error) {
	w.note("inspect")
	return w.Pool.EtcdNodes(ctx, key)
}

func (w *witness) Lock(context.Context, types.NamespacedName, time.Duration) (etcdadmin.Lock, error) {
	return w, w.note("lock").lock
}

func (w *witness) Extend(context.Context, time.Duration) error { return w.note("extend").extend }

func (w *witness) Release(context.Context) { w.note("release") }

func errOf[T any](_ T, err error) error { return err }

func TestEveryChangeIsSentUnderTheLockOrNotAtAll(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{SkipReconfigCheck: true})
	first := e.Member(0)
	for range 3 {
		testutil.Must(first.Admin().Put(ctx, "history", ""))
	}
	// check tries a change with each fault of the lock, and then makes it.
	check := func(w *witness, request string, change func() error) {
		t.Helper()
		errDown := errors.New("the lock's store is down")
		for _, tc := range []struct {
			faults faults
			cause  error
			notes  string
		}{
			{faults{lock: etcdadmin.ErrLocked}, etcdadmin.ErrLocked, "inspect lock"},
			{faults{lock: errDown}, errDown, "inspect lock"},
			{faults{extend: etcdadmin.ErrLocked}, etcdadmin.ErrLocked, "inspect lock inspect extend release"},
			{faults{extend: errDown}, errDown, "inspect lock inspect extend release"},
		} {
			notes, err := w.watch(tc.faults, change)
			if notes != tc.notes || !errors.Is(err, tc.cause) || isA[*etcdadmin.NotYetError](err) != errors.Is(tc.cause, etcdadmin.ErrLocked) {
				t.Fatalf("%s with %+v: got %q and %v, want %q", request, tc.faults, notes, err, tc.notes)
			}
		}
		order := regexp.MustCompile("^inspect lock inspect (extend " + request + " (extend |inspect )*)+release( inspect)?$")
		testutil.Eventually(t, request+" is accepted", func() error {
			notes, err := w.watch(faults{}, change)
			if !order.MatchString(notes) || err != nil && !isA[*etcdadmin.NotYetError](err) {
				t.Fatalf("got %q and %v, want %s", notes, err, order)
			}
			return err
		})
	}

	w := newWitness(t, e, packed)
	testutil.Must(pb.NewMaintenanceClient(first.Admin().ActiveConnection()).Alarm(ctx,
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: first.ID(), Alarm: pb.AlarmType_NOSPACE}))
	check(w, "Compact", func() error { return errOf(w.admin.RecoverSpace(ctx, key, etcdadmin.WithCompaction(1))) })
	check(w, "Alarm", func() error {
		return w.admin.Disarm(ctx, key, etcdadmin.Alarm{MemberID: first.ID(), Type: etcdadmin.AlarmNoSpace})
	})
	check(w, "HashKV", func() error { return errOf(w.admin.Verify(ctx, key)) })
	second := testutil.Must(e.Prepare())
	check(w, "MemberAdd", func() error { return errOf(w.admin.AddLearner(ctx, key, second.PeerURL())) })

	testutil.NoError(t, second.Start(ctx))
	w = newWitness(t, e, fragmented)
	check(w, "Defragment", func() error { return errOf(w.admin.Defragment(ctx, key)) })
	check(w, "MemberPromote", func() error { return w.admin.Promote(ctx, key, second.ID()) })
	testutil.EventuallyEqual(t, "the second member votes", second.Votes, true)
	awaitHealthy(t, w.admin, 2)
	check(w, "MoveLeader", func() error { return w.admin.MoveLeader(ctx, key, second.ID()) })
	awaitHealthy(t, w.admin, 2)
	check(w, "MemberRemove", func() error { return w.admin.RemoveNode(ctx, key, first.Node) })
	wantMembers(t, second, 1)
}

func TestLockIsHeldOnlyWhileARequestMayTakeEffect(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	w := newWitness(t, e, fragmented)
	add := func() error { return errOf(w.admin.AddLearner(ctx, key, "https://"+testutil.ClosedAddr(t))) }
	answer := func(err error) faults { return faults{answer: func(context.Context) error { return err }} }
	isNil := func(err error) bool { return err == nil }
	unknown := isA[*etcdadmin.OutcomeUnknownError]
	cancelled, cancel := context.WithCancel(ctx)
	defer cancel()
	hashing, stopHashing := context.WithCancel(ctx)
	defer stopHashing()
	for _, tc := range []struct {
		name   string
		faults faults
		call   func() error
		notes  string
		is     func(error) bool
	}{
		{"nothing to do", faults{}, func() error { return w.admin.Remove(ctx, key, 1) }, "inspect", isNil},
		{"unsafe", faults{}, func() error { return w.admin.Remove(ctx, key, e.Member(0).ID()) }, "inspect", isA[*etcdadmin.UnsafeError]},
		{"a snapshot", faults{}, func() error { return errOf(w.admin.Snapshot(ctx, key, io.Discard)) }, "inspect", isNil},
		{"etcd refuses", answer(rpctypes.ErrGRPCUnhealthy), add, "inspect lock inspect extend MemberAdd release", isA[*etcdadmin.NotYetError]},
		{"etcd times out", answer(rpctypes.ErrGRPCTimeout), add, "inspect lock inspect extend MemberAdd", unknown},
		{
			"the caller gives up", faults{answer: func(ctx context.Context) error { cancel(); return ctx.Err() }},
			func() error { return errOf(w.admin.Defragment(cancelled, key)) }, "inspect lock inspect extend Defragment", unknown,
		},
		{
			"the caller leaves a hash running", faults{answer: func(ctx context.Context) error { stopHashing(); return ctx.Err() }},
			func() error { return errOf(w.admin.Verify(hashing, key)) }, "inspect lock inspect extend HashKV",
			func(err error) bool { return errors.Is(err, context.Canceled) },
		},
		{
			"the lock is lost", faults{answer: func(ctx context.Context) error {
				w.inject(faults{extend: etcdadmin.ErrLocked})
				<-ctx.Done()
				return ctx.Err()
			}},
			func() error { return errOf(w.admin.Defragment(ctx, key)) }, "inspect lock inspect extend Defragment extend",
			func(err error) bool {
				return unknown(err) && !errors.Is(err, context.Canceled) && strings.Contains(err.Error(), etcdadmin.ErrLocked.Error())
			},
		},
	} {
		if notes, err := w.watch(tc.faults, tc.call); notes != tc.notes || !tc.is(err) {
			t.Errorf("%s: got %q and %v, want %q", tc.name, notes, err, tc.notes)
		}
	}
}
