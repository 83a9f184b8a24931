package state

import (
	"errors"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file handles the results of reading the profile, the kubeconfig and etcd's credentials.

// Profile is the part of a cluster's profile that decisions depend on.
type Profile struct {
	// NoAPI is set if the cluster has no kubeconfig.
	NoAPI bool
	// Server, if set, replaces the kubeconfig's.
	Server string
	// Route is nil if the cluster has no etcd.
	Route Route
	// Fallback is where members are dialled if no tunnel opens. It may be set only if Route is a PodRoute.
	Fallback DirectRoute
}

// secret holds the latest result of reading one kind of credentials.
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
	// failures counts the consecutive loads that have failed in a way that is worth a retry.
	failures int

	// loading is the load under way, or nil. queued is the refresh that waits to start its own load when that load has
	// ended, or nil.
	loading *load
	queued  *reading
	// lastRefresh is the latest refresh that has finished reading these credentials, or has failed before it could.
	lastRefresh ID
}

type load struct {
	id ID
	reading
}

// withdrawal returns why there are no credentials, or nil if there are some or they have not been read yet.
func (s *secret[T]) withdrawal() *rules.Error {
	if s.newest == nil {
		return s.problem
	}
	return nil
}

// unusable returns the latest read's failure if older credentials stay in use despite it, and otherwise nil.
func (s *secret[T]) unusable() *rules.Error {
	if s.newest != nil {
		return s.problem
	}
	return nil
}

// fail records a failed read. The credentials that were read earlier are kept, unless void is set.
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

// readLive decides whether a failed load is repeated without caches, because a stale cache may have caused the failure.
// If so, it returns a copy of the load's refresh with live set. Otherwise it returns nil. ErrNotFound needs no second
// read, because a source must not return it for a mere cache miss.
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
	if problem.Reason == remoteerr.NotManaged {
		// The cluster is set up to have no credentials of this kind, so no retry is scheduled.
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
		// No Secret is read while dialling is forbidden, so this recheck bypasses the limits on reads after a failure.
		r.recheckAt = m.now.Add(m.timings.Backoff(r.profileFailures))
	} else {
		m.retryAfter(r.profileFailures)
		m.checkForDeletion(failed)
	}
}

// checkForDeletion follows a failed read of the profile. Deleting a Secret must withdraw its credentials even while the
// profile cannot be read. So the Secrets whose credentials the machine holds are read again, under the names that the
// last readable profile gave. Any result of those reads other than a deletion is ignored, since the profile may by now
// name other Secrets.
func (m *Machine) checkForDeletion(r *reading) {
	r.onlyChecks, r.wantEtcd = true, m.etcd.secret.newest != nil
	m.refresh.running = r
	if m.api.secret.newest != nil {
		m.loadKubeconfig(*r)
	} else {
		m.continueWithEtcd()
	}
}

// ignores reports whether a load only had to check for a deletion, and has found that the Secret was not deleted. If
// so, ignores also ends the load.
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

// continueWithEtcd moves the running refresh on to its last step, which loads etcd's credentials.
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

// stopLoadingEtcd cancels any load of etcd's credentials, whose result would otherwise undo their withdrawal.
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
		if m.due(renewAt) { // The signer has issued a certificate that is already due for renewal.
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
