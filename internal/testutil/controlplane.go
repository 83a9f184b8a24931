package testutil

import (
	"context"
	"slices"
)

// A ControlPlane is stacked as kubeadm's is. Each node has an etcd member, and an
// API server that is stored in that member alone. A balancer that checks /readyz
// stands before them. It is slow to start, so let tests share one in turn.
type ControlPlane struct {
	Etcd *Etcd
	// Servers[i] is stored in Etcd.Member(i). They share their CAs and tokens.
	Servers  []*APIServer
	Balancer *Balancer
}

// NewControlPlane starts a control plane and waits until all of it serves.
func NewControlPlane(ctx context.Context, nodes int) (*ControlPlane, error) {
	p := &ControlPlane{}
	if err := p.create(ctx, nodes); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *ControlPlane) create(ctx context.Context, nodes int) (err error) {
	p.Etcd, err = NewEtcd(ctx, EtcdOptions{Members: nodes, NodePrefix: "stacked"})
	if err != nil {
		return err
	}
	var first *APIServer
	var backends []string
	for _, member := range p.Etcd.Members() {
		s, err := NewAPIServer(ctx, APIServerOptions{Store: p.Etcd, Member: member, Peer: first})
		if err != nil {
			return err
		}
		p.Servers, backends = append(p.Servers, s), append(backends, s.Addr())
		first = p.Servers[0]
	}
	p.Balancer, err = NewBalancer(backends...)
	if err != nil {
		return err
	}
	p.Balancer.checkReadiness(p.Servers)
	return nil
}

// Count is [APIServer.Count] for all servers.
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
		if err := poll(ctx, s.ready); err != nil {
			return err
		}
		p.Balancer.set(func() { delete(p.Balancer.unready, s.Addr()) })
	}
	return nil
}

// Close stops all of it. It may be called again.
func (p *ControlPlane) Close() {
	if p.Balancer != nil {
		p.Balancer.Close()
	}
	for _, s := range slices.Backward(p.Servers) {
		s.Close()
	}
	if p.Etcd != nil {
		p.Etcd.Close()
	}
}
