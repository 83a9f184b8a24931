package soak

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// fault is one kind of trouble. Faults that have the same subject do not overlap.
type fault struct {
	name, subject string
	weight        int
	// apply may return what undoes it.
	apply func(w *world, s step) (undo func())
}

// step is one entry of a schedule, which depends on the seed alone.
type step struct {
	fault   *fault
	node    int
	watched bool          // whether a change to a Secret is announced
	pause   time.Duration // before the next step
	overlap int           // how many more steps it lasts for
}

// The faults that take a while to bite, and so last for lingering more steps.
const (
	overload    = "a crowd exceeds the rate limit"
	secretChurn = "the Secrets keep changing"
	lingering   = 6
)

func schedule(seed uint64, n int) []step {
	random := rand.New(rand.NewPCG(seed, 0))
	var urn []*fault
	for i := range faults {
		urn = append(urn, slices.Repeat([]*fault{&faults[i]}, faults[i].weight)...)
	}
	steps := make([]step, n)
	for i := range steps {
		steps[i] = step{
			fault: urn[random.IntN(len(urn))], node: random.IntN(3), watched: random.IntN(3) > 0,
			pause: time.Duration(random.IntN(400)) * time.Millisecond, overlap: random.IntN(4) / 2,
		}
		if random.IntN(12) == 0 { // long enough for timeouts
			steps[i].pause += 2 * time.Second
		}
		if name := steps[i].fault.name; name == overload || name == secretChurn {
			steps[i].overlap += lingering
		}
	}
	return steps
}

func (w *world) disturb(steps []step) {
	type active struct {
		subject string
		until   int
		undo    func()
	}
	var open []active
	undoIf := func(over func(active) bool) {
		open = slices.DeleteFunc(open, func(a active) bool {
			if over(a) {
				a.undo()
			}
			return over(a)
		})
	}
	defer undoIf(func(active) bool { return true })
	for i, s := range steps {
		subject := s.fault.subject
		if subject == "member" || subject == "kubelet" {
			subject += w.Node(s.node).Name
		}
		undoIf(func(a active) bool { return a.until < i || a.subject == subject })
		if w.t.Failed() {
			w.t.Logf("stopped before step %d; the last was %q", i, steps[max(i-1, 0)].fault.name)
			return
		}
		if undo := s.fault.apply(w, s); undo != nil {
			open = append(open, active{subject, i + s.overlap, undo})
		}
		time.Sleep(s.pause)
	}
}

func (w *world) store(c credentials) {
	w.secrets.Set(testutil.KubeconfigSecret(w.Key, c.config), testutil.TLSSecret(w.Key, "etcd", c.bundle, w.Etcd.CA().KeyPEM))
}

func (w *world) publish(watched bool) {
	w.mu.Lock()
	w.published = w.credentials
	w.store(w.published)
	w.mu.Unlock()
	if watched {
		w.pool.Refresh(w.Key)
	}
}

// endpoints returns the relay that the kubeconfig names, and the other.
func (w *world) endpoints() (current, other *testutil.Relay) {
	if w.config.Server == w.relays[0].URL() {
		return w.relays[0], w.relays[1]
	}
	return w.relays[1], w.relays[0]
}

func onEndpoint(spoil func(*testutil.Relay)) func(*world, step) func() {
	return func(w *world, _ step) func() {
		relay, _ := w.endpoints()
		spoil(relay)
		return relay.Heal
	}
}

func loseReplies(relay *testutil.Relay) (undo func()) {
	relay.DropReplies()
	return func() {
		relay.Refuse()
		relay.Cut()
		relay.Heal()
	}
}

