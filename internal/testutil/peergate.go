package testutil

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"sync"
)

// A peerGate listens at a member's peer URL. It ends TLS, learns from the certificate which member has dialled, and
// passes the connection through a relay for that member alone. So a fault can strike one pair of members.
type peerGate struct {
	member   *Member
	behind   *port // where the member itself listens, with no TLS
	listener net.Listener
	cancel   context.CancelFunc
	wg       sync.WaitGroup

	mu     sync.Mutex
	relays map[*Member]*Relay // by the member that dials
}

func newPeerGate(m *Member) (*peerGate, error) {
	pair, err := m.etcd.privateCA.Server()
	if err != nil {
		return nil, err
	}
	config := &tls.Config{Certificates: []tls.Certificate{pair.TLS()}, ClientCAs: m.etcd.privateCA.Pool(), ClientAuth: tls.RequireAndVerifyClientCert}
	g := &peerGate{member: m, relays: map[*Member]*Relay{}}
	if g.behind, err = reservePort(); err != nil {
		return nil, err
	}
	if g.listener, err = m.peer.listen(); err != nil {
		g.behind.release()
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	g.cancel = cancel
	g.wg.Go(func() {
		for {
			conn, err := g.listener.Accept()
			if err != nil {
				return
			}
			g.wg.Go(func() {
				if !g.admit(ctx, tls.Server(conn, config)) {
					_ = conn.Close()
				}
			})
		}
	})
	return g, nil
}

// admit reports whether a relay has taken the connection.
func (g *peerGate) admit(ctx context.Context, conn *tls.Conn) bool {
	if !g.member.Running() || conn.HandshakeContext(ctx) != nil {
		return false
	}
	node, members := conn.ConnectionState().PeerCertificates[0].Subject.CommonName, g.member.etcd.Members()
	i := slices.IndexFunc(members, func(m *Member) bool { return m.Node == node })
	if i < 0 {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	from := members[i]
	if g.relays[from] == nil {
		g.relays[from] = newPortlessRelay(g.behind.addr())
		g.strike(from)
	}
	g.relays[from].carry(conn)
	return true
}

// strike gives a member's relay the faults of both its ends. The caller must hold g.mu.
func (g *peerGate) strike(from *Member) {
	here, there := g.member.currentFaults(), from.currentFaults()
	g.relays[from].Delay(max(here.delay, there.delay))
	if here.side != there.side {
		g.relays[from].Freeze()
	}
}

func (g *peerGate) applyFaults() { g.eachRelay(func(from *Member, _ *Relay) { g.strike(from) }) }

func (g *peerGate) heal() { g.eachRelay(func(_ *Member, r *Relay) { r.Heal() }) }

func (g *peerGate) eachRelay(do func(from *Member, r *Relay)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for from, r := range g.relays {
		do(from, r)
	}
}

func (g *peerGate) close() {
	g.cancel()
	_ = g.listener.Close()
	g.wg.Wait()
	g.eachRelay(func(_ *Member, r *Relay) { r.Close() })
	g.behind.release()
}
