package state_test

import (
	"cmp"
	"context"
	"regexp"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// A sentence is an event in a story. play gets the pattern's submatches.
type sentence struct {
	pattern *regexp.Regexp
	play    func(s *story, words []string)
}

func says(pattern string, play func(s *story, words []string)) sentence {
	return sentence{regexp.MustCompile("^" + pattern + "$"), play}
}

var sentences = []sentence{
	// Shortcuts to the start of a story.
	says(`api serves on c1`, func(s *story, _ []string) { s.connect(remoteerr.APIServer, nil) }),
	says(`api serves on c1, and the pods on (.+) on the next`, func(s *story, w []string) { s.connect(remoteerr.Etcd, strings.Fields(w[1])) }),
	says(`the addresses (.+) serve`, func(s *story, w []string) {
		s.profile.Route = addresses(strings.Fields(w[1])...)
		s.connect(remoteerr.Etcd, nil)
	}),

	// The management cluster. What happens unnoticed brings no event.
	says(`the kubeconfig (?:becomes|is) (\S+?)(, unnoticed)?`, func(s *story, w []string) {
		s.kubeconfig = w[1]
		s.notify(w[2])
	}),
	says(`the kubeconfig changes (\d+) times, and each dial opens after (\S+)`, func(s *story, w []string) {
		for n, _ := strconv.Atoi(w[1]); n > 0; n-- {
			dials := len(s.dials)
			s.kubeconfig = "K" + strconv.Itoa(n)
			s.notify("")
			for s.settle(); len(s.dials) == dials; {
				s.pass(s.duration(w[2]), s.settle)
			}
			s.pass(s.duration(w[2]), s.settle)
			s.opens(s.dials[len(s.dials)-1], "")
		}
	}),
	says(`the etcd Secret (?:becomes|is) (\S+?)(, unnoticed)?`, func(s *story, w []string) {
		s.etcd = w[1]
		s.notify(w[2])
	}),
	says(`the profile (fails with|has) (.+?)(, unnoticed)?`, func(s *story, w []string) {
		s.setProfile(w[1], w[2])
		s.notify(w[3])
	}),
	says(`etcd certificates are to be renewed after (\S+)`, func(s *story, w []string) { s.renewIn = s.duration(w[1]) }),
	says(`reads (hang|resume)`, func(s *story, w []string) { s.holdingReads = w[1] == "hang" }),
	says(`re-reads (queue|get their turn)`, func(s *story, w []string) { s.holdingAdmission = w[1] == "queue" }),
	says(`the profile is read`, func(s *story, _ []string) { finishRead[state.ReadProfile](s) }),
	says(`the kubeconfig has loaded`, func(s *story, _ []string) { finishRead[state.LoadKubeconfig](s) }),

	// The remote cluster.
	says(`the pods are on (.+)`, func(s *story, w []string) { s.listPods(strings.Fields(w[1])) }),
	says(`there are no pods`, func(s *story, _ []string) { s.listPods(nil) }),
	says(`the list of pods fails with (\w+)`, func(s *story, w []string) {
		s.send(state.PodsFailed{ID: firstJob[state.WatchPods](s), Err: failure(remoteerr.Reason(w[1]))})
	}),
	says(`c(\d+) opens(.*)`, func(s *story, w []string) { s.opens(s.dial(w[1]), w[2]) }),
	says(`c(\d+) fails with (\w+)`, func(s *story, w []string) {
		s.finish(s.dial(w[1]).ID, state.Dialled{ID: s.dial(w[1]).ID, Err: failure(remoteerr.Reason(w[2]))})
	}),
	says(`c(\d+) times out`, func(s *story, w []string) {
		err := remoteerr.New(remoteerr.APIServer, remoteerr.Timeout, context.DeadlineExceeded)
		s.finish(s.dial(w[1]).ID, state.Dialled{ID: s.dial(w[1]).ID, Err: err})
	}),
	says(`c(\d+) is lost`, func(s *story, w []string) { s.send(state.Lost{ID: s.dial(w[1]).ID}) }),
	says(`c(\d+) has drained`, func(s *story, w []string) { s.finish(s.dial(w[1]).ID, state.Drained{ID: s.dial(w[1]).ID}) }),
	says(`the probe of c(\d+) (.+)`, func(s *story, w []string) {
		probe := s.probes[s.dial(w[1]).ID]
		s.finish(probe.ID, s.probed(probe, w[2]))
	}),

	// Callers. They are numbered in the order in which they ask for a verdict.
	says(`a caller wants api`, func(s *story, _ []string) { s.send(state.Wanted{Target: remoteerr.APIServer}) }),
	says(`a caller wants etcd`, func(s *story, _ []string) { s.send(state.Wanted{Target: remoteerr.Etcd}) }),
	says(`a caller waits for (\w+)`, func(s *story, w []string) { s.send(state.ConnectRequested{Link: s.link(w[1]).ID}) }),
	says(`caller \d asks for a probe of c(\d+)`, func(s *story, w []string) {
		s.send(state.ProbeRequested{Use: s.use(w[1]), Waiter: s.newWaiter()})
	}),
	says(`caller \d asks for a trial beside c(\d+)`, func(s *story, w []string) {
		s.send(state.TrialRequested{Use: s.use(w[1]), Waiter: s.newWaiter()})
	}),
	says(`a call on c(\d+) gets a 401`, func(s *story, w []string) { s.send(state.CredentialsRefused{Use: s.use(w[1])}) }),
	says(`a call to (\w+) is answered`, func(s *story, w []string) {
		s.send(state.Tick{Used: true, LastAnswer: map[state.ID]time.Time{s.link(w[1]).ID: s.now}})
	}),
	says(`callers' failures open the breaker of (\w+)`, func(s *story, w []string) {
		l := s.link(w[1])
		s.trip(l.ID, l.Scope.Wrap(failure(remoteerr.Unreachable)))
		s.send(s.tripped(l.ID))
	}),
	says(`callers stop using the cluster`, func(s *story, _ []string) { s.idle = true }),

	// Questions, which change nothing.
	says(`a call to api\?`, func(s *story, _ []string) { s.noteCall(&s.view.API, s.view.Refusal(&s.view.API, s.now)) }),
	says(`a call to (?:any voter|node (\w+))(?:, after trying (\w+))?\?`, func(s *story, w []string) {
		var tried []state.ID
		if w[2] != "" {
			tried = append(tried, s.link(w[2]).ID)
		}
		s.noteCall(s.view.Choose(w[1], tried), s.view.NoMember(w[1], tried, s.now))
	}),
	says(`a call to the member with the ID (\w+)\?`, func(s *story, w []string) { s.noteCall(s.view.MemberWithID(s.number(w[1]), s.now)) }),
	says(`the nodes\?`, func(s *story, _ []string) {
		if nodes, refusal := s.view.Nodes(); refusal != nil {
			s.noteCall(nil, refusal)
		} else {
			s.note("%v", nodes)
		}
	}),
	says(`the head start\?`, func(s *story, _ []string) { s.noteHeadStart() }),
	says(`the cluster's status\?`, func(s *story, _ []string) { s.note("%s; rotations: %d", s.view.Overall().State, s.view.Rotations) }),
	says(`does etcd have a leader\?`, func(s *story, _ []string) { s.note("%v", s.view.HasLeader()) }),

	says(`the clock moves on (\S+), and the timer is late`, func(s *story, w []string) { s.now = s.now.Add(s.duration(w[1])) }),
	says(`(\S+) pass(?:es)?(, with probes that pass)?`, func(s *story, w []string) { s.wait(s.duration(w[1]), w[2] != "") }),
}

// connect wants a target, and lets every dial succeed.
func (s *story) connect(target remoteerr.Target, podNodes []string) {
	s.send(state.Wanted{Target: target})
	s.settle()
	if podNodes != nil {
		s.listPods(podNodes)
	}
	for i := 0; i < len(s.dials); i++ { // Each dial may lead to more.
		s.opens(s.dials[i], "")
	}
}

func (s *story) notify(unnoticed string) {
	if unnoticed == "" {
		s.send(state.RefreshRequested{Trigger: state.BySecret})
	}
}

func (s *story) setProfile(verb, object string) {
	s.profileErr = nil
	switch kind, rest, _ := strings.Cut(object, " "); {
	case verb == "fails with":
		s.profileErr = failure(remoteerr.Reason(object))
	case object == "pods":
		s.profile.Route = podRoute
	case object == "no etcd":
		s.profile.Route = nil
	case object == "no kubeconfig":
		s.profile.NoAPI, s.kubeconfig = true, unmanaged
	case kind == "addresses":
		s.profile.Route = addresses(strings.Fields(rest)...)
	case kind == "fallback":
		s.profile.Fallback = addresses(strings.Fields(rest)...)
	case object == "no fallback":
		s.profile.Fallback = nil
	case kind == "server":
		s.profile.Server = rest
	default:
		s.t.Fatalf("a profile cannot have %s", object)
	}
}

func (s *story) listPods(nodes []string) {
	s.send(state.PodsListed{ID: firstJob[state.WatchPods](s), Endpoints: pods(nodes...)})
}

func (s *story) opens(dial state.Dial, details string) {
	result := state.Dialled{ID: dial.ID}
	if api, ok := dial.Credentials.(state.APICredentials); ok {
		result.Server = state.Server{Path: detail(details, "path", cmp.Or(api.Server, "old")), Identity: types.UID(detail(details, "cluster", "one"))}
		if strings.Contains(details, "readyz") {
			result.Server.Identity, result.Server.Question = "", rules.Readiness
		}
		result.Server.Unready = strings.Contains(details, "unready")
	} else {
		result.ByFallback = strings.Contains(details, "by the fallback")
		result.Member, result.RevisionBefore = s.memberStatus(dial, details), 50
	}
	s.finish(dial.ID, result)
}

// findings are the ways in which a story's probe of an API server may not pass.
var findings = map[string]rules.Evidence{
	"gets a 401":                     {Replies: replies{rules.ReadFromEtcd: {Code: 401}}},
	"gets a 429":                     {Replies: replies{rules.ReadFromEtcd: {Code: 429}}},
	"gets a 503":                     {Replies: replies{rules.ReadFromEtcd: {Code: 503, Kubernetes: true}}},
	"is answered only from memory":   {Replies: replies{rules.ReadFromCache: expected}, Err: context.DeadlineExceeded},
	"is overtaken by a refusal":      {Replies: replies{rules.Readiness: {Code: 403}}, Err: context.DeadlineExceeded},
	"finds the server shutting down": {First: rules.Readiness, Replies: replies{rules.Readiness: {Code: 500, FailedChecks: []string{"shutdown"}}}},
}

func (s *story) probed(probe state.Probe, outcome string) state.Probed {
	switch outcome {
	case "times out":
		return state.Probed{ID: probe.ID, Err: context.DeadlineExceeded, TimedOut: true}
	case "times out while bytes arrive":
		return state.Probed{ID: probe.ID, Err: context.DeadlineExceeded, TimedOut: true, Receiving: true}
	case "fails":
		return state.Probed{ID: probe.ID, Err: failure(remoteerr.Unreachable)}
	}
	if evidence, ok := findings[outcome]; ok {
		return state.Probed{ID: probe.ID, Evidence: &evidence, Err: evidence.Err, TimedOut: evidence.Err != nil, Receiving: true}
	}
	details, passes := strings.CutPrefix(outcome, "passes")
	if !passes {
		s.t.Fatalf("a probe cannot end as %q", outcome)
	}
	return s.passed(probe, details)
}

func (s *story) passed(probe state.Probe, details string) state.Probed {
	dial := s.dial(strings.TrimPrefix(s.connectionName(probe.Connection), "c"))
	if dial.Link != s.view.API.ID {
		return state.Probed{ID: probe.ID, Member: s.memberStatus(dial, details)}
	}
	return state.Probed{ID: probe.ID, Evidence: working(types.UID(detail(details, "cluster", "one")))}
}

func (s *story) wait(span time.Duration, passingProbes bool) {
	end := s.now.Add(span)
	s.passingProbes = passingProbes
	for !s.ended && !s.machine.Deadline().After(end) {
		s.prefix = "after " + s.machine.Deadline().Sub(end.Add(-span)).String() + ": "
		s.pass(s.machine.Deadline().Sub(s.now), s.settle)
	}
	s.now, s.prefix, s.passingProbes = end, "", false
}

// detail returns the word after a name, as in "with leader b and revision 7".
func detail(details, name, otherwise string) string {
	if match := regexp.MustCompile(name + ` (\w+)`).FindStringSubmatch(details); match != nil {
		return match[1]
	}
	return otherwise
}

func firstJob[T state.Action](s *story) state.ID {
	for _, id := range sortedIDs(s.jobs) {
		if _, ok := s.jobs[id].(T); ok {
			return id
		}
	}
	s.t.Fatalf("no %T is under way", *new(T))
	return 0
}

func finishRead[T state.Action](s *story) {
	id := firstJob[T](s)
	s.finish(id, s.readNow(s.jobs[id]))
}

func (s *story) dial(number string) state.Dial {
	if int(s.number(number)) > len(s.dials) {
		s.t.Fatalf("c%s has not been dialled, after:\n%s", number, strings.Join(s.lines, ""))
	}
	return s.dials[s.number(number)-1]
}

// use is how a caller who took a connection at its opening names it.
func (s *story) use(number string) state.Use {
	return state.Use{Connection: s.dial(number).ID, Credentials: s.dial(number).Credentials}
}

func (s *story) link(name string) *state.LinkView {
	if name == "api" {
		return &s.view.API
	}
	return s.view.Member(name)
}

// number reads digits as decimal, and a node's name as hex.
func (s *story) number(text string) uint64 {
	if text[0] > '9' {
		text = "0x" + text
	}
	n, err := strconv.ParseUint(text, 0, 64)
	if err != nil {
		s.t.Fatalf("%v", err)
	}
	return n
}

func (s *story) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	if err != nil {
		s.t.Fatalf("%v", err)
	}
	return d
}

type replies = map[rules.Question]rules.Reply

var expected = rules.Reply{Code: 200, Kubernetes: true, Audited: true, Expected: true}

func working(identity types.UID) *rules.Evidence {
	namespace := expected
	namespace.Identity = identity
	return &rules.Evidence{Replies: replies{rules.ReadFromEtcd: namespace}}
}
