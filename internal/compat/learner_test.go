//go:build oldetcd

package compat

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

var key = types.NamespacedName{Namespace: "default", Name: "old"}

// poolAs returns a pool that reaches one member as a user.
func poolAs(t *testing.T, user string, ca *testutil.CA, address string) *etcdpool.Pool {
	pair := testutil.Must(ca.Client(user))
	secrets := testutil.NewSecretStore(
		testutil.TLSSecret(key, "etcd", ca.CertPEM, nil), testutil.TLSSecret(key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM))
	pool := testutil.Must(etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: secrets},
		Profile:     etcdpool.Profile{Route: etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: address, Node: "node"}}}},
	}))
	t.Cleanup(pool.Close)
	return pool
}

func awaitVoter(t *testing.T, pool *etcdpool.Pool) (etcd *etcdpool.EtcdClient) {
	testutil.Eventually(t, "a voter serves", func() (err error) {
		etcd, err = pool.Etcd(t.Context(), key)
		return err
	})
	return etcd
}

func TestEtcd34Learner(t *testing.T) {
	ctx, ca := t.Context(), testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	voterPeer, learnerPeer := "http://"+freeAddress(t), "http://"+freeAddress(t)
	address, _ := startEtcd(t, "voter", voterPeer, ca)
	voter := awaitVoter(t, poolAs(t, "root", ca, address))
	id := testutil.Must(voter.MemberAddAsLearner(ctx, []string{learnerPeer})).Member.GetID()
	address, _ = startEtcd(t, "learner", learnerPeer, ca, "voter="+voterPeer)

	pool := poolAs(t, "root", ca, address)
	var learner *etcdpool.EtcdClient
	testutil.Eventually(t, "the learner is connected", func() (err error) {
		learner, err = pool.EtcdMember(ctx, key, "node")
		return err
	})
	if _, err := pool.Etcd(ctx, key); err == nil || !strings.Contains(err.Error(), "it is a learner") || pool.Status(key).Members[0].ID != id {
		t.Errorf("got %v, and %+v", err, pool.Status(key).Members)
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
		_, err := voter.MemberPromote(ctx, id)
		return err
	})
	testutil.Must(awaitVoter(t, pool).Put(ctx, "key", "value"))
}

func TestEtcd34WithAuthentication(t *testing.T) {
	ctx, ca := t.Context(), testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	address, _ := startEtcd(t, "voter", "http://"+freeAddress(t), ca)
	root := awaitVoter(t, poolAs(t, "root", ca, address))
	testutil.Must(root.RoleAdd(ctx, "root"))
	testutil.Must(root.UserAdd(ctx, "root", "password"))
	testutil.Must(root.UserGrantRole(ctx, "root", "root"))
	id := testutil.Must(root.AuthEnable(ctx)).Header.GetMemberId()

	pool := poolAs(t, "stranger", ca, address)
	if _, err := awaitVoter(t, pool).Get(ctx, "key"); !errors.Is(err, rpctypes.ErrPermissionDenied) || pool.Status(key).Members[0].ID != id {
		t.Errorf("got %v, and %+v", err, pool.Status(key).Members)
	}
}
