package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	// restartLimit bounds a restart whose caller has set no deadline.
	restartLimit = 10 * time.Minute
	// longestPause is the longest time between two inspections while a member restarts.
	longestPause = time.Second
)

var (
	errStillRuns = errors.New("the member is not seen to have stopped")
	errUnwatched = errors.New("the member cannot be watched any more")
	errNoProof   = errors.New("the member works on a new connection, and nothing shows whether it has restarted")
)

// Restart has the function restart stop a member and start it again, for example by deleting its pod. It returns nil
// once the member has gone, come back and caught up. To choose the member, use [Report.NextToStop].
//
// Restart first makes writes that change no key, and goes on only if [Report.MayStop] then allows the stop. It stops
// one voter at a time: unless the member is Unhealthy, all other voters must be healthy. A leader hands over first,
// as for [Admin.Remove]. A member that is down may be restarted with no quorum, if some other member answers.
//
// The function is called at most once, under the cluster's turn and lock. It may return before the member has stopped,
// but must stop only the process that runs now, and within 10 min of its return. So if the member is down and may
// start by itself, the function must not leave a reboot for later. Its error is wrapped and returned at once.
//
// Restart blocks until ctx's deadline, or for 10 min if there is none, and other changes to the cluster wait meanwhile.
// If the member is not back by then, the error is an [OutcomeUnknownError]. A broken connection does not pass for a
// restart: the member must show that its process is new. A learner, and any member during an alarm, shows that only by
// another version, or by no longer knowing a TLS session. Over plain HTTP, or if it gave no answer beforehand, the
// outcome may therefore be unknown, unless it refused connections. It is an error if etcd comes back with a lower revision.
//
// During the restart, the key "etcdpool/restart" in etcd names the member. If the caller gives up or is killed, the key
// keeps every Admin from restarting, removing or defragmenting another member, and from promoting any, until this one
// has been seen to restart. The key expires 10 to 15 min later. etcd takes no key while it has an alarm, so Restart then
// needs [WithAcceptedOutage].
//
// Restart can be repeated after any error, but each call restarts the member again. So decide from what a member runs
// whether it is due. The other errors are those of [Admin.Remove].
//
// The proof of a new process has limits. A successor to a killed caller may miss the restart of a process that had run
// only for seconds, and has no proof for a learner or during an alarm. For a member that could not be asked
// beforehand, the proof compares its clock with this machine's: if it is behind by more than the member takes to
// start, Restart gives up waiting. [Admin.RecoverSpace] ignores the key, since etcd is refusing writes already.
//
// While a leader hands over, the pool sends its own dropped writes again. Another client's write that a follower
// forwards in that moment can time out.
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
		if r.Quorum {
			var err error
			if noted, err = op.checkRestartNote(ctx, r, id); err != nil {
				return err
			}
		}
		if len(r.voters()) > 1 && r.mustHandOver(m, t) {
			return op.relieve(ctx, r, m, options)
		}
		return (&restarting{operation: op, member: m, terms: t, revision: r.Revision}).run(ctx, noted, restart)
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
	// session is one with that process, if the member answered and its counter could not be read. It may be nil.
	session *session
	// revision is one that etcd had reached by then.
	revision int64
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
	if err = restart(covered); err == nil {
		err = s.await(covered)
	}
	switch {
	case err == nil:
		s.dropRestartNote(covered, s.member.ID)
		return nil
	case covered.Err() != nil:
		return s.unknown(fmt.Errorf("gave up waiting (%w): %w", cmp.Or(end(), covered.Err()), err))
	case errors.Is(err, errNoProof), errors.Is(err, errUnwatched):
		return s.unknown(err)
	default:
		return s.failed(err)
	}
}

// prepare finds out which process runs now, and notes the restart in etcd if there is a quorum.
func (s *restarting) prepare(ctx context.Context, noted int64) error {
	// Even a member that is down may have a process: one that does not listen yet, or is behind something that refuses.
	s.seen = anyProcessBefore(time.Now())
	if s.onlyStarts() {
		return nil
	}
	if err := s.identifyProcess(ctx); err != nil {
		return s.again(err)
	}
	switch err := s.writeRestartNote(ctx, restartNote{Member: s.member.ID, Process: s.seen}, noted); {
	case err == nil, isAlarmed(err) && (s.terms.acceptsOutage || s.member.isStopped()):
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

// identifyProcess reads the member's counter, or else begins a session with it.
func (s *restarting) identifyProcess(ctx context.Context) error {
	if s.member.Health == Healthy {
		seen, err := s.processOf(ctx, s.member)
		if err == nil {
			s.seen = seen
		}
		if !errors.Is(err, errNoCounter) {
			return err
		}
	}
	if s.member.Answered {
		s.session, _ = s.sessionWith(ctx, s.member) // A member that takes no new connection may need its restart most.
	}
	return nil
}

// await inspects until the restart is over, for better or worse. If ctx ends first, it returns what was lacking.
func (s *restarting) await(ctx context.Context) error {
	lacking := errStillRuns
	for pause := firstPause; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		over, err := s.look(ctx)
		if over {
			return err
		}
		if ctx.Err() == nil {
			lacking = err
		}
		pauseFor(ctx, pause)
	}
	return lacking
}

// look makes one inspection. If the restart is over, err is its outcome. Otherwise err says what is lacking.
func (s *restarting) look(ctx context.Context) (over bool, err error) {
	r, err := s.admin.Inspect(ctx, s.key)
	if remoteerr.IsNotOurs(err) {
		return true, fmt.Errorf("%w: %w", errUnwatched, err)
	} else if err != nil {
		return false, err
	}
	switch m, otherEtcd := r.memberWithID(s.member.ID), s.sameCluster(r.ClusterID); {
	case otherEtcd != nil:
		return r.Quorum, otherEtcd
	case m == nil:
		return r.Linearizable, fmt.Errorf("%w any more", errNotListed)
	case m.Health != Healthy:
		return false, fmt.Errorf("the member is %v: %w", m.Health, m.Cause)
	case !r.Linearizable:
		return false, errListUnconfirmed
	case r.Revision < s.revision:
		return true, fmt.Errorf("etcd was at revision %d and is back at %d, so it has lost data: check that the member keeps its data directory", s.revision, r.Revision)
	default:
		err := s.checkProcess(ctx, m)
		return err == nil || errors.Is(err, errNoProof), err
	}
}

// checkProcess returns nil if a member that works is known to run in a new process.
func (s *restarting) checkProcess(ctx context.Context, m *Member) error {
	// A restart breaks the pool's connection, though other things do too.
	reconnected := s.member.isStopped() || memberStatus(s.admin.pool.Status(s.key), m.Node).ConnectedAt.After(s.asked)
	now, err := s.processOf(ctx, m)
	switch {
	case errors.Is(err, errNoCounter):
		return s.checkWithNoCounter(ctx, m, reconnected)
	case err != nil:
		return err
	case now.succeeds(s.seen), reconnected && now.beganAfter(s.asked, s.seen):
		return nil
	}
	s.seen = now
	return errStillRuns
}

// checkWithNoCounter is checkProcess for a learner, and during an alarm.
func (s *restarting) checkWithNoCounter(ctx context.Context, m *Member, reconnected bool) error {
	switch {
	case s.member.isStopped(), s.member.Answered && m.Version != s.member.Version:
		return nil
	case s.member.Answered && !reconnected:
		return errStillRuns
	case s.session == nil:
		return errNoProof
	default:
		return s.checkSession(ctx, m, s.session)
	}
}
