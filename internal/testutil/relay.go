package testutil

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"
)

// A Relay is a TCP proxy on loopback that counts connections and breaks them on
// request. Its switches add up, and stay until [Relay.Heal]. A connection whose
// target cannot be dialled is reset.
type Relay struct {
	port *port
	wg   sync.WaitGroup

	// listenMu orders the opening and closing of the listener.
	listenMu sync.Mutex
	listener net.Listener
	accepts  sync.WaitGroup
	refusing bool // by Refuse
	down     bool // by the server behind, while it is stopped; Heal leaves it
	closed   bool

	mu       sync.Mutex
	target   func() string // called once for each connection, under mu
	faults   faults
	links    map[*link]struct{}
	accepted int
	changed  chan struct{} // closed and replaced when frozen links may go on
}

type faults struct {
	delay, setup time.Duration
	rate         int
	freezeNew    bool
	dropReplies  bool
}

// NewRelay starts a relay to target, a host and port.
func NewRelay(target string) (*Relay, error) {
	p, err := reservePort()
	if err != nil {
		return nil, err
	}
	r := newPortlessRelay(target)
	r.port = p
	r.SetDown(false)
	return r, nil
}

// newPortlessRelay returns a relay that never listens, and gets its connections through carry.
func newPortlessRelay(target string) *Relay {
	return &Relay{down: true, target: func() string { return target }, links: map[*link]struct{}{}, changed: make(chan struct{})}
}

// Addr returns the relay's host and port, which never change.
func (r *Relay) Addr() string { return r.port.addr() }

// URL returns Addr as an https URL.
func (r *Relay) URL() string { return "https://" + r.Addr() }

// Accepted returns how many connections the relay has ever accepted.
func (r *Relay) Accepted() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.accepted
}

// Open returns how many connections, frozen ones included, have been neither
// closed by their client nor cut.
func (r *Relay) Open() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := 0
	for l := range r.links {
		if !l.hungUp.Load() && l.ctx.Err() == nil {
			n++
		}
	}
	return n
}

// Delay adds latency to each direction of all connections, so a round trip takes
// twice oneWay. Data in flight overlaps, and a new connection spends its first
// round trip on TCP's handshake, as on a real link.
func (r *Relay) Delay(oneWay time.Duration) { r.set(func() { r.faults.delay = oneWay }) }

// DelaySetup makes each new connection wait for d before it reaches the target.
func (r *Relay) DelaySetup(d time.Duration) { r.set(func() { r.faults.setup = d }) }

// Throttle limits each direction of each connection. Zero lifts the limit.
func (r *Relay) Throttle(bytesPerSecond int) { r.set(func() { r.faults.rate = bytesPerSecond }) }

// DropReplies discards all that the target sends, while requests still reach it.
// A TLS connection that has lost data is broken for good, so Cut it afterwards.
func (r *Relay) DropReplies() { r.set(func() { r.faults.dropReplies = true }) }

// Retarget sends new connections to target. Existing ones stay where they are.
func (r *Relay) Retarget(target string) { r.set(func() { r.target = func() string { return target } }) }

// FreezeExisting holds back all data, and the news of a close, on the connections
// that exist now. New connections work.
func (r *Relay) FreezeExisting() { r.set(r.freezeLinks) }

// Freeze is FreezeExisting, and also accepts new connections and stays silent.
func (r *Relay) Freeze() {
	r.set(func() {
		r.faults.freezeNew = true
		r.freezeLinks()
	})
}

func (r *Relay) freezeLinks() {
	for l := range r.links {
		l.frozen = true
	}
}

// Refuse makes new connections fail with ECONNREFUSED. Existing ones live on,
// and the port stays reserved.
func (r *Relay) Refuse() { r.admit(func() { r.refusing = true }) }

// Cut closes the connections that exist now. For an outage, call Refuse first.
func (r *Relay) Cut() {
	var links []*link
	r.set(func() {
		for l := range r.links {
			links = append(links, l)
		}
	})
	for _, l := range links {
		l.cut()
	}
}

// Heal turns every switch off, delays included, and delivers what frozen
// connections held back. It keeps the target and the counts.
func (r *Relay) Heal() {
	r.set(func() {
		r.faults = faults{}
		for l := range r.links {
			l.frozen = false
		}
		close(r.changed)
		r.changed = make(chan struct{})
	})
	r.admit(func() { r.refusing = false })
}

// Close cuts all connections, waits for the relay's goroutines and frees its
// port. It may be called again.
func (r *Relay) Close() {
	r.admit(func() { r.closed = true })
	r.Cut()
	r.wg.Wait()
	r.port.release()
}

// SetDown makes the relay look like the port of a stopped, or restarted, server.
func (r *Relay) SetDown(down bool) {
	r.admit(func() { r.down = down })
	if down {
		r.Cut()
	}
}

func (r *Relay) set(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

// admit applies change and then opens or closes the listener to match.
func (r *Relay) admit(change func()) {
	r.listenMu.Lock()
	defer r.listenMu.Unlock()
	change()
	switch want := !r.refusing && !r.down && !r.closed; {
	case want && r.listener == nil:
		l, err := r.port.listen()
		if err != nil {
			panic(fmt.Sprintf("testutil: another program has taken the reserved port %s: %v", r.Addr(), err))
		}
		r.listener = l
		r.accepts.Go(func() { r.accept(l) })
	case !want && r.listener != nil:
		_ = r.listener.Close()
		r.listener = nil
		// Once accept has returned, a Cut that follows misses no connection.
		r.accepts.Wait()
	}
}

func (r *Relay) accept(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		r.carry(client)
	}
}

// carry relays a connection in the background. It must not be called once Close has closed the listener.
func (r *Relay) carry(client net.Conn) {
	l := &link{relay: r, client: client}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	r.set(func() {
		l.frozen, l.target, l.setup = r.faults.freezeNew, r.target(), r.faults.setup
		l.established = time.Now().Add(2 * r.faults.delay)
		r.links[l] = struct{}{}
		r.accepted++
	})
	r.wg.Go(func() {
		l.run()
		r.set(func() { delete(r.links, l) })
	})
}
