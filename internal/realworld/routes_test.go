//go:build real

package realworld

import (
	"syscall"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// A step is one part of a site's story.
type step struct {
	name string
	run  func(*testing.T, *site)
}

// play runs the steps in order. The operators' watches must last through all of them.
func (s *site) play(t *testing.T, steps []step) {
	for _, step := range steps {
		t.Run(step.name, func(t *testing.T) {
			step.run(t, s)
			t.Run("Watches", func(t *testing.T) { watchesKeepUp(t, s) })
		})
	}
}

func TestGateways(t *testing.T) {
	t.Parallel()
	for _, r := range releases(t) {
		t.Run(r.version, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, r, 3)
			for _, route := range routes {
				s.join(t, route)
			}
			s.play(t, []step{
				{"MainJob", doesTheMainJob},
				{"QuietSpell", func(t *testing.T, s *site) { s.each(t, outlastsAQuietSpell) }},
				{"Rotation", followsRotations},
				{"ServerDies", s.serverDies().survive},
				{"BackendIsSilent", s.backendIsSilent().survive},
				{"GatewayDies", s.gatewaysDie().survive},
			})
		})
	}
}

func (s *site) serverDies() outage {
	return outage{
		begin: func(*testing.T) {
			s.Relay().Refuse() // The relay would accept connections for a dead server.
			s.API.Stop()
		},
		end: func(t *testing.T) {
			testutil.NoError(t, s.API.Start(t.Context()))
			s.Relay().Heal()
		},
		reason: remoteerr.Unreachable, except: map[string]remoteerr.Reason{direct.name: remoteerr.Refused}, stopsServer: true,
	}
}

func (s *site) backendIsSilent() outage {
	return outage{
		begin:  func(*testing.T) { s.Relay().Freeze() },
		end:    func(*testing.T) { s.Relay().Heal() },
		reason: remoteerr.Timeout,
	}
}

// gatewaysDie takes the relay down too, which is all that the direct route has for a gateway.
func (s *site) gatewaysDie() outage {
	var gateways []*program
	for _, o := range s.operators {
		if o.gateway.program != nil {
			gateways = append(gateways, o.gateway.program)
		}
	}
	return outage{
		begin: func(*testing.T) {
			for _, g := range gateways {
				g.kill()
			}
			s.Relay().SetDown(true)
		},
		end: func(t *testing.T) {
			s.Relay().SetDown(false)
			for _, g := range gateways {
				g.start(t)
			}
		},
		reason: remoteerr.Refused,
	}
}

func TestKonnectivity(t *testing.T) {
	t.Parallel()
	for _, r := range releases(t) {
		t.Run(r.version, func(t *testing.T) {
			t.Parallel()
			k := startKonnectivity(t)
			s := newSite(t, r, 3, k.flag)
			s.join(t, direct)
			agentDies := outage{
				begin: func(*testing.T) { k.agent.kill() }, end: k.agent.start,
				reason: remoteerr.TunnelFailed, sparesAPI: true,
			}
			agentIsSilent := outage{
				begin: func(*testing.T) { k.agent.child.Signal(syscall.SIGSTOP) }, end: func(*testing.T) { k.agent.child.Signal(syscall.SIGCONT) },
				reason: remoteerr.Timeout, sparesAPI: true,
			}
			// The API server keeps trying the socket for longer than the pool waits.
			serverDies := outage{
				begin: func(*testing.T) { k.server.kill() }, end: k.server.start,
				reason: remoteerr.Timeout, sparesAPI: true,
			}
			s.play(t, []step{
				{"MainJob", doesTheMainJob},
				{"Rotation", followsRotations},
				{"KubeletsDie", s.kubeletsDie().survive},
				{"AgentDies", agentDies.survive},
				{"AgentIsSilent", agentIsSilent.survive},
				{"ServerDies", serverDies.survive},
			})
		})
	}
}

// kubeletsDie makes konnectivity report a refused connection, which must not be taken for etcd's.
func (s *site) kubeletsDie() outage {
	all := func(do func(*testutil.Kubelet)) func(*testing.T) {
		return func(*testing.T) {
			for _, n := range s.Nodes() {
				do(n.Kubelet)
			}
		}
	}
	return outage{begin: all((*testutil.Kubelet).Stop), end: all((*testutil.Kubelet).Start), reason: remoteerr.TunnelFailed, sparesAPI: true}
}
