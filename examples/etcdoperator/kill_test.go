package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

var errKilled = errors.New("killed")

// killer kills one operator before an action, and the next when the action has succeeded, before it hears so. Then it
// lets that action pass, until the next pod has been created.
type killer struct {
	mu      sync.Mutex
	kills   map[string]int
	covered []string
}

// run starts one operator after another until ctx ends.
func (k *killer) run(ctx context.Context, c *pooltest.Cluster, config *rest.Config, mapper meta.RESTMapper, said *transcript) {
	for ctx.Err() == nil {
		err := k.pass(ctx, c, config, mapper)
		said.add(fmt.Sprint(err))
		if !errors.Is(err, errKilled) {
			pause(ctx, 400*time.Millisecond)
		}
	}
}

func (k *killer) wantCovered(t *testing.T) {
	k.mu.Lock()
	defer k.mu.Unlock()
	t.Logf("killed before and after %d actions: %q", len(k.covered), k.covered)
	for _, action := range []string{
		"POST secrets", "POST services", "POST persistentvolumeclaims", "POST pods", "PUT configmaps", "DELETE pods", "DELETE persistentvolumeclaims",
		"UserAdd", "UserGrantRole", "AuthEnable", "MemberAdd", "MemberPromote", "MoveLeader", "Txn",
	} {
		if !slices.ContainsFunc(k.covered, func(covered string) bool { return strings.HasPrefix(covered, action) }) {
			t.Errorf("no operator was killed at %s", action)
		}
	}
}

// pass runs one reconcile with a new pool and a new Admin.
func (k *killer) pass(ctx context.Context, c *pooltest.Cluster, config *rest.Config, mapper meta.RESTMapper) error {
	ctx, kill := context.WithCancel(ctx)
	defer kill()
	v := victim{k, ctx, kill}
	intercepted := rest.CopyConfig(config)
	intercepted.Wrap(func(next http.RoundTripper) http.RoundTripper { return transport{v, next} })
	kube, err := client.New(intercepted, client.Options{Mapper: mapper})
	if err != nil {
		return err
	}
	pool, err := etcdpool.New(etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: kube}, ProfileFor: profileFor(config),
		EtcdDialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(v.intercept)},
	})
	if err != nil {
		return err
	}
	defer pool.Close()
	r := &reconciler{client: kube, pool: pool, admin: etcdadmin.New(pool), peerURL: c.PeerURL}
	if _, err = r.Reconcile(ctx, ctrl.Request{NamespacedName: c.Key}); ctx.Err() != nil {
		return errKilled
	}
	return err
}

// victim is one operator. Once it is killed, none of its actions is sent.
type victim struct {
	*killer
	alive context.Context
	kill  context.CancelFunc
}

// act sends an action, unless the operator is to die first, and reports whether it is still alive.
func (v victim) act(action string, send func() (succeeded bool)) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case v.alive.Err() != nil:
	case v.kills[action] == 0:
		v.kills[action]++
		v.kill()
	case send() && v.kills[action] == 1:
		v.kills[action]++
		v.kill()
		if v.covered = append(v.covered, action); action == "POST pods" {
			clear(v.kills)
		}
	}
	return v.alive.Err() == nil
}

func (v victim) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) (err error) {
	send := func() bool {
		err = invoke(ctx, method, request, reply, conn, options...)
		return err == nil
	}
	if !changesEtcd(request) {
		send()
	} else if !v.act(path.Base(method), send) {
		return errKilled
	}
	return err
}

func changesEtcd(request any) bool {
	switch request := request.(type) {
	case *pb.AuthUserAddRequest, *pb.AuthUserGrantRoleRequest, *pb.AuthEnableRequest, *pb.LeaseRevokeRequest,
		*pb.MemberAddRequest, *pb.MemberPromoteRequest, *pb.MemberRemoveRequest, *pb.MoveLeaderRequest:
		return true
	case *pb.TxnRequest: // The note of a restart.
		return slices.ContainsFunc(request.Success, func(op *pb.RequestOp) bool { return op.GetRequestPut() != nil })
	default:
		return false
	}
}

type transport struct {
	victim
	next http.RoundTripper
}

func (t transport) RoundTrip(r *http.Request) (response *http.Response, err error) {
	if r.Method == http.MethodGet {
		return t.next.RoundTrip(r)
	}
	if t.act(r.Method+" "+strings.TrimPrefix(r.URL.Path, "/api/v1/namespaces/default/"), func() bool {
		response, err = t.next.RoundTrip(r)
		return err == nil && response.StatusCode < http.StatusMultipleChoices
	}) {
		return response, err
	}
	if response != nil {
		response.Body.Close()
	}
	return nil, errKilled
}
