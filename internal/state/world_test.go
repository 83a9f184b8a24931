package state_test

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// world is the property test's model of a cluster and its Secrets. A job first
// runs, which fixes its result, and the result is then in the mail. It may be
// delivered at any later time, and more than once.
type world struct {
	*driver
	*secrets
	promises

	random *rapid.T
	clock  int // counts the faults and the jobs that have run

	accepted    map[string]bool // by the name of the credentials
	down        map[string]bool // by node; the API server's is ""
	noStorage   bool            // for the API server
	nodes       []string
	apiCluster  int
	etcdCluster uint64
	revision    int64
	// revisions has the highest that each link's member has given, and defragmenting the links on which a caller does that.
	revisions     map[state.ID]int64
	defragmenting map[state.ID]bool
	// route is the kind of route in the profile, and inForce the kind that the machine last read.
	route, inForce string

	mail    []letter
	ranAt   map[state.ID]int
	faultAt map[string]int // by node
	// openedBy holds the links whose breakers callers have opened, unknown to the machine.
	openedBy map[state.ID]bool
}

type letter struct {
	job    state.ID
	result state.Event
}

func newWorld(t *rapid.T) *world {
	w := &world{
		secrets: newSecrets("A", "X"), promises: newPromises(), random: t,
		accepted: map[string]bool{"A": true, "X": true}, down: map[string]bool{}, nodes: []string{"a", "b", "c"}, etcdCluster: 1, revision: 100,
		revisions: map[state.ID]int64{}, defragmenting: map[state.ID]bool{},
		ranAt: map[state.ID]int{}, faultAt: map[string]int{}, openedBy: map[state.ID]bool{},
	}
	w.driver = newDriver(t, w.checkAction)
	w.setRoute(pick(w, "route", routes...))
	return w
}

// routes are the kinds of route.
var routes = []string{"pods", "pods and a fallback", "addresses", "a seed"}

func (w *world) setRoute(kind string) {
	w.route, w.profile.Route, w.profile.Fallback = kind, podRoute, nil
	switch kind {
	case "pods and a fallback":
		w.profile.Fallback = addresses("a", "b")
	case "addresses":
		w.profile.Route = addresses(w.nodes...)
	case "a seed":
		seeds := addresses(w.nodes[0])
		seeds[0].Lists = true
		w.profile.Route = state.MemberListRoute{Seeds: seeds}
	}
}

func kindOf(profile state.Profile) string {
	switch profile.Route.(type) {
	case state.DirectRoute:
		return "addresses"
	case state.MemberListRoute:
		return "a seed"
	}
	return "pods" + when(len(profile.Fallback) > 0, " and a fallback")
}

func pick[T any](w *world, label string, choices ...T) T {
	return rapid.SampledFrom(choices).Draw(w.random, label)
}

// fault notes that connections to a node's server may have ceased to work.
func (w *world) fault(nodes ...string) {
	w.clock++
	for _, node := range nodes {
		w.faultAt[machineOf(node)] = w.clock
	}
}

// waiting returns the jobs that have not run. A watch on pods never does.
func (w *world) waiting() []state.ID {
	return slices.DeleteFunc(sortedIDs(w.jobs), func(id state.ID) bool {
		_, watch := w.jobs[id].(state.WatchPods)
		return watch || w.ranAt[id] != 0
	})
}

func (w *world) run(id state.ID) {
	w.clock++
	w.ranAt[id] = w.clock
	result := w.read(w.jobs[id])
	switch job := w.jobs[id].(type) {
	case state.AwaitAdmission:
		result = state.Admitted{ID: id}
	case state.Dial:
		result = w.dialled(job)
	case state.Probe:
		result = w.probed(job)
	}
	w.mail = append(w.mail, letter{id, result})
}

func (w *world) dialled(job state.Dial) state.Dialled {
	etcd, isEtcd := job.Credentials.(state.EtcdCredentials)
	noTunnel := isEtcd && etcd.Endpoint.Tunnelled() && (w.down[""] || w.noStorage || w.view.Refusal(&w.view.API, w.now) != nil)
	switch {
	case w.isDown(nodeOf(job.Credentials)), noTunnel && etcd.Endpoint.Fallback.Address == "":
		return state.Dialled{ID: job.ID, Err: failure(remoteerr.Refused)}
	case !isEtcd && w.noStorage:
		return state.Dialled{ID: job.ID, Err: failure(remoteerr.StorageUnavailable)}
	case !w.accepted[w.name(job.Credentials)]:
		return state.Dialled{ID: job.ID, Err: failure(remoteerr.Unauthorized)}
	case isEtcd:
		before, status := w.revisions[job.Link], w.status(job.Link, etcd)
		if impostor := etcd.Endpoint.Verify(status); impostor != nil {
			return state.Dialled{ID: job.ID, Err: impostor}
		}
		return state.Dialled{ID: job.ID, Member: status, ByFallback: noTunnel, RevisionBefore: before}
	default:
		path, _, _ := strings.Cut(w.name(job.Credentials), "+")
		return state.Dialled{ID: job.ID, Server: state.Server{Path: path, Identity: w.identity()}}
	}
}

