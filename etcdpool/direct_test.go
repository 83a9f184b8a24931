package etcdpool_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// waitingContext tells when a call that was given it begins to wait.
type waitingContext struct {
	context.Context
	onWait func()
}

func (c waitingContext) Done() <-chan struct{} {
	c.onWait()
	return c.Context.Done()
}

func TestTheFirstCallOnADirectRouteNeedsNoAPIServer(t *testing.T) {
	t.Parallel()
	key, etcd := types.NamespacedName{Namespace: "default", Name: "direct"}, testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	address := etcd.Member(0).Relay.Addr()
	unreachable := testutil.Kubeconfig{Server: "https://" + testutil.ClosedAddr(t), CA: newCA().CertPEM, Token: "token"}
	etcdOnly := func(cluster types.NamespacedName) kubeconfig.Layout {
		layout := kubeconfig.ClusterAPILayout(cluster)
		layout.Kubeconfig = kubeconfig.Item{}
		return layout
	}
	getters := map[string]func(context.Context, *etcdpool.Pool) error{
		"Etcd":       func(ctx context.Context, p *etcdpool.Pool) error { return errOf(p.Etcd(ctx, key)) },
		"EtcdMember": func(ctx context.Context, p *etcdpool.Pool) error { return errOf(p.EtcdMember(ctx, key, address)) },
		"EtcdNodes":  func(ctx context.Context, p *etcdpool.Pool) error { return errOf(p.EtcdNodes(ctx, key)) },
	}
	for name, tc := range map[string]struct {
		kubeconfig *testutil.Kubeconfig
		layout     func(types.NamespacedName) kubeconfig.Layout
		apiReason  remoteerr.Reason
	}{
		"the API server is down":       {kubeconfig: &unreachable, apiReason: remoteerr.Refused},
		"the kubeconfig is missing":    {apiReason: remoteerr.CredentialsMissing},
		"the layout has no kubeconfig": {layout: etcdOnly, apiReason: remoteerr.NotManaged},
	} {
		for getter, get := range getters {
			t.Run(name+"/"+getter, func(t *testing.T) {
				t.Parallel()
				secrets := testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", etcd.CA().CertPEM, etcd.CA().KeyPEM))
				if tc.kubeconfig != nil {
					secrets.Set(testutil.KubeconfigSecret(key, *tc.kubeconfig))
				}
				var slow atomic.Bool
				read := newStall(t)
				pool := newPool(t, secrets, logr.Discard(), func(o *etcdpool.Options) {
					o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
						if slow.Load() {
							read.enter()
						}
						return etcdpool.Profile{Route: directTo(address), Layout: tc.layout}, nil
					}
				})
				testutil.NoError(t, pool.Connect(key))
				wantReason(t, errOf(pool.LiveClient(t.Context(), key)), tc.apiReason)

				// The read that the call sets off does not finish until the call waits for it.
				slow.Store(true)
				testutil.NoError(t, get(waitingContext{t.Context(), read.release}, pool))
			})
		}
	}
}
