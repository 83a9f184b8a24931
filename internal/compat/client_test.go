//go:build etcdproc

package compat

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestCallsAndStreamsThroughATunnel(t *testing.T) {
	t.Parallel()
	e := etcdproc.New(t, etcdproc.Options{Members: 1})
	ctx, c := t.Context(), testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{CA: e.CA}})
	node := c.Node(0)
	node.Kubelet.Route(node.Pod, testutil.EtcdPort, e.Member(0).Relay.Addr())
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)}}))
	defer pool.Close()

	m := testutil.Must(etcdadmin.New(pool).Inspect(ctx, c.Key)).Members[0]
	if m.Health != etcdadmin.Healthy || m.Node != node.Name || m.ID != e.Member(0).ID() {
		t.Fatalf("got %+v", m)
	}
	t.Log("etcd", m.Version)

	etcd := testutil.Must(pool.Etcd(ctx, c.Key))
	events := etcd.Watch(ctx, "key")
	revision := testutil.Must(etcd.Put(ctx, "key", string(make([]byte, 1<<20)))).Header.Revision
	if got := (<-events).Events[0].Kv.ModRevision; got != revision {
		t.Errorf("watched revision %d, want %d", got, revision)
	}
	session := testutil.Must(concurrency.NewSession(etcd.Client()))
	testutil.NoError(t, errors.Join(concurrency.NewMutex(session, "lock").Lock(ctx), session.Close()))
	testutil.Must(etcd.Defragment(ctx, node.Name))

	e.Member(0).Kill()
	testutil.EventuallyEqual(t, "the reason", func() remoteerr.Reason {
		_, err := etcd.Get(ctx, "key")
		return remoteerr.Classify(err)
	}, remoteerr.Refused)
}

func TestALearnerRefusesUntilItIsPromoted(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Members: 1})
	m := s.Prepare("")
	s.AddLearner(m, s.Member(0))
	s.routeTo(m)

	learner := testutil.Must(s.pool.EtcdMember(ctx, key, m.Node))
	if _, err := s.pool.Etcd(ctx, key); err == nil || !strings.Contains(err.Error(), "it is a learner") || s.pool.Status(key).Members[0].ID != m.ID() {
		t.Errorf("got %v, and %+v", err, s.pool.Status(key).Members)
	}
	bounded, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_, readErr := learner.Get(bounded, "key")
	_, renewErr := learner.KeepAliveOnce(bounded, 1)
	response := <-learner.Watch(bounded, "key")
	for call, err := range map[string]error{"read": readErr, "keep-alive": renewErr, "watch": response.Err()} {
		if !errors.Is(err, rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner)) {
			t.Errorf("a %s on the learner: got %v", call, err)
		}
	}

	testutil.Eventually(t, "the promotion", func() error {
		_, err := s.Member(0).Admin.MemberPromote(ctx, m.ID())
		return err
	})
	testutil.Eventually(t, "a voter serves", func() error {
		_, err := s.pool.Etcd(ctx, key)
		return err
	})
	testutil.Must(testutil.Must(s.pool.Etcd(ctx, key)).Put(ctx, "key", "value"))
}

func TestAUserWhoMayReadNoKey(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Members: 1})
	m := s.Member(0)
	testutil.Must(m.Admin.RoleAdd(ctx, "root"))
	testutil.Must(m.Admin.UserAdd(ctx, "root", "password"))
	testutil.Must(m.Admin.UserGrantRole(ctx, "root", "root"))
	testutil.Must(m.Admin.AuthEnable(ctx))

	s.connect("stranger", etcdpool.Options{Profile: etcdpool.Profile{Route: routeTo(m)}})
	etcd := testutil.Must(s.pool.Etcd(ctx, key))
	if _, err := etcd.Get(ctx, "key"); !errors.Is(err, rpctypes.ErrPermissionDenied) || s.pool.Status(key).Members[0].ID != m.ID() {
		t.Errorf("got %v, and %+v", err, s.pool.Status(key).Members)
	}
	// The refusal of the read proves as much as its answer. But early releases of 3.6 give a status only to root.
	_, err := etcd.Status(ctx, m.Node)
	if r := s.inspect(); (r.Members[0].Health == etcdadmin.Healthy) != (err == nil) {
		t.Errorf("got %+v, while a status gives %v", r, err)
	}
}
