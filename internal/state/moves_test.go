package state_test

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"pgregory.net/rapid"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// moves are what may happen next in a world. One that cannot happen does nothing.
var moves = map[string]func(*world){
	"a job runs": func(w *world) {
		if ids := w.waiting(); len(ids) > 0 {
			w.run(pick(w, "job", ids...))
		}
	},
	"a result arrives": func(w *world) {
		if len(w.mail) == 0 {
			return
		}
		job := pick(w, "job", jobsOf(w.mail)...)
		i := slices.Index(jobsOf(w.mail), job)
		next := w.mail[i]
		if !pick(w, "and will again", false, true) {
			w.mail = slices.Delete(w.mail, i, i+1)
		}
		w.deliver(next)
	},
	"all jobs finish":   (*world).work,
	"all becomes quiet": (*world).settle,
	"time passes": func(w *world) {
		w.pass(pick(w, "time", 10*time.Millisecond, time.Second, 3*time.Second, 11*time.Second), func() {})
	},
	"the timer is late": func(w *world) { w.now = w.machine.Deadline().Add(time.Millisecond) },

	"the kubeconfig changes": func(w *world) {
		server, _, _ := strings.Cut(w.kubeconfig, "+")
		w.kubeconfig = w.newContent(pick(w, "server", "B", "A", server))
		w.perhapsNotice()
	},
	"the etcd Secret changes": func(w *world) {
		w.etcd = w.newContent("X")
		w.perhapsNotice()
	},
	"the profile changes": func(w *world) {
		w.profileErr = nil
		if change := pick(w, "profile", append([]string{"NotReady", "Timeout"}, routes...)...); slices.Contains(routes, change) {
			w.setRoute(change)
		} else {
			w.profileErr = failure(remoteerr.Reason(change))
		}
		w.perhapsNotice()
	},

	"older credentials are revoked": func(w *world) {
		w.accepted = map[string]bool{w.kubeconfig: w.accepted[w.kubeconfig], w.etcd: w.accepted[w.etcd]}
		w.fault("", "a", "b", "c")
	},
	"a server stops or starts": func(w *world) {
		node := pick(w, "node", "", "a", "b", "c")
		w.down[node] = !w.down[node]
		w.fault(node)
	},
	"the API server loses or regains its etcd": func(w *world) {
		w.noStorage = !w.noStorage
		w.fault("")
	},
	"the members change": func(w *world) {
		w.nodes = strings.Fields(pick(w, "nodes", "a b c", "a", "b c"))
		w.fault(slices.DeleteFunc([]string{"a", "b", "c"}, func(node string) bool { return !w.isDown(node) })...)
		if _, throughPods := w.profile.Route.(state.PodRoute); !throughPods {
			w.setRoute(w.route)
			w.perhapsNotice()
		}
		w.listPods()
	},
	"the pods cannot be listed": func(w *world) {
		w.tell(state.PodsFailed{ID: w.latestWatch, Err: failure(remoteerr.TunnelFailed)})
	},
	"a list of pods comes": func(w *world) { w.tell(state.PodsListed{ID: w.latestWatch, Endpoints: pods(w.nodes...)}) },
	"etcd takes writes":    func(w *world) { w.revision += 10 },
	"etcd is restored": func(w *world) {
		w.revision, w.historyMayEnd = 1+w.revision/2, true
		w.fault("a", "b", "c")
	},
	"the cluster is rebuilt": func(w *world) {
		w.etcdCluster++
		w.historyMayEnd = true
		w.apiCluster += pick(w, "with its API server", 0, 1)
		w.fault("", "a", "b", "c")
	},
	"a connection is lost": func(w *world) {
		if ids := sortedIDs(w.open); len(ids) > 0 {
			w.lose(pick(w, "connection", ids...))
		}
	},

	"a caller asks for a verdict": func(w *world) {
		use, waiter := w.pickLink().Use, w.newWaiter()
		if pick(w, "trial", false, true) {
			w.tell(state.TrialRequested{Use: use, Waiter: waiter})
		} else {
			w.tell(state.ProbeRequested{Use: use, Waiter: waiter})
		}
	},
	"the user accepts an etcd": func(w *world) {
		if w.pickLink().Facts.ClusterID == w.etcdCluster {
			w.tell(state.EtcdAccepted{ClusterID: w.etcdCluster})
		}
	},
	"a caller wants a target":    func(w *world) { w.tell(state.Wanted{Target: pick(w, "target", remoteerr.APIServer, remoteerr.Etcd)}) },
	"a caller gets a 401":        func(w *world) { w.tell(state.CredentialsRefused{Use: w.view.API.Use}) },
	"a caller moves the leader":  func(w *world) { w.tell(state.RolesChanged{}) },
	"a caller lists the members": func(w *world) { w.tell(w.memberList(pick(w, "confirmed", true, false))) },
	"a member answers a caller": func(w *world) {
		switch l := w.pickLink(); {
		case l.Scope.Node == "" || !l.Serving():
		case pick(w, "refuses", false, true):
			w.tell(state.MemberRefused{ID: l.Use.Connection, Answer: pick(w, "answer", rules.IsLearner, rules.HasNoLeader, rules.IsStopping)})
		default:
			w.tell(state.MemberReported{ID: l.Use.Connection, Facts: w.status(l.ID, l.Use.Credentials.(state.EtcdCredentials)).Facts})
		}
	},
	"a defragmentation begins or ends": func(w *world) {
		if l := w.pickLink(); l.Scope.Node != "" {
			w.defragmenting[l.ID] = !w.defragmenting[l.ID]
			w.tell(state.Defragmenting{Link: l.ID, Ended: !w.defragmenting[l.ID]})
		}
	},
	"a caller waits": func(w *world) { w.tell(state.ConnectRequested{Link: w.pickLink().ID}) },
	"callers open a breaker": func(w *world) {
		if l := w.pickLink(); l.Serving() && w.breakers[l.ID] == nil {
			w.trip(l.ID, l.Scope.Wrap(failure(remoteerr.Unreachable)))
			w.openedBy[l.ID] = true
			w.fault(l.Scope.Node)
		}
	},
	"callers report their trips": (*world).reportTrips,
	"a caller makes a change":    (*world).mutate,
}

