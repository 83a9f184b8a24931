package state

import (
	"cmp"
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides when the profile and the Secrets are read. All reasons to
// read share one refresh.

// Trigger is why a refresh is made. Its values are those of a metric's label.
type Trigger string

// The triggers.
const (
	ByFirstUse Trigger = "first-use"
	BySecret   Trigger = "secret-changed" // or a file with credentials
	ByRequest  Trigger = "requested"
	ByFailure  Trigger = "failure"
	BySchedule Trigger = "scheduled" // periodic, or a renewal
)

// refresh is the schedule of a cluster's reads. A refresh reads the profile, then the kubeconfig, then etcd's
// credentials. The next refresh may begin as soon as the kubeconfig has been read, so a slow signer of etcd
// certificates delays only etcd.
type refresh struct {
	// running is the refresh that is still reading the profile or the kubeconfig, or nil.
	running *reading
	// requested is why a refresh should begin as soon as it can, or empty.
	requested Trigger
	// live makes reads bypass caches. Once set it stays set, because after one live read a cache may hold older data
	// than the machine does.
	live bool
	// profileFailures counts the consecutive reads of the profile that have failed.
	profileFailures int

	// The times at which a refresh is due. All but periodicAt may be zero.
	periodicAt time.Time
	recheckAt  time.Time // to renew a certificate, or to ask a profile that forbade dialling
	retryAt    time.Time // after a failed read

	// afterFailure is the refresh that a failure has asked for, or nil.
	afterFailure *limitedRead
	// allowanceFullAt is when the cluster's own allowance of refreshes after a failure will be full again: see
	// readAfterFailure.
	allowanceFullAt time.Time
}

// limitedRead is a refresh after a failure. It waits for the cluster's own allowance, and then for admission at the
// pool's gate.
type limitedRead struct {
	notBefore time.Time
	urgent    bool
	job       ID // of its AwaitAdmission, or 0
	admitted  bool
}

// reading is one refresh.
type reading struct {
	id     ID // of its ReadProfile
	live   bool
	urgent bool
	// onlyChecks is set if the profile could not be read: see checkForDeletion.
	onlyChecks bool
	// Set once the profile has been read.
	server   string
	wantEtcd bool
}

func (r *refresh) deadlines() []time.Time {
	times := []time.Time{r.periodicAt, r.recheckAt, r.retryAt}
	if r.afterFailure != nil {
		times = append(times, r.afterFailure.notBefore)
	}
	return times
}

func (m *Machine) onWanted(e Wanted) {
	wanted := &m.api.wanted
	if e.Target == remoteerr.Etcd {
		wanted = &m.etcd.wanted
	}
	if !*wanted {
		*wanted = true
		m.refresh.requested = cmp.Or(m.refresh.requested, ByFirstUse)
	}
}

func (m *Machine) onRefreshRequested(e RefreshRequested) {
	m.refresh.requested, m.refresh.live = e.Trigger, true
}

// readAfterFailure asks for a live refresh, as soon as the limits allow. Each cluster may make two such refreshes in a
// burst. After that it may make one each time that the shortest backoff has passed.
func (m *Machine) readAfterFailure(urgent bool) {
	r := &m.refresh
	r.live = true
	switch asked := r.afterFailure; {
	case asked == nil:
		if r.allowanceFullAt.Before(m.now) {
			r.allowanceFullAt = m.now
		}
		cost := m.timings.Backoff(1)
		r.afterFailure = &limitedRead{notBefore: r.allowanceFullAt.Add(-cost), urgent: urgent}
		r.allowanceFullAt = r.allowanceFullAt.Add(cost)
	case urgent && !asked.urgent:
		m.cancel(asked.job, nil) // advanceRefresh queues the read again, this time as urgent.
		asked.urgent, asked.job = true, 0
	}
}

func (m *Machine) onAdmitted(e Admitted) {
	m.finish(e.ID)
	m.refresh.afterFailure.admitted = true // afterFailure is not nil, because clearing it cancels this job.
}

// retryAfter schedules another refresh after a failed read. The backoff grows with the number of failures.
func (m *Machine) retryAfter(failures int) {
	m.refresh.retryAt = earlier(m.refresh.retryAt, m.now.Add(m.timings.Backoff(failures)))
}

// earlier returns the earlier of a and b, or b if a is zero.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || b.Before(a) {
		return b
	}
	return a
}

func (m *Machine) advanceRefresh() {
	r := &m.refresh
	if m.due(r.retryAt) {
		r.retryAt = time.Time{}
		m.readAfterFailure(false)
	}
	if trigger := m.dueTrigger(); trigger != "" && r.running == nil {
		m.beginRefresh(trigger)
	}
	if asked := r.afterFailure; asked != nil && asked.job == 0 && !asked.admitted && m.due(asked.notBefore) {
		asked.job = m.begin(awaitingAdmission, nil)
		m.do(AwaitAdmission{ID: asked.job, Urgent: m.urgently(asked.urgent)})
	}
}

// beginRefresh begins one refresh, which satisfies all the pending reasons to read.
func (m *Machine) beginRefresh(trigger Trigger) {
	r := &m.refresh
	if m.due(r.periodicAt) {
		r.live, r.periodicAt = true, m.now.Add(m.timings.Jitter(m.timings.RefreshInterval))
	}
	urgent := r.requested != ""
	if r.afterFailure != nil {
		urgent = urgent || r.afterFailure.urgent
		m.cancel(r.afterFailure.job, nil)
	}
	r.requested, r.afterFailure, r.recheckAt, r.retryAt = "", nil, time.Time{}, time.Time{}
	r.running = &reading{id: m.begin(readingProfile, nil), live: r.live, urgent: m.urgently(urgent)}
	m.do(ReadProfile{ID: r.running.id, Trigger: trigger, Urgent: r.running.urgent})
}

// dueTrigger returns why a refresh is due, or "" if none is.
func (m *Machine) dueTrigger() Trigger {
	switch r := &m.refresh; {
	case r.requested != "":
		return r.requested
	case r.afterFailure != nil && r.afterFailure.admitted:
		return ByFailure
	case m.due(r.periodicAt), m.due(r.recheckAt):
		return BySchedule
	default:
		return ""
	}
}
