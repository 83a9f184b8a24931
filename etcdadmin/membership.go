package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcdtypes "go.etcd.io/etcd/client/pkg/v3/types"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

var (
	errZeroID      = errors.New("no member has the ID 0: take the ID from a report")
	errNotListed   = errors.New("the cluster has no such member")
	errStillListed = errors.New("the member is still listed")
)

// Remove takes a member out of the cluster, if [Report.MayRemove] allows that on a
// fresh inspection. Before that inspection it makes writes that change no key, so
// only members that have just stored a write count as healthy. A leader first hands
// over to [Report.NextLeader]; see [WithOptionalHandover] for a leader that cannot
// be reached. The request goes through a member other than the one being removed.
//
// Remove returns nil only once a linearizable list lacks the member, which may
// be so from the start. Like every change it can be repeated after any error,
// and returns an [UnsafeError], a [NotYetError], an [OutcomeUnknownError] or a
// connection error where a later try may succeed.
//
// A call that fails may already have moved the leadership. If a member is cut off from the new leader alone, that is
// when it shows, and [Admin.MoveLeader] undoes it. A removed member that runs on is a MemberListMismatch until you
// stop it, or take its node out of the route.
func (a *Admin) Remove(ctx context.Context, key types.NamespacedName, id uint64, options ...ChangeOption) error {
	op := &operation{admin: a, key: key, what: fmt.Sprintf("remove etcd member %x", id), writes: forMembership}
	if id == 0 { // No list has the ID 0, so the call would succeed as if the member had been removed.
		return op.failed(errZeroID)
	}
	return op.run(ctx, func(r Report) error {
		m := r.memberWithID(id)
		if m == nil {
			return nil
		}
		if verdict := r.MayRemove(id, options...); !verdict.Allowed {
			return op.unsafe(verdict.Reason)
		}
		if !m.Learner {
			if _, err := op.checkRestartNote(ctx, r, id); err != nil {
				return err
			}
		}
		if r.mustHandOver(m, termsOf(options)) {
			return op.relieve(ctx, r, m, options)
		}
		via, err := op.agent(r, id)
		if err != nil {
			return err
		}
		if err := op.send(ctx, via, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			_, err := client.MemberRemove(ctx, id)
			return err
		}); err != nil {
			return err
		}
		return op.confirmGone(ctx, via, id)
	})
}

// MoveLeader makes a member the leader, unless it is already. It must be a
// Healthy voter, and the present leader must be within reach. To choose the
// member, use [Report.NextLeader]. The errors are those of [Admin.Remove].
func (a *Admin) MoveLeader(ctx context.Context, key types.NamespacedName, to uint64) error {
	op := &operation{admin: a, key: key, what: fmt.Sprintf("move leadership to etcd member %x", to), writes: ofVoters}
	return op.run(ctx, func(r Report) error {
		m, leader := r.memberWithID(to), r.memberWithID(r.Leader)
		switch conflict := r.conflict(0); {
		case m == nil:
			return op.failed(errNotListed)
		case to == r.Leader:
			return nil
		case conflict != "":
			return op.unsafe(conflict)
		case m.Learner:
			return op.unsafe("it is a learner: promote it first")
		case m.Health != Healthy:
			return op.unsafe(fmt.Sprintf("it is %v: choose a healthy voter", m.Health))
		case leader == nil:
			return op.again(errLeaderMoving)
		case !leader.Answered:
			return op.notYet(fmt.Errorf("only the leader, %x, can hand over, and it cannot be reached: %w", leader.ID, leader.Cause))
		}
		return op.handOver(ctx, leader, to)
	})
}

