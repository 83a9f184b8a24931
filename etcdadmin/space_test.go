package etcdadmin_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// recoverSpace calls RecoverSpace until it is done or fails, and returns the first word of each step.
func (r upkeepRig) recoverSpace(t *testing.T, options ...etcdadmin.SpaceOption) (string, error) {
	t.Helper()
	var steps []string
	for range 20 {
		r.awaitHealthy(t)
		result, err := etcdadmin.New(r.pool).RecoverSpace(t.Context(), key, options...) // It keeps no state.
		if verb, _, _ := strings.Cut(result.Step, " "); verb != "" {
			steps = append(steps, verb)
		}
		if err != nil || result.Done {
			return strings.Join(slices.Compact(steps), " "), err
		}
	}
	t.Fatalf("there is no end to the steps %v", steps)
	return "", nil
}

// countingLate hides the pages that a compaction has freed until the third
// further request to compact, as etcd does when it is slow to end its own reads.
func countingLate() grpc.DialOption {
	var commitsToGo atomic.Int32
	return grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			if _, compacting := request.(*pb.CompactionRequest); compacting && err == nil {
				commitsToGo.Store(3)
			} else if compacting {
				commitsToGo.Add(-1)
			}
			if status, ok := reply.(*pb.StatusResponse); ok && commitsToGo.Load() > 0 {
				status.DbSizeInUse = status.DbSize
			}
			return err
		})
}

func TestRecoverSpaceLeadsOutOfNoSpaceStepByStep(t *testing.T) {
	t.Parallel()
	const quota = 2 << 20
	r := newUpkeepRig(t, testutil.EtcdOptions{Members: 3, QuotaBytes: quota}, etcdpool.Options{EtcdDialOptions: []grpc.DialOption{countingLate()}})
	if steps, err := r.recoverSpace(t, etcdadmin.WithCompaction(0)); steps != "" || err != nil {
		t.Fatalf("with no alarm: got %q and %v", steps, err)
	}
	// Through the log, the data could not outgrow the quota.
	for i := range 40 {
		for _, m := range r.Etcd.Members() {
			m.PutLocally(fmt.Sprint("bulk/", i), strings.Repeat("x", 64<<10))
		}
	}
	testutil.EventuallyEqual(t, "the alarm", func() bool {
		return errors.Is(r.put(t, 0), rpctypes.ErrNoSpace) && len(r.awaitHealthy(t).Alarms) > 0
	}, true)
	_, stuck := r.recoverSpace(t)
	wantUnsafe(t, stuck, "WithCompaction")

	history := func() error {
		_, err := r.Etcd.Admin().Get(t.Context(), "bulk/0", clientv3.WithRev(2))
		return err
	}
	_, err := r.recoverSpace(t, etcdadmin.WithCompaction(1000))
	wantUnsafe(t, err, "keep fewer revisions")
	testutil.NoError(t, history())

	testutil.Must(r.Etcd.Admin().Delete(t.Context(), "bulk/", clientv3.WithPrefix()))
	steps, err := r.recoverSpace(t, etcdadmin.WithCompaction(0))
	if !strings.HasSuffix(steps, "compacted defragmented disarmed") || err != nil {
		t.Fatalf("got %q and %v", steps, err)
	}
	if err := history(); !errors.Is(err, rpctypes.ErrCompacted) {
		t.Errorf("the history gives %v", err)
	}
	testutil.NoError(t, r.put(t, 0))
}
