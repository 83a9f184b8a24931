package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/unlisted"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Inspect asks all members for their status and their member list. On held
// connections that takes one round trip and writes nothing to etcd's log. It
// takes a second one, which does write, only to list alarms that a status has
// hinted at.
//
// A member that the newest list known to the pool lacks is not asked for its
// status, which would make it panic if it has been removed and is still running.
// If the new list has it after all, the members are asked once more.
//
// Once a majority has answered, Inspect waits for the others for the grace
// period (see [WithGrace]), and with only a minority for three times that. A
// member that misses the wait is Unknown, and is not waited for again until
// the pool has heard from it.
//
// Sick members and a lost quorum are findings, not errors. The error is non-nil
// if there is no member list, and is a connection error if that is because
// nodes were out of reach. The report then has one entry in Members for each
// known node, which says what became of the attempt: it is no member list.
func (a *Admin) Inspect(ctx context.Context, key types.NamespacedName) (Report, error) {
	nodes, err := a.pool.EtcdNodes(ctx, key)
	if err != nil {
		return Report{}, err
	}
	began := time.Now()
	f := a.gather(ctx, key, nodes)
	if f.leftOutAMember() && ctx.Err() == nil {
		f = a.gather(ctx, key, nodes)
	}
	if node := f.alarmSource(); node != "" {
		f.alarms, f.alarmsErr = a.listAlarms(ctx, key, node, time.Since(began)+minorityGraces*a.grace)
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return Report{}, ctx.Err()
	}
	report, listed := judge(f, Report{Naming: a.named}.naming())
	report.Naming = a.named
	if !listed {
		return report, f.whyNoList(key)
	}
	return report, nil
}

func (a *Admin) listAlarms(ctx context.Context, key types.NamespacedName, node string, limit time.Duration) (*clientv3.AlarmResponse, error) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), limit)
	defer cancel()
	client, err := a.pool.EtcdMember(ctx, key, node)
	if err != nil {
		return nil, err
	}
	return client.AlarmList(ctx)
}

// findings are all that one pass gathered. A nil response means that none came.
type findings struct {
	nodes        []nodeFindings // sorted
	confirmed    *clientv3.MemberListResponse
	confirmedErr error
	alarms       *clientv3.AlarmResponse
	alarmsErr    error
}

type nodeFindings struct {
	name      string
	status    *clientv3.StatusResponse
	statusErr error
	latency   time.Duration
	list      *clientv3.MemberListResponse
	listErr   error
	// id is what the node reports, or else what it last reported, or 0.
	id uint64
}

// in reports whether the node answered as a member of a cluster.
func (n *nodeFindings) in(cluster uint64) bool {
	return n.status != nil && n.status.Header.GetClusterId() == cluster
}

// leftOut reports whether the node's member was not asked, because a list lacked it.
func (n *nodeFindings) leftOut() bool { return errors.Is(n.statusErr, unlisted.Err) }

// leftOutAMember reports whether the confirmed list has a member that was left out.
func (f *findings) leftOutAMember() bool {
	return f.confirmed != nil && slices.ContainsFunc(f.confirmed.Members, func(m *pb.Member) bool {
		return slices.ContainsFunc(f.nodes, func(n nodeFindings) bool { return n.leftOut() && n.id == m.GetID() })
	})
}

// alarmed reports whether the node's status hints at an alarm. The wording of
// those hints varies between etcd versions, so they are not read.
func (n *nodeFindings) alarmed() bool {
	return n.status != nil && slices.ContainsFunc(n.status.Errors, func(text string) bool { return text != rpctypes.ErrNoLeader.Error() })
}

// alarmSource returns the node to ask for the alarms, if there is need and hope.
func (f *findings) alarmSource() string {
	cluster, needed := f.clusterID(), false
	var source string
	for i := range f.nodes {
		if n := &f.nodes[i]; n.in(cluster) {
			needed = needed || n.alarmed()
			if !n.status.IsLearner && n.status.Leader != 0 && (source == "" || n.status.Leader == n.id) {
				source = n.name
			}
		}
	}
	if !needed {
		return ""
	}
	return source
}

// whyNoList prefers the pool's error for "any voter", which has every cause.
func (f *findings) whyNoList(key types.NamespacedName) error {
	causes := []error{f.confirmedErr}
	for i := range f.nodes {
		causes = append(causes, f.nodes[i].listErr)
	}
	for _, cause := range causes {
		if errors.Is(cause, remoteerr.ErrConnection) {
			return cause
		}
	}
	if err := errors.Join(causes...); err != nil {
		return fmt.Errorf("cluster %s: listing the etcd members: %w", key, err)
	}
	return fmt.Errorf("cluster %s: listing the etcd members: the only lists came from another etcd cluster; check the endpoints", key)
}

func memberStatus(status etcdpool.Status, node string) etcdpool.MemberStatus {
	for _, m := range status.Members {
		if m.Node == node {
			return m
		}
	}
	return etcdpool.MemberStatus{}
}

// refused reports whether err shows that a member's host was reached and etcd
// does not listen there.
func refused(err error) bool {
	failure, ok := remoteerr.Find(err)
	return ok && failure.Target == remoteerr.Etcd && failure.Reason == remoteerr.Refused
}
