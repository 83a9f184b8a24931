//go:build soak

package soak

import (
	"context"
	"errors"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// fault is one kind of trouble.
type fault struct {
	name string
	// subject is a path, in which * stands for the step's node. Two faults do not
	// overlap if the subject of one begins with that of the other.
	subject string
	weight  int
	// apply may return what undoes it.
	apply func(w *world, s step) (undo func())
}

// The subjects that others begin with.
const (
	everything = ""
	allNodes   = "nodes/"
)

// The faults that take a while to bite.
const (
	stalledDisk = "a member's disk stalls"
	overload    = "a crowd exceeds the rate limit"
	secretChurn = "the Secrets keep changing"
)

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

func moveEndpoint(w *world, s step) func() {
	old := w.endpoints[w.current].relay
	w.current = (w.current + 1 + s.node%(len(w.endpoints)-1)) % len(w.endpoints)
	next := w.endpoints[w.current].relay
	next.Heal()
	old.Refuse()
	w.config.Server = next.URL()
	w.publish(s.watched)
	return nil
}

func onEndpoint(spoil func(*testutil.Relay)) func(*world, step) func() {
	return func(w *world, _ step) func() {
		relay := w.endpoints[w.current].relay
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

func onGateway(mode gatewayMode) func(*world, step) func() {
	return func(w *world, _ step) func() {
		w.gateway.set(mode)
		return func() { w.gateway.set(passing) }
	}
}

// stopMembers returns what starts them again.
func (w *world) stopMembers(stop func(*testutil.Member), nodes ...int) (undo func()) {
	var stopped []*testutil.Member
	for _, node := range nodes {
		stopped = append(stopped, w.Node(node).Member)
		stop(w.Node(node).Member)
	}
	return func() {
		for _, m := range stopped {
			testutil.NoError(w.t, m.Start(w.t.Context()))
		}
	}
}

func (w *world) stopServer(server *testutil.APIServer) (undo func()) {
	server.Stop()
	return func() { testutil.NoError(w.t, server.Start(w.t.Context())) }
}

// commonFaults befall both rigs.
var commonFaults = []fault{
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
	{"the endpoint moves", "endpoint", 6, moveEndpoint},
	{"connections are cut", "endpoint", 6, onEndpoint((*testutil.Relay).Cut)},
	{"the endpoint is down", "endpoint", 4, onEndpoint(func(r *testutil.Relay) { r.Refuse(); r.Cut() })},
	{"connections freeze", "endpoint", 4, onEndpoint((*testutil.Relay).FreezeExisting)},
	{"the endpoint freezes", "endpoint", 4, onEndpoint((*testutil.Relay).Freeze)},
	{"the endpoint loses replies", "endpoint", 4, func(w *world, _ step) func() {
		return loseReplies(w.endpoints[w.current].relay)
	}},
	{"a member loses replies", "nodes/*/member", 4, func(w *world, s step) func() { return loseReplies(w.Node(s.node).Member.Relay) }},
	{"a member restarts", "nodes/*/member", 4, func(w *world, s step) func() { return w.stopMembers((*testutil.Member).Stop, s.node) }},
	{"a member crashes", "nodes/*/member", 2, func(w *world, s step) func() { return w.stopMembers((*testutil.Member).Crash, s.node) }},
	{stalledDisk, "nodes/*/member", 4, func(w *world, s step) func() { return w.Node(s.node).Member.HoldBackend() }},
	{"the quorum is lost", allNodes, 2, func(w *world, s step) func() {
		return w.stopMembers((*testutil.Member).Stop, s.node, (s.node+1)%nodeCount)
	}},
	{"a kubelet dies", "nodes/*/kubelet", 4, func(w *world, s step) func() {
		w.Node(s.node).Kubelet.Stop()
		return w.Node(s.node).Kubelet.Start
	}},
	{"a kubelet freezes", "nodes/*/kubelet", 4, func(w *world, s step) func() {
		w.Node(s.node).Kubelet.Relay.Freeze()
		return w.Node(s.node).Kubelet.Relay.Heal
	}},
	{"the leader changes", "nodes/leader", 4, func(w *world, s step) func() {
		ctx, cancel := context.WithTimeout(w.t.Context(), time.Second)
		defer cancel()
		if m := w.Node(s.node).Member; m.Running() {
			_ = w.Etcd.MoveLeader(ctx, m) // Another fault may have cost the quorum.
		}
		return nil
	}},
	{"the gateway refuses requests", "gateway", 2, onGateway(refusing)},
	{"the gateway loses replies", "gateway", 2, onGateway(losingReplies)},
	{overload, "rate limit", 7, func(w *world, _ step) func() { return w.crowd.summon() }},
	{"the cluster is forgotten", "pool", 3, func(w *world, _ step) func() {
		w.pool.Forget(w.Key)
		return nil
	}},
}