var faults = []fault{
	{"the token is replaced and revoked", "secret", 6, func(w *world, s step) func() {
		old := w.config.Token
		w.config.Client, w.config.Token = nil, w.TokenKubeconfig().Token
		w.publish(s.watched)
		return func() { w.API.RevokeToken(old) }
	}},
	{"the client certificate is replaced", "secret", 4, func(w *world, s step) func() {
		w.config.Client, w.config.Token = testutil.Must(w.API.CA.Client(w.User, testutil.MastersGroup)), ""
		w.publish(s.watched)
		return nil
	}},
	{"the etcd CA bundle changes", "secret", 5, func(w *world, s step) func() {
		w.bundle = testutil.Bundle(w.Etcd.CA(), testutil.Must(testutil.NewCA(testutil.CertOptions{})))
		w.publish(s.watched)
		return nil
	}},
	{"the kubeconfig is wrong", "secret", 3, func(w *world, s step) func() {
		wrong := w.config
		wrong.Client, wrong.Token = nil, "unknown"
		w.secrets.Set(testutil.KubeconfigSecret(w.Key, wrong))
		w.pool.Refresh(w.Key)
		return func() { w.publish(s.watched) }
	}},
	{"a Secret is deleted", "secret", 3, func(w *world, s step) func() {
		w.secrets.Delete(w.Secrets()[s.node%2])
		w.pool.Refresh(w.Key)
		return func() { w.publish(s.watched) }
	}},
	{secretChurn, "secret", 7, (*world).churn},
	{"the management cluster is down", "management", 2, func(w *world, _ step) func() {
		w.secrets.Fail(errors.New("the management cluster is down"))
		return func() { w.secrets.Fail(nil) }
	}},
	{"the endpoint moves", "endpoint", 6, func(w *world, s step) func() {
		old, next := w.endpoints()
		next.Heal()
		old.Refuse()
		w.config.Server = next.URL()
		w.publish(s.watched)
		return nil
	}},
	{"connections are cut", "endpoint", 6, onEndpoint((*testutil.Relay).Cut)},
	{"the endpoint is down", "endpoint", 4, onEndpoint(func(r *testutil.Relay) { r.Refuse(); r.Cut() })},
	{"connections freeze", "endpoint", 4, onEndpoint((*testutil.Relay).FreezeExisting)},
	{"the endpoint freezes", "endpoint", 4, onEndpoint((*testutil.Relay).Freeze)},
	{"the endpoint loses replies", "endpoint", 4, func(w *world, _ step) func() {
		relay, _ := w.endpoints()
		return loseReplies(relay)
	}},
	{"a member loses replies", "member", 4, func(w *world, s step) func() { return loseReplies(w.Node(s.node).Member.Relay) }},
	{"a member restarts", "member", 4, func(w *world, s step) func() {
		m := w.Node(s.node).Member
		m.Stop()
		return func() { testutil.NoError(w.t, m.Start(w.t.Context())) }
	}},
	{"a kubelet dies", "kubelet", 4, func(w *world, s step) func() {
		w.Node(s.node).Kubelet.Stop()
		return w.Node(s.node).Kubelet.Start
	}},
	{"a kubelet freezes", "kubelet", 4, func(w *world, s step) func() {
		w.Node(s.node).Kubelet.Relay.Freeze()
		return w.Node(s.node).Kubelet.Relay.Heal
	}},
	{"the leader changes", "leader", 4, func(w *world, s step) func() {
		ctx, cancel := context.WithTimeout(w.t.Context(), time.Second)
		defer cancel()
		if m := w.Node(s.node).Member; m.Running() {
			_ = w.Etcd.MoveLeader(ctx, m) // Another fault may have cost the quorum.
		}
		return nil
	}},
	{"the API server restarts", "API server", 1, func(w *world, _ step) func() {
		w.API.Stop()
		return func() { testutil.NoError(w.t, w.API.Start(w.t.Context())) }
	}},
	{overload, "rate limit", 7, func(w *world, _ step) func() { return w.crowd.summon() }},
	{"the cluster is forgotten", "pool", 3, func(w *world, _ step) func() {
		w.pool.Forget(w.Key)
		return nil
	}},
}
