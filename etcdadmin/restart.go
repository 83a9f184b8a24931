package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// restartLimit bounds a restart whose caller has set no deadline.
	restartLimit = 10 * time.Minute
	// longestPause is the longest time between two inspections while a member restarts.
	longestPause = time.Second
)

var errStillRuns = errors.New("the member is not seen to have stopped")

// Restart has the function restart stop a member and start it again, for example by deleting its pod. It returns nil
// once the member has gone, come back and caught up. To choose the member, use [Report.NextToStop].
//
// Restart first makes writes that change no key, and goes on only if [Report.MayStop] then allows the stop. It stops
// one voter at a time: unless the member is Unhealthy, all other voters must be healthy. A leader hands over first,
// as for [Admin.Remove]. A member that is down may be restarted even if there is no quorum.
//
// The function is called at most once, under the cluster's turn and lock. It may return before the member has stopped,
// but must stop only the process that runs now, and within 10 min of its return. Restart blocks until ctx's deadline,
// or for 10 min if there is none, and other changes to the cluster wait meanwhile. If the member is not back by then,
// the error is an [OutcomeUnknownError]. An error of the function's is wrapped and returned at once.
//
// While a voter is being restarted, the key "etcdpool/restart" in etcd names it. If the caller gives up or is killed,
// the key keeps every Admin from restarting, removing or defragmenting another voter until this one has been seen to
// restart. The key expires 10 to 15 min later. etcd takes no key while it has an alarm, so Restart then needs
// [WithAcceptedOutage].
//
// A broken connection does not pass for a restart: the member must refuse connections, or show that its process is new.
// But a learner cannot show that, nor can any member during an alarm. For them a new connection has to do.
//
// Restart can be repeated after any error, but each call restarts the member again. So decide from what a member runs
// whether it is due. The other errors are those of [Admin.Remove].
func (a *Admin) Restart(ctx context.Context, key types.NamespacedName, id uint64, restart func(context.Context) error, options ...ChangeOption) error {
	op := &operation{admin: a, key: key, what: fmt.Sprintf("restart etcd member %x", id), writes: forMembership, restarts: id}
	if restart == nil {
		return op.failed(errors.New("the function that restarts it is nil"))
	}
	t := termsOf(options)
	return op.run(ctx, func(r Report) error {
		m := r.memberWithID(id)
		if m == nil {
			return op.failed(errNotListed)
		}
		if verdict := r.mayRestart(m, options); !verdict.Allowed {
			return op.unsafe(verdict.Reason)
		}
		var noted int64
		if !m.isStopped() {
			var err error
			if noted, err = op.checkRestartNote(ctx, r, id); err != nil {
				return err
			}
		}
		if len(r.voters()) > 1 && r.mustHandOver(m, t) {
			return op.relieve(ctx, r, m, options)
		}
		return (&restarting{operation: op, member: m, terms: t}).run(ctx, noted, restart)
	})
}

// mayRestart is MayStop with the rule that one voter is away at a time. The other that is away may be the one that an
// earlier call has stopped, and a change that broke it would break this one too.
func (r Report) mayRestart(m *Member, options []ChangeOption) Verdict {
	verdict := r.MayStop(m.ID, options...)
	away := r.filter(func(other Member) bool {
		return other.ID != m.ID && !other.Learner && !r.countsAsHealthy(&other, termsOf(options))
	})
	if verdict.Allowed && m.Health != Unhealthy && len(away) > 0 {
		return deny("member %x is %v, and one voter is stopped at a time: repair, restart or remove it first", away[0].ID, away[0].Health)
	}
	return verdict
}

// restarting is a restart that has been allowed.
type restarting struct {
	*operation
	member *Member
	terms  terms
	// asked is when the function was called, and seen is the latest sight of the process that ran then.
	asked time.Time
	seen  process
	// gone is set once that process is known to have ended.
	gone bool
}

// run notes the restart, calls the function and waits. noted is the revision of the note that it replaces, or 0.
func (s *restarting) run(ctx context.Context, noted int64, restart func(context.Context) error) error {
	limit := restartLimit
	if _, hasDeadline := ctx.Deadline(); hasDeadline {
		limit = noLimit
	}
	covered, end, err := s.cover(ctx, limit)
	if err != nil {
		return err
	}
	defer func() { _ = end() }()
	if err := s.prepare(covered, noted); err != nil {
		return err
	}
	if err := covered.Err(); err != nil {
		return s.notYet(fmt.Errorf("no time was left to stop the member: %w", cmp.Or(end(), err)))
	}

	s.asked = time.Now()
	if err = restart(covered); err != nil && covered.Err() == nil {
		return s.failed(err)
	}
	if err == nil {
		err = s.await(covered)
	}
	if err == nil {
		s.dropRestartNote(covered, s.member.ID)
		return nil
	}
	if covered.Err() != nil {
		err = fmt.Errorf("gave up waiting (%w): %w", cmp.Or(end(), covered.Err()), err)
	}
	return s.unknown(err)
}

// prepare finds out which process runs now, and notes the restart in etcd if it takes a vote away.
func (s *restarting) prepare(ctx context.Context, noted int64) error {
	s.gone, s.seen = s.member.isStopped(), anyProcessBefore(time.Now())
	if s.gone || s.member.Learner {
		return nil
	}
	if s.member.Health == Healthy {
		seen, err := s.processOf(ctx, s.member)
		switch {
		case err == nil:
			s.seen = seen
		case !errors.Is(err, errNoCounter):
			return s.again(err)
		}
	}
	switch err := s.writeRestartNote(ctx, restartNote{Member: s.member.ID, Process: s.seen}, noted); {
	case err == nil, isAlarmed(err) && s.terms.acceptsOutage:
		return nil
	case isAlarmed(err):
		return s.unsafe("an alarm keeps etcd from noting the restart, so a second member could be stopped if this call is cut short: " +
			"cure the alarm, or pass WithAcceptedOutage")
	case isForbidden(err):
		return s.failed(err)
	default:
		return s.again(err)
	}
}

// await inspects until the member has gone and works again. If ctx ends first, it returns what was lacking.
func (s *restarting) await(ctx context.Context) error {
	lacking := errStillRuns
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		err := s.look(ctx)
		switch {
		case err == nil, errors.Is(err, errNotListed):
			return err
		case ctx.Err() == nil:
			lacking = err
		}
		if !pauseFor(ctx, pause) {
			return lacking
		}
	}
}

// look makes one inspection, and returns nil if the restart is over.
func (s *restarting) look(ctx context.Context) error {
	r, err := s.admin.Inspect(ctx, s.key)
	if err = cmp.Or(err, s.sameCluster(r.ClusterID)); err != nil {
		return err
	}
	m := r.memberWithID(s.member.ID)
	if m == nil && r.Linearizable {
		return fmt.Errorf("%w any more", errNotListed)
	}
	if m != nil && m.Health != Healthy {
		s.gone = s.gone || m.isStopped()
		return fmt.Errorf("the member is %v: %w", m.Health, m.Cause)
	}
	if !r.Linearizable {
		return errListUnconfirmed
	}
	if s.gone {
		return nil
	}

	now, err := s.processOf(ctx, m)
	switch {
	case errors.Is(err, errNoCounter):
		// All that is left to go by is that the pool has had to connect again.
		s.gone = memberStatus(s.admin.pool.Status(s.key), m.Node).ConnectedAt.After(s.asked)
	case err != nil:
		return err
	default:
		s.gone, s.seen = now.succeeds(s.seen), now
	}
	if !s.gone {
		return errStillRuns
	}
	return nil
}