// pickLink draws an index, since rapid would print a whole link.
func (w *world) pickLink() state.LinkView {
	return w.links()[rapid.IntRange(0, len(w.view.Members)).Draw(w.random, "link")]
}

func jobsOf(mail []letter) (jobs []state.ID) {
	for _, l := range mail {
		jobs = append(jobs, l.job)
	}
	return jobs
}

// newContent returns what someone writes into a Secret.
func (w *world) newContent(server string) string {
	kind := pick(w, "content", "good", "bad", deleted, damaged)
	if kind == deleted || kind == damaged {
		return kind
	}
	name := fmt.Sprintf("%s+%s%d", server, kind, w.clock)
	w.clock++
	w.accepted[name] = kind == "good"
	return name
}

func (w *world) perhapsNotice() {
	if pick(w, "noticed", true, false) {
		w.tell(state.RefreshRequested{Trigger: state.BySecret})
	}
}

func (w *world) lose(id state.ID) {
	w.fault(nodeOf(w.open[id].credentials))
	w.deliver(letter{id, state.Lost{ID: id}})
}

// mutate follows one change through its attempts, each of which fails.
func (w *world) mutate() {
	toEtcd := pick(w, "to etcd", false, true)
	var tried []state.ID
	for n, applied := 1, false; ; n++ {
		l := &w.view.API
		if toEtcd {
			l = w.view.Choose(state.AnyVoter, tried)
		}
		if l == nil || !l.Serving() {
			return
		}
		if applied {
			w.t.Fatalf("a change that may have been applied is sent again")
		}

		link, conn := l.ID, l.Use.Connection
		outcome := pick(w, "outcome", "no socket", "no answer", "turned away", "failed in the server")
		applied = outcome == "no answer" || outcome == "failed in the server"
		attempt := rules.Attempt{Number: n, MaybeSent: applied, TimedOut: pick(w, "timed out", false, true), Superseded: pick(w, "lost", false, true)}
		if attempt.Superseded {
			w.lose(conn)
			w.tell(state.ConnectRequested{Link: link})
			w.work()
		}
		switch next := w.next(toEtcd, outcome, attempt); next {
		case rules.GiveUp, rules.PassOn:
			return
		case rules.RepeatElsewhere:
			tried = append(tried, link)
		}
	}
}

func (w *world) next(toEtcd bool, outcome string, attempt rules.Attempt) rules.Next {
	api, etcd := rules.APIAttempt{Attempt: attempt}, rules.EtcdAttempt{Attempt: attempt, AnyVoter: true}
	switch outcome {
	case "turned away":
		api.After401, etcd.Answer = pick(w, "verdict", rules.Superseded, rules.Passed, rules.Slow), rules.IsLearner
	case "failed in the server":
		etcd.Answer = pick(w, "answer", rules.HasNoLeader, rules.IsStopping, rules.OtherAnswer)
	}
	if toEtcd {
		return etcd.Next()
	}
	return api.Next()
}
