package state_test

import (
	"errors"
	"slices"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// promises is what a world remembers in order to judge each step.
type promises struct {
	withdrawnAPI  map[*kubeconfig.API]bool
	withdrawnEtcd map[*kubeconfig.Etcd]bool
	// untried is the newest kubeconfig, until a dial with it has had a result.
	untried *kubeconfig.API
	// changes counts the new kubeconfigs since the API server last got a connection
	// or went down, and urgentJobs all there have been. Many of either are churn.
	changes, urgentJobs int
	// noKubeconfig is set if the latest load left the machine without one.
	noKubeconfig bool
	// noProfile is set if the latest profile could not be read. Only a deletion counts then.
	noProfile bool
	// historyMayEnd is set once etcd has been restored, rebuilt or chosen by the user.
	historyMayEnd bool

	event       state.Event // of the step under way
	latestProbe state.ID
	latestWatch state.ID
	askedAfter  map[state.Waiter]state.ID // the latest probe when it asked
}

func newPromises() promises {
	return promises{
		withdrawnAPI: map[*kubeconfig.API]bool{}, withdrawnEtcd: map[*kubeconfig.Etcd]bool{},
		askedAfter: map[state.Waiter]state.ID{},
	}
}

// tell is deliver for an event that ends no job.
func (w *world) tell(event state.Event) { w.deliver(letter{result: event}) }

// deliver steps the machine, and checks the promises that hold after every step.
func (w *world) deliver(l letter) {
	before, job := w.links(), w.jobs[l.job]
	w.event = l.result
	w.remember(job)
	w.finish(l.job, l.result)

	for id, conn := range w.open {
		if w.withdrawn(conn.credentials) {
			w.t.Fatalf("the connection %d is open with the withdrawn credentials %s", id, w.name(conn.credentials))
		}
	}
	for _, was := range before {
		w.checkStillServes(was)
	}
	w.checkRetryIsMade()
	switch e := l.result.(type) {
	case state.KubeconfigLoaded:
		if load, wanted := job.(state.LoadKubeconfig); wanted && e.Credentials != load.Previous && e.Err == nil {
			w.checkNewestIsDialled()
		}
	case state.Tripped:
		if e.Link == before[0].ID && before[0].Serving() {
			w.checkNewestIsDialled()
		}
	}
}

// remember notes what the machine is about to learn. job is nil if the event is
// no result, or one that the machine no longer wants.
func (w *world) remember(job state.Action) {
	switch e := w.event.(type) {
	case state.ProbeRequested:
		w.askedAfter[e.Waiter] = w.latestProbe
	case state.TrialRequested:
		w.askedAfter[e.Waiter] = w.latestProbe
	}
	if job == nil {
		return
	}
	switch e := w.event.(type) {
	case state.ProfileRead:
		w.noProfile = e.Err != nil
		if e.Err == nil {
			w.inForce = kindOf(e.Profile)
		}
		if cause, failed := remoteerr.Find(e.Err); failed && cause.Reason == remoteerr.NotReady {
			withdrawAll(w.withdrawnAPI, w.apiNames)
			withdrawAll(w.withdrawnEtcd, w.etcdNames)
		}
	case state.KubeconfigLoaded:
		gone, previous := errors.Is(e.Err, kubeconfig.ErrNotFound), job.(state.LoadKubeconfig).Previous
		w.noKubeconfig = gone || e.Err != nil && previous == nil
		if gone {
			withdrawAll(w.withdrawnAPI, w.apiNames)
		} else if e.Err == nil && e.Credentials != previous && !w.noProfile {
			w.untried = e.Credentials
			w.changes++
		}
	case state.EtcdLoaded:
		if errors.Is(e.Err, kubeconfig.ErrNotFound) {
			withdrawAll(w.withdrawnEtcd, w.etcdNames)
		}
	case state.Dialled:
		if kubeconfigOf(job) == w.untried {
			w.untried = nil
		}
	}
}

func withdrawAll[T kubeconfig.API | kubeconfig.Etcd](withdrawn map[*T]bool, all map[*T]string) {
	for credentials := range all {
		withdrawn[credentials] = true
	}
}

func (w *world) withdrawn(credentials state.Credentials) bool {
	if api, ok := credentials.(state.APICredentials); ok {
		return w.withdrawnAPI[api.Kubeconfig]
	}
	return w.withdrawnEtcd[credentials.(state.EtcdCredentials).TLS]
}

// kubeconfigOf returns nil unless the job is a dial to the API server.
func kubeconfigOf(job state.Action) *kubeconfig.API {
	dial, _ := job.(state.Dial)
	api, _ := dial.Credentials.(state.APICredentials)
	return api.Kubeconfig
}

func (w *world) countChurn(action state.Action) {
	switch a := action.(type) {
	case state.Serve:
		w.changes = when(a.Link != w.view.API.ID, w.changes)
	case state.Trip:
		w.changes = when(a.Link != w.view.API.ID, w.changes)
	case state.Dial:
		w.urgentJobs += when(a.Urgent, 1)
	case state.ReadProfile:
		w.urgentJobs += when(a.Urgent, 1)
	case state.AwaitAdmission:
		w.urgentJobs += when(a.Urgent, 1)
	}
}

func (w *world) checkAction(action state.Action) {
	w.countChurn(action)
	switch a := action.(type) {
	case state.Dial:
		if w.withdrawn(a.Credentials) {
			w.t.Fatalf("the withdrawn credentials %s have come back", w.name(a.Credentials))
		}
	case state.WatchPods:
		w.latestWatch = a.ID
	case state.EndEtcdHistory:
		if !w.historyMayEnd {
			w.t.Fatalf("callers' watches are ended on an etcd that has only taken writes")
		}
	case state.Probe:
		w.latestProbe = a.ID
	case state.Answer:
		probe, _ := w.event.(state.Probed)
		if a.Verdict == rules.Passed && probe.ID <= w.askedAfter[a.Waiter] {
			w.t.Fatalf("waiter %d is told Passed on the word of a probe that began before it asked", a.Waiter)
		}
	}
}

// checkStillServes fails if a link has given up a working connection for none.
// It may change to another, which only a dial that worked can have opened.
func (w *world) checkStillServes(was state.LinkView) {
	if !was.Serving() || w.ranAt[was.Use.Connection] < w.faultAt[machineOf(was.Scope.Node)] || w.withdrawn(was.Use.Credentials) {
		return
	}
	links := w.links()
	i := slices.IndexFunc(links, func(l state.LinkView) bool { return l.ID == was.ID })
	leftTheRoute := i < 0
	// On a route through pods, the members' connections end with the kubeconfig.
	lostItsKubeconfig := was.Scope.Node != "" && w.noKubeconfig
	if !leftTheRoute && !lostItsKubeconfig && !links[i].Serving() {
		w.t.Fatalf("link %d has given up its working connection %d: %v", was.ID, was.Use.Connection, links[i].Err)
	}
}

func (w *world) checkRetryIsMade() {
	open := w.breakers[w.view.API.ID]
	if open == nil || w.view.API.State != state.Down || w.now.Before(open.retryAt) {
		return
	}
	for _, job := range w.jobs {
		if kubeconfigOf(job) != nil {
			return
		}
	}
	w.t.Fatalf("the backoff is over, and the API server is not dialled")
}

func (w *world) checkNewestIsDialled() {
	for _, job := range w.jobs {
		if kubeconfigOf(job) == w.untried {
			return
		}
	}
	churning := w.changes > 3 || w.urgentJobs >= 30
	if w.untried != nil && !churning && !w.withdrawnAPI[w.untried] {
		w.t.Fatalf("the new kubeconfig %s has to wait for its first dial", w.apiNames[w.untried])
	}
}
