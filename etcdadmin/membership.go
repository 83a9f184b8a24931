package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcdtypes "go.etcd.io/etcd/client/pkg/v3/types"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

var (
	errZeroID      = errors.New("no member has the ID 0: take the ID from a report")
	errNotListed   = errors.New("the cluster has no such member")
	errStillListed = errors.New("the member is still listed")
)

// Remove takes a member out of the cluster, if [Report.MayRemove] allows that
// on a fresh inspection. A leader first hands over to [Report.NextLeader]; see
// [WithOptionalHandover] for one that cannot be reached. The request goes
// through another member.
//
// Remove returns nil only once a linearizable list lacks the member, which may
// be so from the start. Like every change it can be repeated after any error,
// and returns an [UnsafeError], a [NotYetError], an [OutcomeUnknownError] or a
// connection error where a later try may succeed.
func (a *Admin) Remove(ctx context.Context, key types.NamespacedName, id uint64, options ...ChangeOption) error {
	c := &attempt{admin: a, key: key, what: fmt.Sprintf("remove etcd member %x", id)}
	if id == 0 { // It is not listed, and would pass for removed.
		return c.failed(errZeroID)
	}
	return c.run(ctx, func(r Report) error {
		m := r.memberWithID(id)
		if m == nil {
			return nil
		}
		if verdict := r.MayRemove(id, options...); !verdict.Allowed {
			return c.unsafe(verdict.Reason)
		}
		if id == r.Leader && (m.Answered || !termsOf(options).withoutHandover) {
			next, verdict := r.NextLeader(id, options...)
			if !verdict.Allowed {
				return c.unsafe(verdict.Reason)
			}
			if !m.Answered {
				return c.unsafe("it leads, and cannot be reached to hand over: restore the path to it, or pass WithOptionalHandover")
			}
			if err := c.handOver(ctx, m, next); err != nil {
				return err
			}
			return c.again(errLeaderMoving)
		}
		via, err := c.agent(r, id)
		if err != nil {
			return err
		}
		if err := c.send(ctx, via, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			_, err := client.MemberRemove(ctx, id)
			return err
		}); err != nil {
			return err
		}
		return c.confirmGone(ctx, via, id)
	})
}

// MoveLeader makes a member the leader, unless it is already. It must be a
// Healthy voter, and the present leader must be within reach. To choose the
// member, use [Report.NextLeader]. The errors are those of [Admin.Remove].
func (a *Admin) MoveLeader(ctx context.Context, key types.NamespacedName, to uint64) error {
	c := &attempt{admin: a, key: key, what: fmt.Sprintf("move leadership to etcd member %x", to)}
	return c.run(ctx, func(r Report) error {
		m, leader := r.memberWithID(to), r.memberWithID(r.Leader)
		switch conflict := r.conflict(0); {
		case m == nil:
			return c.failed(errNotListed)
		case to == r.Leader:
			return nil
		case conflict != "":
			return c.unsafe(conflict)
		case m.Learner:
			return c.unsafe("it is a learner: promote it first")
		case m.Health != Healthy:
			return c.unsafe(fmt.Sprintf("it is %v: choose a healthy voter", m.Health))
		case leader == nil:
			return c.again(errLeaderMoving)
		case !leader.Answered:
			return c.notYet(fmt.Errorf("only the leader, %x, can hand over, and it cannot be reached: %w", leader.ID, leader.Cause))
		}
		return c.handOver(ctx, leader, to)
	})
}

