package testutil

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// A ControlPlane is stacked as kubeadm's is. Each node has an etcd member, and an
// API server that is stored in that member alone. A balancer that checks /readyz
// stands before them. It is slow to start, so let tests share one in turn.
type ControlPlane struct {
	Etcd *Etcd
	// Servers are the first ones, each stored in the member of the same index. All
	// servers share their CAs and tokens.
	Servers  []*APIServer
	Balancer *Balancer

	client *kubernetes.Clientset

	mu     sync.Mutex
	stacks []*stack // those that are not dismissed, oldest first
	all    []*APIServer
}

// A stack is a member and the API server on it.
type stack struct {
	member *Member
	server *APIServer // under the plane's mutex; nil while it is on its way
	cancel func()     // returns when the server is no longer on its way
}

// NewControlPlane starts a control plane and waits until all of it serves.
func NewControlPlane(ctx context.Context, opts EtcdOptions) (*ControlPlane, error) {
	p := &ControlPlane{}
	if err := p.create(ctx, opts); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *ControlPlane) create(ctx context.Context, opts EtcdOptions) (err error) {
	opts.endorsed = true
	if p.Etcd, err = NewEtcd(ctx, opts); err != nil {
		return err
	}
	if p.Balancer, err = NewBalancer(); err != nil {
		return err
	}
	var first *APIServer
	for _, member := range p.Etcd.Members() {
		s := &stack{member: member, cancel: func() {}}
		if err := p.startServer(ctx, s, first); err != nil {
			return err
		}
		p.stacks, p.Servers = append(p.stacks, s), append(p.Servers, s.server)
		first = p.Servers[0]
	}
	p.client, err = kubernetes.NewForConfig(p.AdminConfig())
	return err
}

func (p *ControlPlane) startServer(ctx context.Context, s *stack, peer *APIServer) error {
	server, err := NewAPIServer(ctx, APIServerOptions{Store: p.Etcd, Member: s.member, Peer: peer})
	if err != nil {
		return err
	}
	p.Balancer.add(server)
	p.mu.Lock()
	defer p.mu.Unlock()
	s.server, p.all = server, append(p.all, server)
	return nil
}

// Enlist gives a new member an API server, in the background. A learner serves
// none, so it starts once the member votes. As under a kubelet, it is started
// again if it fails to come up.
func (p *ControlPlane) Enlist(m *Member) {
	ctx, cancel := context.WithCancel(context.Background())
	var starting sync.WaitGroup
	s := &stack{member: m, cancel: func() { cancel(); starting.Wait() }}
	starting.Go(func() {
		for sleep(ctx, 50*time.Millisecond) {
			if m.Votes() && p.startServer(ctx, s, p.Servers[0]) == nil {
				return
			}
		}
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stacks = append(p.stacks, s)
}

// Dismiss kills a member's API server for good, if it has one. The balancer finds
// out at its next check.
func (p *ControlPlane) Dismiss(m *Member) {
	p.mu.Lock()
	i := slices.IndexFunc(p.stacks, func(s *stack) bool { return s.member == m })
	if i < 0 {
		p.mu.Unlock()
		return
	}
	s := p.stacks[i]
	p.stacks = slices.Delete(p.stacks, i, i+1)
	p.mu.Unlock()
	s.cancel()
	if s.server != nil {
		s.server.Stop()
	}
}

// current returns copies of the stacks.
func (p *ControlPlane) current() (stacks []stack) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.stacks {
		stacks = append(stacks, *s)
	}
	return stacks
}

// ServerOn returns a member's API server, running or not. It returns nil if that
// is on its way or dismissed.
func (p *ControlPlane) ServerOn(m *Member) *APIServer {
	for _, s := range p.current() {
		if s.member == m {
			return s.server
		}
	}
	return nil
}

func (p *ControlPlane) serves() bool {
	return slices.ContainsFunc(p.current(), func(s stack) bool { return s.server == nil || s.server.process.Load() != nil })
}

// AdminConfig returns an administrator's way past the balancer. Each request goes
// to a running server whose member votes, and waits if there is none.
func (p *ControlPlane) AdminConfig() *rest.Config {
	config := p.Servers[0].AdminConfig()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return steering{p, next} })
	return config
}

type steering struct {
	plane *ControlPlane
	next  http.RoundTripper
}

func (t steering) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	if err := poll(r.Context(), func(context.Context) error {
		for _, s := range t.plane.current() {
			if s.server != nil && s.server.process.Load() != nil && s.member.Votes() && !s.member.Impaired() {
				r.URL.Host = s.server.Addr()
				return nil
			}
		}
		return errors.New("no API server is running on a voter")
	}); err != nil {
		return nil, err
	}
	return t.next.RoundTrip(r)
}

// Count is [APIServer.Count] for all of Servers.
func (p *ControlPlane) Count(filter Request) (n int) {
	for _, s := range p.Servers {
		n += s.Count(filter)
	}
	return n
}

// Mend starts all members and servers that are stopped, lets the balancer's checks
// decide again, and waits until every server is ready.
func (p *ControlPlane) Mend(ctx context.Context) error {
	p.Balancer.Force()
	for _, m := range p.Etcd.Members() {
		if err := m.Start(ctx); err != nil {
			return err
		}
	}
	for _, s := range p.Servers {
		if err := s.Start(ctx); err != nil {
			return err
		}
	}
	return p.AwaitServers(ctx)
}

// AwaitServers waits until each running voter that is not impaired has a ready server in the balancer.
func (p *ControlPlane) AwaitServers(ctx context.Context) error {
	return poll(ctx, func(ctx context.Context) error {
		for _, s := range p.current() {
			if !s.member.Votes() || s.member.Impaired() {
				continue
			}
			if s.server == nil {
				return fmt.Errorf("the API server on %s has not started", s.member.Node)
			}
			if err := s.server.ready(ctx); err != nil {
				return fmt.Errorf("the API server on %s is not ready: %w", s.member.Node, err)
			}
			p.Balancer.set(func() { delete(p.Balancer.unready, s.server.Addr()) })
		}
		return nil
	})
}

// Close stops all of it. It may be called again.
func (p *ControlPlane) Close() {
	for _, s := range p.current() {
		p.Dismiss(s.member)
	}
	if p.Balancer != nil {
		p.Balancer.Close()
	}
	// The first server holds what the others share.
	for _, s := range slices.Backward(p.all) {
		s.Close()
	}
	if p.Etcd != nil {
		p.Etcd.Close()
	}
}
