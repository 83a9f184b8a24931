package state

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// maxChanges is how many changes of credentials one round accepts. Later changes wait for the round to end.
const maxChanges = 3

// round is one try at opening a connection. It has a dial with the credentials in use and, if newer credentials are
// known, a dial with the newest.
type round struct {
	newest, inUse dial
	urgent        bool
	changes       int
	// reread is set once the round has failed and has asked for the credentials to be read again. A round asks only
	// once, however often the credentials change.
	reread *reread
}

// dial is one dial of a round, or nil if it has not been made.
type dial interface{ dial() }

type (
	running struct {
		id          ID
		credentials Credentials
		began       time.Time
	}
	failed struct{ cause *rules.Error }
	// worked and spareLost occur only in a trial. A spare is a connection that the trial has opened with the
	// credentials in use.
	worked    struct{ spare *connection }
	spareLost struct{}
)

func (running) dial()   {}
func (failed) dial()    {}
func (worked) dial()    {}
func (spareLost) dial() {}

// reread is a round's wait for a refresh that begins after the round's failure. The wait ends when a refresh whose ID
// is higher than the field after has finished, or at the time until, whichever comes first.
type reread struct {
	after ID
	until time.Time
}

func isRunning(d dial) bool {
	_, ok := d.(running)
	return ok
}

// failureOf returns nil unless the dial has failed.
func failureOf(d dial) *rules.Error {
	f, _ := d.(failed)
	return f.cause
}

// spareOf returns nil unless the dial has left a connection open.
func spareOf(d dial) *connection {
	w, _ := d.(worked)
	return w.spare
}

// find returns the field of the round that holds the dial with this ID. That dial must be running.
func (r *round) find(id ID) *dial {
	if d, ok := r.newest.(running); ok && d.id == id {
		return &r.newest
	}
	return &r.inUse
}

func (m *Machine) startDial(l *link, credentials Credentials, urgent bool) dial {
	id := m.begin(diallingServer, l)
	m.do(Dial{
		ID: id, Link: l.id, Credentials: credentials, Search: m.search(l, credentials),
		Urgent: m.urgently(urgent), HeadStart: deservesHeadStart(l),
	})
	return running{id: id, credentials: credentials, began: m.now}
}

// dialNewest starts the round's dial with the newest credentials, unless it has been made or they are already in use.
func (m *Machine) dialNewest(l *link, r *round) {
	if r.newest == nil && l.newest != l.inUse {
		r.newest = m.startDial(l, l.newest, r.urgent)
	}
}

// defersChanges reports whether a change of credentials must wait for the round to end. It must if the round has
// accepted maxChanges changes, or if it has accepted any and its dial with the credentials in use has timed out. Each
// accepted change restarts a dial, so without a limit the round would never end while the Secret kept changing.
func (r *round) defersChanges() bool {
	timedOut := failureOf(r.inUse) != nil && failureOf(r.inUse).Reason == remoteerr.Timeout
	return r.changes >= maxChanges || timedOut && r.changes > 0
}

// forgetNewest handles a change of credentials during a round. The credentials that were the newest no longer matter,
// so their dial is cancelled and advance starts another dial. The dial with the credentials in use goes on.
func (m *Machine) forgetNewest(r *round) {
	m.cancelDial(r.newest)
	r.newest, r.urgent = nil, true
	r.changes++
}

// cancelRound cancels a round's dials and closes its spare. r may be nil.
func (m *Machine) cancelRound(r *round) {
	if r != nil {
		m.cancelDial(r.newest)
		m.cancelDial(r.inUse)
	}
}

func (m *Machine) cancelDial(d dial) {
	if d, ok := d.(running); ok {
		m.cancel(d.id, nil)
	}
	if spare := spareOf(d); spare != nil {
		m.cancel(spare.id, nil)
	}
}

// round returns the link's round, or nil. Any link that has a dial under way has one.
func (l *link) round() *round {
	switch p := l.phase.(type) {
	case dialling:
		return p.round
	case rereading:
		return p.round
	case *serving:
		return p.trials.round()
	default:
		return nil
	}
}

func (m *Machine) onDialled(l *link, e Dialled) {
	r := l.round()
	d := r.find(e.ID)
	credentials, began := (*d).(running).credentials, (*d).(running).began
	if e.Err != nil {
		m.finish(e.ID)
		*d = failed{cause: m.explainDial(l, credentials, e.Err)}
		if _, trial := l.phase.(*serving); trial && failureOf(r.inUse) != nil && d == &r.newest {
			// The dial with the credentials in use failed before this dial ended, so its result may be out of date.
			// Repeat that dial before a working connection is given up.
			r.inUse = nil
		}
		return
	}

	m.hearFromMember(e.Member)
	m.jobs[e.ID] = job{kind: openConnection, link: l}
	opened := &connection{id: e.ID, credentials: credentials, openedAt: m.now, dialTook: m.now.Sub(began), greeting: e}
	_, trial := l.phase.(*serving)
	if trial && credentials == l.inUse {
		*d = worked{spare: opened}
		return
	}
	*d = nil
	m.serve(l, opened, r)
}

// explainDial returns the error that callers get for a failed dial.
func (m *Machine) explainDial(l *link, credentials Credentials, err error) *rules.Error {
	failure := l.scope.Wrap(err)
	failure.MaybeSent, failure.BreakerOpen = false, false
	if l.needsAPI() && failure.Reason == remoteerr.Timeout && m.api.link.state == Connected {
		// A tunnel passes through the API server and then the node's kubelet. The API server takes new connections, so
		// the timeout must have arisen beyond it, and is reported against etcd.
		failure.Target = remoteerr.Etcd
	}
	switch {
	case errors.Is(failure, context.DeadlineExceeded):
		failure.Err = fmt.Errorf("no connection within %v: %w", m.timings.DialTimeout, failure.Err)
	case rules.AboutCredentials(failure) && failure.Target == l.scope.Target:
		failure.Err = fmt.Errorf("with the credentials from %s: %w", credentials.Origin(), failure.Err)
	}
	return failure
}

// askForReread has the credentials read again after a round has failed. The round waits for the read only if the read
// may help. For the API server it always may, because a kubeconfig also holds the address. etcd's Secrets hold no
// address, so a member waits only if its failure was about the credentials.
func (m *Machine) askForReread(l *link, r *round, cause *rules.Error) {
	if r.reread != nil {
		return
	}
	// The read is urgent only if the link was not already known to fail, and the dial did not time out. A timeout is
	// seldom the credentials' fault and often strikes many clusters at once, whose reads would crowd out more useful
	// ones.
	isNews := l.state == Connected || l.state == Connecting
	m.readAfterFailure(isNews && cause.Reason != remoteerr.Timeout)
	r.reread = &reread{after: m.lastID, until: m.now}
	if l.member == nil || rules.AboutCredentials(cause) {
		r.reread.until = m.now.Add(rules.RereadWait)
	}
}

// afterReread returns nil while a round waits for its re-read, and then the
// cause to report.
func (m *Machine) afterReread(l *link, r *round, cause *rules.Error) *rules.Error {
	lastRefresh := m.api.secret.lastRefresh
	if l.member != nil {
		lastRefresh = m.etcd.secret.lastRefresh
	}
	switch done := lastRefresh > r.reread.after; {
	case done && rules.AboutCredentials(cause):
		final := *cause
		final.Err = fmt.Errorf("%w; a re-read found nothing newer that can be used", cause.Err)
		return &final
	case done, m.due(r.reread.until):
		return cause
	default:
		return nil
	}
}
