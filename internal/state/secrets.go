package state

import (
	"errors"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides what follows from a read.

// Profile is the part of a cluster's profile that decisions depend on.
type Profile struct {
	// NoAPI is set if the cluster has no kubeconfig.
	NoAPI bool
	// Server, if set, replaces the kubeconfig's.
	Server string
	// Route is nil if the cluster has no etcd.
	Route Route
	// Fallback may be set beside a PodRoute.
	Fallback DirectRoute
}

// secret is the latest that was read of one kind of credentials.
//
//	newest  problem
//	nil     nil      not read yet
//	set     nil      all is well
//	set     set      the latest read gave nothing usable, so these stay
//	nil     set      withdrawn
type secret[T kubeconfig.API | kubeconfig.Etcd] struct {
	newest  *T
	problem *rules.Error
	// goneSince is when its Secret was found not to exist, or zero.
	goneSince time.Time
	// failures counts the loads in a row that are worth another try.
	failures int

	// loading is the load under way, or nil. queued is the refresh that wants
	// another after it, or nil.
	loading *load
	queued  *reading
	// lastRefresh is the latest refresh that is done with these credentials.
	lastRefresh ID
}

type load struct {
	id ID
	reading
}

func (s *secret[T]) withdrawal() *rules.Error {
	if s.newest == nil {
		return s.problem
	}
	return nil
}

// unusable returns why what the Secret holds now is not in use, while older
// credentials are.
func (s *secret[T]) unusable() *rules.Error {
	if s.newest != nil {
		return s.problem
	}
	return nil
}

// fail keeps the credentials in hand, unless the failure makes them void.
func (s *secret[T]) fail(problem *rules.Error, void bool) {
	s.problem = problem
	if void {
		s.newest = nil
	}
}

func (s *secret[T]) startLoad(id ID, r reading) Load[T] {
	s.loading = &load{id: id, reading: r}
	return Load[T]{ID: id, Previous: s.newest, Live: r.live, Urgent: r.urgent}
}

// readLive returns the refresh with which to load again, if a failure may be a
// cache's fault, and otherwise nil. One that lacks the Secret is not: the source
// has made sure of that.
func (s *secret[T]) readLive(e Loaded[T]) *reading {
	if e.Err == nil || s.loading.live || e.TimedOut || errors.Is(e.Err, kubeconfig.ErrNotFound) {
		return nil
	}
	again := s.loading.reading
	again.live = true
	return &again
}

// take records the result of a load, and ends it.
func (s *secret[T]) take(m *Machine, target remoteerr.Target, e Loaded[T]) {
	s.lastRefresh, s.loading = max(s.lastRefresh, s.loading.reading.id), nil
	gone := errors.Is(e.Err, kubeconfig.ErrNotFound)
	if !gone {
		s.goneSince = time.Time{}
	} else if s.goneSince.IsZero() {
		s.goneSince = m.now
	}
	if e.Err == nil {
		s.newest, s.problem, s.failures = e.Credentials, nil, 0
		return
	}

	problem := m.scope(target).Wrap(e.Err)
	if problem.Reason == remoteerr.NotManaged { // The layout has no such credentials.
		problem.Err = rules.NoSuchTarget(problem.Err)
		s.fail(problem, true)
		s.failures = 0
		return
	}
	s.fail(problem, gone)
	s.failures++
	m.retryAfter(s.failures)
}

func (m *Machine) onProfileRead(e ProfileRead) {
	m.finish(e.ID)
	if e.Err != nil {
		m.onProfileFailed(e.Err)
		return
	}
	r := m.refresh.running
	m.refresh.profileFailures, m.api.absent = 0, e.Profile.NoAPI
	r.server, r.wantEtcd = e.Profile.Server, m.etcd.wanted && e.Profile.Route != nil
	if r.wantEtcd {
		m.takeRoute(e.Profile.Route, e.Profile.Fallback)
	} else if m.etcd.wanted {
		m.takeRoute(DirectRoute{}, nil)
		m.withdrawEtcd(m.scope(remoteerr.Etcd).Errorf(remoteerr.NotManaged, "%w", rules.NoSuchTarget(errors.New("its profile says that it has no etcd"))))
	}
	if m.api.wanted {
		m.loadKubeconfig(*r)
	} else {
		m.continueWithEtcd()
	}
}

func (m *Machine) onProfileFailed(err error) {
	r, failed := &m.refresh, m.refresh.running
	m.api.secret.lastRefresh, m.etcd.secret.lastRefresh, r.running = failed.id, failed.id, nil
	failure := m.scope(remoteerr.APIServer).Wrap(err)
	if failure.Reason == remoteerr.Closed {
		m.do(End{Kind: Forgotten, Cause: failure})
		return
	}

	forbidden := rules.ForbidsDialling(failure)
	if m.api.wanted {
		m.api.secret.fail(failure, forbidden)
	}
	switch forEtcd := m.scope(remoteerr.Etcd).Retarget(failure); {
	case !m.etcd.wanted:
	case forbidden:
		m.withdrawEtcd(forEtcd)
	default:
		m.etcd.secret.fail(forEtcd, false)
	}
	r.profileFailures++
	if forbidden {
		// No Secret is read meanwhile, so this takes nothing from the budget.
		r.recheckAt = m.now.Add(m.timings.Backoff(r.profileFailures))
	} else {
		m.retryAfter(r.profileFailures)
		m.checkForDeletion(failed)
	}
}

// checkForDeletion has the Secrets in hand read by the last profile that could be read.
// Deleting them must withdraw them even now. Nothing else is taken from those reads, since
// the profile may have changed.
func (m *Machine) checkForDeletion(r *reading) {
	r.onlyChecks, r.wantEtcd = true, m.etcd.secret.newest != nil
	m.refresh.running = r
	if m.api.secret.newest != nil {
		m.loadKubeconfig(*r)
	} else {
		m.continueWithEtcd()
	}
}

// ignores reports whether a load only had to check for a deletion, and has found none. It
// then ends the load.
func (s *secret[T]) ignores(e Loaded[T]) bool {
	ignored := s.loading.onlyChecks && !errors.Is(e.Err, kubeconfig.ErrNotFound)
	if ignored {
		s.loading = nil
	}
	return ignored
}

func (m *Machine) loadKubeconfig(r reading) {
	m.do(LoadKubeconfig{m.api.secret.startLoad(m.begin(loadingKubeconfig, nil), r)})
}

func (m *Machine) onKubeconfigLoaded(e KubeconfigLoaded) {
	m.finish(e.ID)
	s := &m.api.secret
	if s.ignores(e.Loaded) {
		m.continueWithEtcd()
		return
	}
	if again := s.readLive(e.Loaded); again != nil {
		m.loadKubeconfig(*again)
		return
	}
	m.api.server = s.loading.server
	s.take(m, remoteerr.APIServer, e.Loaded)
	m.continueWithEtcd()
}

// continueWithEtcd hands a refresh on to etcd's credentials.
func (m *Machine) continueWithEtcd() {
	r, s := m.refresh.running, &m.etcd.secret
	m.refresh.running = nil
	switch noKubeconfig := m.api.secret.withdrawal(); {
	case !r.wantEtcd:
	case m.etcd.pods != nil && len(m.etcd.fallback) == 0 && noKubeconfig != nil:
		m.stopLoadingEtcd()
		m.etcd.withheld, m.etcd.proven = noKubeconfig, nil
	case s.loading != nil:
		if !r.onlyChecks || s.queued == nil {
			s.queued = r
		}
	default:
		m.loadEtcd(*r)
	}
}

func (m *Machine) loadEtcd(r reading) {
	m.do(LoadEtcd{m.etcd.secret.startLoad(m.begin(loadingEtcd, nil), r)})
}

// stopLoadingEtcd keeps a load from bringing back what is being withdrawn.
func (m *Machine) stopLoadingEtcd() {
	s := &m.etcd.secret
	if s.loading != nil {
		m.cancel(s.loading.id, nil)
	}
	s.loading, s.queued, s.failures = nil, nil, 0
}

func (m *Machine) withdrawEtcd(cause *rules.Error) {
	m.stopLoadingEtcd()
	m.etcd.secret.fail(cause, true)
	m.etcd.withheld, m.etcd.proven = nil, nil
}

func (m *Machine) onEtcdLoaded(e EtcdLoaded) {
	m.finish(e.ID)
	s := &m.etcd.secret
	if s.ignores(e.Loaded) {
		m.loadQueuedEtcd()
		return
	}
	if again := s.readLive(e.Loaded); again != nil {
		m.loadEtcd(*again)
		return
	}
	s.take(m, remoteerr.Etcd, e.Loaded)
	m.etcd.withheld = nil
	if s.newest == nil {
		m.etcd.proven = nil
	}

	if renewAt := e.RenewAt; !renewAt.IsZero() {
		if m.due(renewAt) { // A signer has issued one that is old already.
			renewAt = m.now.Add(m.timings.Backoff(1))
		}
		m.refresh.recheckAt = earlier(m.refresh.recheckAt, renewAt)
	}
	m.loadQueuedEtcd()
}

func (m *Machine) loadQueuedEtcd() {
	if next := m.etcd.secret.queued; next != nil {
		m.etcd.secret.queued = nil
		m.loadEtcd(*next)
	}
}
