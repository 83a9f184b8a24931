package etcdadmin_test

import (
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// tenants returns an Admin whose keys lead to these clusters, one each. All report
// the same cluster ID, and a file that is due. changing runs around each change.
func tenants(t *testing.T, changing func(send func() error) error, clusters ...*testutil.Etcd) (*etcdadmin.Admin, []types.NamespacedName) {
	t.Helper()
	secrets, routes := testutil.NewSecretStore(), map[types.NamespacedName]etcdpool.Direct{}
	var keys []types.NamespacedName
	for i, e := range clusters {
		key := types.NamespacedName{Namespace: "tenants", Name: strconv.Itoa(i)}
		secrets.Set(testutil.TLSSecret(key, "etcd", e.CA().CertPEM, e.CA().KeyPEM))
		keys, routes[key] = append(keys, key), routeTo(e.Members()...)
	}
	intercept := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) (err error) {
		send := func() error { return invoke(ctx, method, request, reply, conn, options...) }
		switch request.(type) {
		case *pb.DefragmentRequest, *pb.MemberRemoveRequest:
			err = changing(send)
		default:
			err = send()
		}
		if r, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok && r.GetHeader() != nil {
			r.GetHeader().ClusterId = 42
		}
		if status, ok := reply.(*pb.StatusResponse); ok {
			status.DbSize, status.DbSizeInUse = 1<<30, 1<<20
		}
		return err
	}
	pool := testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: secrets}, EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(intercept)},
		ProfileFor: func(_ context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
			return etcdpool.Profile{Route: routes[key]}, nil
		},
	}))
	t.Cleanup(pool.Close)
	return etcdadmin.New(pool), keys
}

func TestTwentyKeysOnOneEtcdTakeTurns(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, SkipReconfigCheck: true})
	var changes, underWay atomic.Int32
	var clusters []*testutil.Etcd
	for range 20 {
		clusters = append(clusters, e)
	}
	admin, keys := tenants(t, func(send func() error) error {
		changes.Add(1)
		defer underWay.Add(-1)
		if underWay.Add(1) > 1 {
			t.Error("two members are defragmenting or leaving at once")
		}
		time.Sleep(20 * time.Millisecond) // This leaves time for another to begin.
		return send()
	}, clusters...)

	// The pool is new, so no key is known to share its etcd at first.
	for _, change := range []func(int, types.NamespacedName) error{
		func(_ int, key types.NamespacedName) error {
			_, err := admin.Defragment(t.Context(), key)
			return err
		},
		func(i int, key types.NamespacedName) error {
			return admin.Remove(t.Context(), key, e.Member(1+i%2).ID())
		},
	} {
		pending := make([]bool, len(keys))
		for i := range pending {
			pending[i] = true
		}
		testutil.Eventually(t, "all keys have had their turn", func() error {
			errs := make([]error, len(keys))
			var all sync.WaitGroup
			for i, key := range keys {
				if pending[i] {
					all.Go(func() {
						errs[i] = change(i, key)
						pending[i] = errs[i] != nil
					})
				}
			}
			all.Wait()
			return errors.Join(errs...)
		})
	}
	if got := changes.Load(); got < 22 {
		t.Errorf("%d changes, want a defragmentation for each key and two removals", got)
	}
	wantMembers(t, e.Member(0), 1)
}

func TestOnlyKeysOnTheSameEtcdWaitForEachOther(t *testing.T) {
	t.Parallel()
	shared, unrelated := testutil.NewTestEtcd(t, testutil.EtcdOptions{}), testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	admin, keys := tenants(t, func(send func() error) error { return send() }, shared, shared, unrelated)
	reader, writer := io.Pipe()
	var snapshot sync.WaitGroup
	defer snapshot.Wait()
	defer reader.Close()
	snapshot.Go(func() {
		_, err := admin.Snapshot(t.Context(), keys[0], writer)
		writer.CloseWithError(err)
	})
	testutil.Must(reader.Read(make([]byte, 1)))

	if done, err := admin.Defragment(t.Context(), keys[2]); err != nil || done.Member == nil {
		t.Errorf("the unrelated cluster got %+v and %v", done, err)
	}
	testutil.Must(admin.Inspect(t.Context(), keys[1]))
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := admin.Defragment(ctx, keys[1])
	if !isA[*etcdadmin.NotYetError](err) || !strings.Contains(err.Error(), "a snapshot") {
		t.Errorf("during another key's snapshot: got %v", err)
	}
}
