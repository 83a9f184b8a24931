package etcdadmin_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// tap is a pool that records removals, handovers, defragmentations and hashes, and lets
// a test act between the reading of the state and the request.
type tap struct {
	*etcdpool.Pool
	// before runs ahead of each request. An error stands in for etcd's answer.
	before func(node string) error
	sent   []string
}

type tapped struct {
	clientv3.Cluster
	clientv3.Maintenance
	tap  *tap
	node string
}

func (p *tap) EtcdMember(ctx context.Context, key types.NamespacedName, node string) (*etcdpool.EtcdClient, error) {
	client, err := p.Pool.EtcdMember(ctx, key, node)
	if err != nil {
		return nil, err
	}
	c := tapped{client.Cluster, client.Maintenance, p, node}
	return &etcdpool.EtcdClient{KV: client, Watcher: client, Cluster: c, Maintenance: c}, nil
}

func (c tapped) note(request string) error {
	c.tap.sent = append(c.tap.sent, request+"@"+c.node)
	if c.tap.before == nil {
		return nil
	}
	return c.tap.before(c.node)
}

func (c tapped) MemberRemove(ctx context.Context, id uint64) (*clientv3.MemberRemoveResponse, error) {
	if err := c.note("remove"); err != nil {
		return nil, err
	}
	return c.Cluster.MemberRemove(ctx, id)
}

func (c tapped) MoveLeader(ctx context.Context, id uint64) (*clientv3.MoveLeaderResponse, error) {
	if err := c.note("move"); err != nil {
		return nil, err
	}
	return c.Maintenance.MoveLeader(ctx, id)
}

func (c tapped) Defragment(ctx context.Context, node string) (*clientv3.DefragmentResponse, error) {
	if err := c.note("defragment"); err != nil {
		return nil, err
	}
	return c.Maintenance.Defragment(ctx, node)
}

func (c tapped) HashKV(ctx context.Context, node string, revision int64) (*clientv3.HashKVResponse, error) {
	if err := c.note("hash"); err != nil {
		return nil, err
	}
	return c.Maintenance.HashKV(ctx, node, revision)
}

func (p *tap) wantSent(t *testing.T, want string) {
	t.Helper()
	if got := fmt.Sprint(p.sent); got != "["+want+"]" {
		t.Errorf("sent %s, want [%s]", got, want)
	}
	p.sent = nil
}

// tappedThree returns three healthy members, of which the first leads.
func tappedThree(t *testing.T) (*testutil.Etcd, *tap, *etcdadmin.Admin) {
	t.Helper()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, SkipReconfigCheck: true})
	testutil.NoError(t, e.MoveLeader(t.Context(), e.Member(0)))
	p := &tap{Pool: direct(t, e.CA(), e.Members()...)}
	admin := etcdadmin.New(p)
	await(t, admin, allHealthy)
	return e, p, admin
}

func tunnelledCluster(t *testing.T, members int) (*testutil.Cluster, *etcdpool.Pool) {
	t.Helper()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Key: key, Etcd: testutil.EtcdOptions{Members: members, SkipReconfigCheck: true}})
	return c, newPool(t, testutil.NewSecretStore(c.Secrets()...), etcdpool.PortForward{Selector: c.Selector()})
}

func isA[E error](err error) bool {
	var target E
	return errors.As(err, &target)
}

func wantA[E error](t *testing.T, err error) {
	t.Helper()
	if !isA[E](err) {
		t.Fatalf("got %v, want a %T", err, *new(E))
	}
}

func wantUnsafe(t *testing.T, err error, reason string) {
	t.Helper()
	if unsafe, ok := errors.AsType[*etcdadmin.UnsafeError](err); !ok || !strings.Contains(unsafe.Reason, reason) {
		t.Fatalf("got %v, want it to be unsafe because of %q", err, reason)
	}
}

func wantMembers(t *testing.T, via *testutil.Member, want int) {
	t.Helper()
	list, err := via.Admin().MemberList(t.Context())
	testutil.NoError(t, err)
	if len(list.Members) != want {
		t.Fatalf("got the members %v, want %d", list.Members, want)
	}
}

// awaitHealthy inspects until so many members are Healthy, and a quorum says so.
func awaitHealthy(t *testing.T, admin *etcdadmin.Admin, want int) (r etcdadmin.Report) {
	t.Helper()
	testutil.Eventually(t, fmt.Sprint(want, " healthy members"), func() (err error) {
		r, err = admin.Inspect(t.Context(), key)
		healthy := 0
		for _, m := range r.Members {
			if m.Health == etcdadmin.Healthy {
				healthy++
			}
		}
		if err == nil && (healthy != want || !r.Linearizable) {
			err = errors.New(summary(r))
		}
		return err
	})
	return r
}