// AddLearner adds a learner with a peer URL, such as "https://10.0.0.4:2380",
// if [Report.MayAdd] allows that on a fresh inspection, and returns its ID. If
// a learner or voter has that URL already, it returns that member's ID. Start
// the member and then call [Admin.Promote]. The errors are those of
// [Admin.Remove].
func (a *Admin) AddLearner(ctx context.Context, key types.NamespacedName, peerURL string, options ...ChangeOption) (uint64, error) {
	c := &attempt{admin: a, key: key, what: "add an etcd learner"}
	urls, err := etcdtypes.NewURLs([]string{peerURL})
	if err != nil || urls[0].User != nil { // err would quote a password.
		return 0, c.failed(errors.New("the peer URL must have the form https://host:port"))
	}
	peerURL = urls[0].String() // as etcd stores it
	c.what += " at " + peerURL

	var id uint64
	err = c.run(ctx, func(r Report) error {
		if i := slices.IndexFunc(r.Members, func(m Member) bool { return slices.Contains(m.PeerURLs, peerURL) }); i >= 0 {
			id = r.Members[i].ID
			return nil
		}
		if verdict := r.MayAdd(options...); !verdict.Allowed {
			return c.unsafe(verdict.Reason)
		}
		via, err := c.agent(r, 0)
		if err != nil {
			return err
		}
		return c.send(ctx, via, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			added, err := client.MemberAddAsLearner(ctx, []string{peerURL})
			if err != nil {
				return err
			}
			id = added.Member.GetID()
			return c.sameCluster(added.Header.GetClusterId())
		})
	})
	if err != nil {
		return 0, err
	}
	return id, nil
}

// Promote makes a learner a voter, unless it is one already. It returns a
// [NotYetError] until the learner is healthy and has caught up. The healthy
// voters, the learner included, must be a majority of the new size. The other
// errors are those of [Admin.Remove].
func (a *Admin) Promote(ctx context.Context, key types.NamespacedName, id uint64, options ...ChangeOption) error {
	c := &attempt{admin: a, key: key, what: fmt.Sprintf("promote etcd member %x", id)}
	t := termsOf(options)
	return c.run(ctx, func(r Report) error {
		m := r.memberWithID(id)
		switch conflict := r.conflict(0); {
		case m == nil:
			return c.failed(errNotListed)
		case !m.Learner:
			return nil
		case conflict != "":
			return c.unsafe(conflict)
		case !r.countsAsHealthy(m, t):
			// etcd would promote a learner that caught up and then died.
			return c.notYet(fmt.Errorf("the learner is %v: %w", m.Health, m.Cause))
		}
		voters, healthy := r.countVoters(t, 0)
		if verdict := majorityOf(voters+1, healthy+1); !verdict.Allowed {
			return c.unsafe(verdict.Reason)
		}
		via, err := c.agent(r, 0)
		if err != nil {
			return err
		}
		return c.send(ctx, via, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			promoted, err := client.MemberPromote(ctx, id)
			if err != nil {
				return err
			}
			return c.sameCluster(promoted.Header.GetClusterId())
		})
	})
}

// agent chooses the voter that a request goes through: the leader if possible,
// since another would only forward it.
func (c *attempt) agent(r Report, leaving uint64) (*Member, error) {
	id, verdict := r.NextLeader(leaving)
	if !verdict.Allowed {
		return nil, c.unsafe(verdict.Reason)
	}
	return r.memberWithID(id), nil
}

func (c *attempt) handOver(ctx context.Context, leader *Member, to uint64) error {
	return c.send(ctx, leader, func(ctx context.Context, client *etcdpool.EtcdClient) error {
		_, err := client.MoveLeader(ctx, to)
		return err
	})
}

// confirmGone reads the list after etcd has accepted a removal. It sits out the
// election that follows if the member was the leader.
func (c *attempt) confirmGone(ctx context.Context, via *Member, id uint64) error {
	ctx, cancel := context.WithTimeout(ctx, sendLimit)
	defer cancel()
	client, err := c.admin.pool.EtcdMember(ctx, c.key, via.Node)
	if err != nil {
		return c.unknown(err)
	}
	for pause := firstPause; ; pause *= 2 {
		list, err := client.MemberList(ctx)
		if err == nil {
			if err := c.sameCluster(list.Header.GetClusterId()); err != nil {
				return c.unknown(err)
			}
			if !slices.ContainsFunc(list.Members, func(m *pb.Member) bool { return m.GetID() == id }) {
				return nil
			}
			err = errStillListed
		}
		if !pauseFor(ctx, pause) {
			return c.unknown(fmt.Errorf("etcd accepted the removal, which could not be confirmed: %w", err))
		}
	}
}