func (w *world) probed(job state.Probe) state.Probed {
	credentials := w.open[job.Connection].credentials
	switch node := nodeOf(credentials); {
	case w.isDown(node):
		return state.Probed{ID: job.ID, Err: context.DeadlineExceeded, TimedOut: true, Receiving: pick(w, "receiving", false, true)}
	case node != "": // etcd checks a certificate only when a connection opens.
		return state.Probed{ID: job.ID, Member: w.status(w.open[job.Connection].link, credentials.(state.EtcdCredentials))}
	case w.noStorage:
		evidence := findings["is answered only from memory"]
		return state.Probed{ID: job.ID, Evidence: &evidence, Err: evidence.Err, TimedOut: true}
	case !w.accepted[w.name(credentials)]:
		return state.Probed{ID: job.ID, Evidence: &rules.Evidence{Replies: replies{rules.ReadFromEtcd: {Code: 401}}}}
	default:
		return state.Probed{ID: job.ID, Evidence: working(w.identity())}
	}
}

// isDown also holds for a member that has left the cluster.
func (w *world) isDown(node string) bool {
	return w.down[node] || node != "" && !slices.Contains(w.nodes, node)
}

func (w *world) identity() types.UID { return types.UID(fmt.Sprint("uid-", w.apiCluster)) }

func (w *world) status(link state.ID, to state.EtcdCredentials) *state.MemberStatus {
	w.revisions[link] = w.revision
	status := &state.MemberStatus{Facts: state.Facts{ID: uint64(nodeOf(to)[0]), ClusterID: w.etcdCluster, Leader: 'a'}, Revision: w.revision}
	if to.Endpoint.Lists {
		status.List = new(w.memberList(false))
	}
	return status
}

func (w *world) memberList(confirmed bool) state.MembersListed {
	list := state.MembersListed{ClusterID: w.etcdCluster, Confirmed: confirmed}
	for _, to := range addresses(w.nodes...) {
		id := uint64(to.Node[0])
		list.Voters = append(list.Voters, id)
		list.Advertised = append(list.Advertised, state.Advertised{ID: id, Addresses: []state.Address{{HostPort: to.Address}}})
	}
	return list
}

// nodeOf returns "" for the API server.
func nodeOf(credentials state.Credentials) string {
	etcd, _ := credentials.(state.EtcdCredentials)
	return machineOf(etcd.Endpoint.Node)
}

// machineOf returns the letter with which a node's name begins. A member from a list is named after its address.
func machineOf(node string) string { return node[:min(len(node), 1)] }

func (w *world) listPods() {
	for _, id := range sortedIDs(w.jobs) {
		if _, ok := w.jobs[id].(state.WatchPods); ok {
			w.tell(state.PodsListed{ID: id, Endpoints: pods(w.nodes...)})
		}
	}
}

// reportTrips does as the caller whose failure has opened a breaker.
func (w *world) reportTrips() {
	for _, link := range sortedIDs(w.openedBy) {
		delete(w.openedBy, link)
		if open := w.breakers[link]; open != nil {
			if !w.view.API.BreakerOpen { // The backoff begins when the machine hears of the trip.
				open.retryAt = w.now.Add(timings.Backoff(open.trips))
			}
			w.tell(w.tripped(link))
		}
	}
}

// work runs every job and delivers all the mail, once.
func (w *world) work() {
	for _, id := range w.waiting() {
		w.run(id)
	}
	for len(w.mail) > 0 {
		next := w.mail[0]
		w.mail = w.mail[1:]
		w.deliver(next)
	}
}

// settle works until the machine has nothing to do at this instant.
func (w *world) settle() {
	for rounds := 0; ; rounds++ {
		w.listPods()
		w.work()
		if len(w.waiting()) == 0 {
			break
		}
		if rounds == 50 {
			w.t.Fatalf("the machine goes on starting jobs while no time passes")
		}
	}
	for _, id := range sortedIDs(w.open) {
		if w.open[id].draining {
			w.deliver(letter{id, state.Drained{ID: id}})
		}
	}
}
