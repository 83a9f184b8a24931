package capi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// callTimeout is the CallTimeout of the clients that EtcdClient returns. It is so long that the pool's own limits apply
// first. KubeadmControlPlane's client has no value for "no timeout": with zero, each call would expire at once.
const callTimeout = time.Hour

// nextMemberAfter is how long EtcdClient waits for one member before it also asks the next.
const nextMemberAfter = time.Second

// EtcdClient returns KubeadmControlPlane's own etcd client, on the pool's
// connection to the member on one of nodes. Its reads go to that member.
//
// It asks the members for their status in the order given, and takes the first that answers. If one takes more than a
// second, the next is asked beside it. A learner, or a member with no leader, cannot list the members, so it is taken
// only if no other answers. LeaderID is from that status, and is 0 if there is no leader: get a new client for each
// pass. A member that the pool knows to have been removed is not asked, because in etcd 3.5 to 3.7 a status request
// makes a removed member panic.
//
// The pool's DialTimeout and EtcdTimeout bound each call. Lower the client's
// CallTimeout for a shorter bound. Close is optional, and closes no connection.
//
// A failure to reach a member, from EtcdClient or from the client that it returns, is
// typed like the package's other connection errors. etcd's own answers pass through.
//
// RemoveMember and MoveLeader are [etcdadmin.Admin.Remove] and [etcdadmin.Admin.MoveLeader], so they
// refuse what would cost the quorum, and choose the member to ask. Make one such call on a cluster
// at a time, as KubeadmControlPlane does.
func EtcdClient(ctx context.Context, pool *etcdpool.Pool, cluster client.ObjectKey, nodes []string) (*etcd.Client, error) {
	return etcdOf{cluster: cluster, pool: pool, admin: etcdadmin.New(pool), recheck: func() {}}.client(ctx, nodes)
}

// etcdOf is one cluster's etcd.
type etcdOf struct {
	cluster client.ObjectKey
	pool    *etcdpool.Pool
	admin   *etcdadmin.Admin
	// recheck is called when a read fails, or finds no leader.
	recheck func()
}

func (e etcdOf) client(ctx context.Context, nodes []string) (*etcd.Client, error) {
	if len(nodes) == 0 {
		return nil, fmt.Errorf("capi: cluster %s: EtcdClient needs the name of at least one node", e.cluster)
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan answer, len(nodes))
	askNext := func() {
		node := nodes[0]
		nodes = nodes[1:]
		asking.Go(func() { answers <- e.ask(ctx, node) })
	}

	var fallback *etcd.Client
	failures := map[string]error{}
	askNext()
	for waiting := 1; waiting > 0; {
		select {
		case <-time.After(nextMemberAfter):
		case a := <-answers:
			waiting--
			switch {
			case errors.Is(ctx.Err(), context.Canceled):
				return nil, ctx.Err()
			case a.err != nil:
				failures[a.node] = a.err
			case a.canList:
				return a.client, nil
			case fallback == nil:
				fallback = a.client
			}
		}
		// Past the deadline, the remaining nodes would be reported as timed out without having been asked.
		if len(nodes) > 0 && ctx.Err() == nil {
			askNext()
			waiting++
		}
	}
	e.recheck()
	if fallback != nil {
		return fallback, nil
	}
	return nil, mark(joinByNode(failures))
}

// answer is what came of asking the member on a node for its status.
type answer struct {
	node   string
	client *etcd.Client
	// canList is set for a voter that knows a leader.
	canList bool
	err     error
}

func (e etcdOf) ask(ctx context.Context, node string) answer {
	pooled, err := e.pool.EtcdMember(ctx, e.cluster, node)
	if err != nil {
		return answer{node: node, err: err}
	}
	m := member{etcdOf: e, pooled: pooled, node: node}
	status, err := m.status(ctx)
	if err != nil {
		return answer{node: node, err: err}
	}
	return answer{
		node: node, canList: status.Leader != 0 && !status.IsLearner,
		client: &etcd.Client{EtcdClient: m, Endpoint: m.endpoint(), LeaderID: status.Leader, CallTimeout: callTimeout},
	}
}

// joinByNode joins the failures into one line, sorted by node.
// KubeadmControlPlane shuffles the nodes and copies the message into conditions,
// so keeping the caller's order would have it update its Machines on every pass.
func joinByNode(failures map[string]error) (joined error) {
	for _, node := range slices.Sorted(maps.Keys(failures)) {
		if joined == nil {
			joined = failures[node]
		} else {
			joined = fmt.Errorf("%w; %w", joined, failures[node])
		}
	}
	return joined
}

// member implements the part of clientv3 that an [etcd.Client] needs, on the pool's connection to one member.
type member struct {
	etcdOf
	pooled *etcdpool.EtcdClient
	node   string
}

// endpoint is the name of kubeadm's pod, as in KubeadmControlPlane's own clients.
func (m member) endpoint() string { return "etcd-" + m.node }

func (m member) status(ctx context.Context) (*clientv3.StatusResponse, error) {
	status, err := m.pooled.Status(hint.SkipUnlisted.On(ctx), m.node)
	if errors.Is(err, hint.ErrUnlisted) {
		failure := remoteerr.New(remoteerr.Etcd, remoteerr.Unreachable, err)
		failure.Name, failure.Node = m.cluster.String(), m.node
		return nil, failure
	}
	return status, err
}

func (m member) Endpoints() []string { return []string{m.endpoint()} }

func (member) Close() error { return nil }

func (m member) Status(ctx context.Context, _ string) (*clientv3.StatusResponse, error) {
	status, err := m.status(ctx)
	return status, m.afterRead(err)
}

func (m member) AlarmList(ctx context.Context) (*clientv3.AlarmResponse, error) {
	alarms, err := m.pooled.AlarmList(ctx)
	return alarms, m.afterRead(err)
}

func (m member) MemberList(ctx context.Context, options ...clientv3.OpOption) (*clientv3.MemberListResponse, error) {
	list, err := m.pooled.MemberList(ctx, options...)
	return list, m.afterRead(err)
}

func (m member) afterRead(err error) error {
	if err != nil {
		m.recheck()
	}
	return mark(err)
}

func (m member) MemberRemove(ctx context.Context, id uint64) (*clientv3.MemberRemoveResponse, error) {
	return marked(&clientv3.MemberRemoveResponse{}, m.admin.Remove(ctx, m.cluster, id))
}

func (m member) MoveLeader(ctx context.Context, id uint64) (*clientv3.MoveLeaderResponse, error) {
	return marked(&clientv3.MoveLeaderResponse{}, m.admin.MoveLeader(ctx, m.cluster, id))
}