// AddLearner adds a learner with a peer URL, such as "https://10.0.0.4:2380",
// if [Report.MayAdd] allows that on a fresh inspection, and returns its ID. If
// a member that is healthy or has never started has that URL already, it returns
// that member's ID. Any other member at that address is in the way of a new one:
// remove it first.
//
// Start the member and then call [Admin.Promote]. The errors are those of
// [Admin.Remove].
func (a *Admin) AddLearner(ctx context.Context, key types.NamespacedName, peerURL string, options ...ChangeOption) (uint64, error) {
	op := &operation{admin: a, key: key, what: "add an etcd learner", writes: forMembership}
	urls, err := etcdtypes.NewURLs([]string{peerURL})
	if err != nil || urls[0].User != nil { // Do not return err, which would quote any password in the URL.
		return 0, op.failed(errors.New("the peer URL must have the form https://host:port"))
	}
	peerURL = urls[0].String() // as etcd stores it
	op.what += " at " + peerURL

	var id uint64
	err = op.run(ctx, func(r Report) error {
		if i := slices.IndexFunc(r.Members, func(m Member) bool { return m.hasPeerAt(urls[0].Host) }); i >= 0 {
			id = r.Members[i].ID
			return op.isAdded(r, &r.Members[i], peerURL, termsOf(options))
		}
		if verdict := r.MayAdd(options...); !verdict.Allowed {
			return op.unsafe(verdict.Reason)
		}
		via, err := op.agent(r, 0)
		if err != nil {
			return err
		}
		err = op.send(ctx, via, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			added, err := client.MemberAddAsLearner(ctx, []string{peerURL})
			if err != nil {
				return err
			}
			id = added.Member.GetID()
			return op.sameCluster(added.Header.GetClusterId())
		})
		// ErrTooManyLearners is normally a NotYetError, since a promotion will make room for another
		// learner. But a learner that does not work is never promoted, so waiting would not help.
		if ailing := r.filter(func(m Member) bool { return m.Learner && (m.Health == Unhealthy || !m.Answered) }); len(ailing) > 0 && errors.Is(err, rpctypes.ErrTooManyLearners) {
			return op.unsafe(fmt.Sprintf("etcd allows no further learner, and learner %x is %v: repair or remove it first", ailing[0].ID, ailing[0].Health))
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return id, nil
}

// isAdded returns nil if m, which has the new learner's address, may be that learner as added by an
// earlier call. A member that has started and does not work may be left over from a former machine.
// It is not accepted, because etcd lets no machine start afresh as a member that has started before.
func (op *operation) isAdded(r Report, m *Member, peerURL string, t terms) error {
	switch {
	case !slices.Contains(m.PeerURLs, peerURL):
		return op.unsafe(fmt.Sprintf("member %x has another peer URL with the same host and port: remove it first, or give its URL", m.ID))
	case m.Name == "", r.countsAsHealthy(m, t):
		return nil
	case m.Learner && m.Health == Unknown:
		return op.notYet(fmt.Errorf("learner %s (%x) has that peer URL and has started; if its machine is gone, remove it first: %w", m.label(), m.ID, m.Cause))
	default:
		return op.unsafe(fmt.Sprintf("member %s (%x) has that peer URL and is %v, so it may be a former machine's: remove it first", m.label(), m.ID, m.Health))
	}
}

// hasPeerAt reports whether one of the member's peer URLs is at "host:port".
func (m *Member) hasPeerAt(address string) bool {
	return slices.ContainsFunc(m.PeerURLs, func(text string) bool {
		u, err := url.Parse(text)
		return err == nil && strings.EqualFold(u.Host, address)
	})
}

// Promote makes a learner a voter, unless it is one already. It returns a [NotYetError]
// until the learner is healthy and has caught up. To check that the leader also hears
// from the learner, Promote adds some 500 entries to the log, which change no key, and
// the learner must apply them. The healthy voters, the learner included, must be a
// majority of the new size. The other errors are those of [Admin.Remove].
func (a *Admin) Promote(ctx context.Context, key types.NamespacedName, id uint64, options ...ChangeOption) error {
	op := &operation{admin: a, key: key, what: fmt.Sprintf("promote etcd member %x", id), writes: forPromotion}
	t := termsOf(options)
	return op.run(ctx, func(r Report) error {
		m := r.memberWithID(id)
		switch conflict := r.conflict(0); {
		case m == nil:
			return op.failed(errNotListed)
		case !m.Learner && m.Name == "":
			return op.notYet(errNeverStarted)
		case !m.Learner:
			return nil
		case conflict != "":
			return op.unsafe(conflict)
		case !r.countsAsHealthy(m, t):
			// This check cannot be left to etcd, which would promote a learner that caught up and then died.
			op.nudge(ctx)
			return op.notYet(fmt.Errorf("the learner is %v: %w", m.Health, m.Cause))
		}
		if verdict := r.mayGainHealthyVoter(t); !verdict.Allowed {
			return op.unsafe(verdict.Reason)
		}
		if _, err := op.checkRestartNote(ctx, r, 0); err != nil {
			return err
		}
		via, err := op.agent(r, 0)
		if err != nil {
			return err
		}
		return op.send(ctx, via, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			promoted, err := client.MemberPromote(ctx, id)
			if err != nil {
				return err
			}
			return op.sameCluster(promoted.Header.GetClusterId())
		})
	})
}

// agent chooses the voter that a request goes through: the leader if possible, since any
// other voter would only forward the request to the leader.
func (op *operation) agent(r Report, leaving uint64) (*Member, error) {
	id, verdict := r.NextLeader(leaving)
	if !verdict.Allowed {
		return nil, op.unsafe(verdict.Reason)
	}
	return r.memberWithID(id), nil
}

// mustHandOver reports whether a member that is about to go must first hand over the leadership.
func (r Report) mustHandOver(m *Member, t terms) bool {
	return m.ID == r.Leader && (m.Answered || !t.withoutHandover)
}

// relieve has a leader that is about to go hand over, and asks for another inspection.
func (op *operation) relieve(ctx context.Context, r Report, leader *Member, options []ChangeOption) error {
	next, verdict := r.NextLeader(leader.ID, options...)
	if !verdict.Allowed {
		return op.unsafe(verdict.Reason)
	}
	if !leader.Answered {
		return op.unsafe("it leads, and does not answer to hand over: repair it or the path to it, or pass WithOptionalHandover")
	}
	if err := op.handOver(ctx, leader, next); err != nil {
		return err
	}
	return op.again(errLeaderMoving)
}

func (op *operation) handOver(ctx context.Context, leader *Member, to uint64) error {
	return op.send(ctx, leader, func(ctx context.Context, client *etcdpool.EtcdClient) error {
		_, err := client.MoveLeader(ctx, to)
		return err
	})
}

// confirmGone checks that the member list lacks the member after etcd has accepted its removal. It retries
// for up to sendLimit, because removing the leader causes an election, during which the list cannot be read.
func (op *operation) confirmGone(ctx context.Context, via *Member, id uint64) error {
	ctx, cancel := op.admin.withTimeout(ctx, sendLimit)
	defer cancel()
	client, err := op.admin.pool.EtcdMember(ctx, op.key, via.Node)
	if err != nil {
		return op.unknown(err)
	}
	for pause := firstPause; ; pause *= 2 {
		list, err := client.MemberList(ctx)
		if err == nil {
			if err := op.sameCluster(list.Header.GetClusterId()); err != nil {
				return op.unknown(err)
			}
			if !hasMember(list, id) {
				return nil
			}
			err = errStillListed
		}
		if !pauseFor(ctx, pause) {
			return op.unknown(fmt.Errorf("etcd accepted the removal, which could not be confirmed: %w", err))
		}
	}
}
