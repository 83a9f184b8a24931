package etcdpool

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/etcdclient"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// use returns a key's active cluster, starting it if need be, and keeps it from being evicted for a while.
func (p *Pool) use(key types.NamespacedName, target remoteerr.Target) (*activeCluster, error) {
	if h := p.lookup(key); h != nil {
		if a := h.useActive(target); a != nil {
			return a, nil
		}
	}
	h, err := p.handle(key)
	if err != nil {
		return nil, err
	}
	return h.use(target)
}

// connected returns a cluster's handle once its API server is connected.
func (p *Pool) connected(ctx context.Context, key types.NamespacedName) (*handle, error) {
	a, err := p.use(key, remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	_, err = a.cluster.API(ctx)
	return a.handle, err
}

// LiveClient returns a client that reads from the API server and caches nothing.
func (p *Pool) LiveClient(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	h, err := p.connected(ctx, key)
	if err != nil {
		return nil, err
	}
	return h.liveClient()
}

// Clientset returns client-go's typed clients. A watch on them ends cleanly when its connection is replaced; resume it
// as you would after a timeout. If the cluster has been silent for 7 s or more between the two watches, it may have
// been restored from a backup. A watch that resumes from the last event's version then ends with 410 Gone: list again,
// as informers do.
//
// These clients' requests carry the made-up host remote-cluster.invalid, which the pool replaces. So give none of their
// URLs to a tool that dials by itself: use [Pool.Exec] or [Pool.DialPod].
func (p *Pool) Clientset(ctx context.Context, key types.NamespacedName) (kubernetes.Interface, error) {
	h, err := p.connected(ctx, key)
	if err != nil {
		return nil, err
	}
	clientset, err := h.clientset()
	if err != nil {
		return nil, err
	}
	return clientset, nil
}

// RESTConfig returns a copy of the credentials that work now, for tools that make their own connections. Such
// connections do not follow a rotation, and their errors are not typed. For client-go's clients, use
// [Pool.StableConfig].
func (p *Pool) RESTConfig(ctx context.Context, key types.NamespacedName) (*rest.Config, error) {
	a, err := p.use(key, remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return a.cluster.RESTConfig(ctx)
}

// DialPod opens a tunnel to a TCP port of a pod. The caller must close it. It
// also ends if the cluster is forgotten or its kubeconfig is deleted; ctx bounds
// only the dial. If nothing listens on the port, the first Read fails with the
// reason Refused.
func (p *Pool) DialPod(ctx context.Context, key, pod types.NamespacedName, port int) (net.Conn, error) {
	a, err := p.use(key, remoteerr.APIServer)
	if err != nil {
		return nil, err
	}
	return a.api.DialPod(ctx, pod, port)
}

// Etcd returns a client that sends each call to a working voter. A call that fails is tried on another voter only if
// the call is read-only or was never sent.
func (p *Pool) Etcd(ctx context.Context, key types.NamespacedName) (*EtcdClient, error) {
	return p.etcdClient(ctx, key, state.AnyVoter)
}

// EtcdMember returns a client for the member on a node, and no other. node is
// one of [Pool.EtcdNodes].
func (p *Pool) EtcdMember(ctx context.Context, key types.NamespacedName, node string) (*EtcdClient, error) {
	if node == "" {
		return nil, errors.New("etcdpool: EtcdMember needs the name of a node; Etcd chooses one")
	}
	return p.etcdClient(ctx, key, node)
}

func (p *Pool) etcdClient(ctx context.Context, key types.NamespacedName, node string) (*EtcdClient, error) {
	a, err := p.use(key, remoteerr.Etcd)
	if err != nil {
		return nil, err
	}
	stubs, err := a.etcd.Stubs(ctx, a.handle.etcd, node)
	if err != nil {
		return nil, err
	}
	return newEtcdClient(stubs), nil
}

// EtcdNodes returns, sorted, the nodes on which the cluster's route finds an etcd member. While the API server is down
// it returns the last known nodes, since their tunnels may still work. With [PortForward.ByPod] it returns the pods' names.
func (p *Pool) EtcdNodes(ctx context.Context, key types.NamespacedName) ([]string, error) {
	a, err := p.use(key, remoteerr.Etcd)
	if err != nil {
		return nil, err
	}
	return a.etcd.Nodes(ctx)
}

// AcceptEtcd makes the pool treat the etcd with this ID as the cluster's etcd from now on. Call it after a restore, if
// the restored members are on too few of the route's nodes for the pool to switch to them by itself. Pass the ClusterID
// of an etcdadmin report that has the disagreement ClusterReplaced.
//
// The pool sends calls to the first etcd that has answered. By itself it switches to another etcd only once most of the
// route's nodes answer as members of that etcd, so one stray member cannot mislead it. After this call the pool does
// not go back to the former etcd by itself, for as long as it holds the cluster.
//
// Watches and keep-alives on the former etcd end. API clients and informers are left
// alone. The call does no I/O, and fails unless a member has answered with that ID.
func (p *Pool) AcceptEtcd(key types.NamespacedName, clusterID uint64) error {
	a := p.held(key)
	if a == nil || clusterID == 0 || !slices.ContainsFunc(a.cluster.Snapshot().Members, func(l state.LinkView) bool { return l.Facts.ClusterID == clusterID }) {
		return fmt.Errorf("cluster %s: cannot accept etcd cluster %x: no member has answered with that ID; take it from a fresh report", key, clusterID)
	}
	a.cluster.Send(state.EtcdAccepted{ClusterID: clusterID})
	return nil
}

// EtcdClient is etcd's client API on the pool's connections. It is cheap to
// get, may be kept, and is safe for concurrent use.
//
// A client from [Pool.EtcdMember] sends all calls to its member, and ignores the endpoint argument of Status,
// Defragment and HashKV. For a client from [Pool.Etcd], that argument must be a node's name or a client URL that only
// one member has, and MoveLeader goes to the leader. None of these four calls fails over to another member.
//
// Watches and keep-alives wait out an outage and resume, on another voter if the client is from [Pool.Etcd]. They end
// when the cluster is forgotten, and when its etcd turns out to have been replaced or restored; a keep-alive may
// instead find its lease gone. Watcher.Close ends only this client's watches, and Lease.Close only its keep-alives.
type EtcdClient struct {
	clientv3.KV
	clientv3.Watcher
	clientv3.Lease
	clientv3.Cluster
	clientv3.Maintenance
	clientv3.Auth

	watcher etcdclient.Watcher
	lease   etcdclient.Lease
}

func newEtcdClient(stubs *etcdclient.Stubs) *EtcdClient {
	c := &EtcdClient{
		KV: stubs.KV, Cluster: stubs.Cluster, Maintenance: stubs.Maintenance, Auth: stubs.Auth,
		watcher: etcdclient.Watcher{Stubs: stubs}, lease: etcdclient.Lease{Lease: stubs.Lease, Stubs: stubs},
	}
	c.Watcher, c.Lease = &c.watcher, &c.lease
	return c
}

// Close ends the watches and keep-alives of this client, as their contexts
// would. It is optional, closes no connection and returns nil.
func (c *EtcdClient) Close() error { return errors.Join(c.watcher.Close(), c.lease.Close()) }

// Client returns a new *clientv3.Client on the same connections, for packages
// such as concurrency. Closing it is optional, and ends only its own watches
// and keep-alives. The pool manages the endpoints, so do not call its Sync,
// SetEndpoints, Dial or ActiveConnection.
func (c *EtcdClient) Client() *clientv3.Client {
	own := newEtcdClient(c.watcher.Stubs)
	client := clientv3.NewCtxClient(context.Background())
	client.KV, client.Watcher, client.Lease = own.KV, own.Watcher, own.Lease
	client.Cluster, client.Maintenance, client.Auth = own.Cluster, own.Maintenance, own.Auth
	return client
}
