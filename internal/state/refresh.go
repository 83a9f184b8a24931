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
	BySecret   Trigger = "secret-changed"
	ByRequest  Trigger = "requested"
	ByFailure  Trigger = "failure"
	BySchedule Trigger = "scheduled" // periodic, or a renewal
)

// refresh is the schedule of a cluster's reads. A refresh reads the profile,
// then the kubeconfig, then etcd's credentials. The next may begin as soon as
// it has the kubeconfig, so a slow signer delays only etcd.
type refresh struct {
	// running is the refresh that has not got past the kubeconfig, or nil.
	running *reading
	// requested is why one should begin as soon as it can, or empty.
	requested Trigger
	// live is set for good by the first read that bypasses caches. From then
	// on a cache may be behind what we hold.
	live bool
	// profileFailures counts those in a row.
	profileFailures int

	// The times at which one is due. All but the first may be zero.
	periodicAt time.Time
	recheckAt  time.Time // to renew a certificate, or to ask a profile that forbade dialling
	retryAt    time.Time // to book one after a failed read
	bookedAt   time.Time // a turn in the pool's budget

	booking ID // the BookRead that has no result yet, or 0
	// lastBooked is the latest turn, and allowanceFullAt is when the cluster's
	// own allowance will have recovered from those so far.
	lastBooked, allowanceFullAt time.Time
}

// reading is one refresh.
type reading struct {
	id     ID // of its ReadProfile
	live   bool
	urgent bool
	// Set once the profile has been read.
	server   string
	wantEtcd bool
}

func (r *refresh) deadlines() []time.Time {
	return []time.Time{r.periodicAt, r.recheckAt, r.retryAt, r.bookedAt}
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

// readAfterFailure asks for a live read, as soon as the limits allow. A cluster
// may have two such reads at once, and then one for each shortest backoff.
func (m *Machine) readAfterFailure() {
	r := &m.refresh
	r.live = true
	if r.booking != 0 || !r.bookedAt.IsZero() {
		return
	}
	if r.allowanceFullAt.Before(m.now) {
		r.allowanceFullAt = m.now
	}
	cost := m.timings.Backoff(1)
	r.booking = m.begin(bookingRead, nil)
	m.do(BookRead{
		ID:        r.booking,
		NotBefore: r.allowanceFullAt.Add(-cost),
		Again:     m.now.Sub(r.lastBooked)/2 < m.timings.MaxBackoff,
	})
	r.allowanceFullAt = r.allowanceFullAt.Add(cost)
}

func (m *Machine) onReadBooked(e ReadBooked) {
	m.finish(e.ID)
	m.refresh.booking, m.refresh.bookedAt, m.refresh.lastBooked = 0, e.At, e.At
}

// retryAfter has a failed read made again after a backoff.
func (m *Machine) retryAfter(failures int) {
	m.refresh.retryAt = earlier(m.refresh.retryAt, m.now.Add(m.timings.Backoff(failures)))
}

// earlier returns b if a is zero.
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
		m.readAfterFailure()
	}
	trigger := m.dueTrigger()
	if trigger == "" || r.running != nil {
		return
	}

	if m.due(r.periodicAt) {
		r.live, r.periodicAt = true, m.now.Add(m.timings.Jitter(m.timings.RefreshInterval))
	}
	// This refresh serves every reason that there is so far.
	m.cancel(r.booking, nil)
	r.requested, r.booking = "", 0
	r.recheckAt, r.retryAt, r.bookedAt = time.Time{}, time.Time{}, time.Time{}

	keepsFailing := r.profileFailures+m.api.secret.failures+m.etcd.secret.failures > 0
	routine := trigger == BySchedule || trigger == ByFailure && keepsFailing
	r.running = &reading{id: m.begin(readingProfile, nil), live: r.live, urgent: !routine}
	m.do(ReadProfile{ID: r.running.id, Trigger: trigger, Urgent: !routine})
}

// dueTrigger returns why a refresh is due, or nothing if none is.
func (m *Machine) dueTrigger() Trigger {
	switch r := &m.refresh; {
	case r.requested != "":
		return r.requested
	case m.due(r.bookedAt):
		return ByFailure
	case m.due(r.periodicAt), m.due(r.recheckAt):
		return BySchedule
	default:
		return ""
	}
}
