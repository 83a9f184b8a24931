package apiconn

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

var errConnectionClosed = errors.New("the connection has closed")

// wires tracks the raw network connections, each called a wire, that lie under the TLS and HTTP of a Conn's sockets.
// Once the last wire has gone, wires refuses to dial. Reconnecting is left to the state machine, so that callers share
// one dial.
type wires struct {
	dial     task.DialFunc
	usable   context.Context
	end      context.CancelFunc
	lastRead task.Stamp
	// heard is set once any wire has received a byte, even of a handshake.
	heard atomic.Bool

	mu sync.Mutex
	// open holds the wires that are not closed yet, and says whether each still works.
	open     map[*wire]bool
	dialling int
	// serverCloses is set once the server has shown that it closes a socket after each response. It is then normal to
	// have no open socket.
	serverCloses bool
}

func newWires(dial task.DialFunc) *wires {
	w := &wires{dial: dial, open: map[*wire]bool{}}
	w.usable, w.end = context.WithCancel(context.Background())
	return w
}

// Usable returns a context that ends when the connection can take no new requests, as when its last socket has closed.
// That does not cancel the calls in flight: if they fail, each has its own error.
func (w *wires) Usable() context.Context { return w.usable }

// LastRead is when a socket last received a byte, counting from each socket's first response. What comes before that
// says nothing about the server: a proxy or a gateway completes handshakes by itself, even if its backend is silent.
func (w *wires) LastRead() time.Time { return w.lastRead.Time() }

func (w *wires) dialWire(ctx context.Context, network, address string) (*wire, error) {
	if err := w.beginDial(); err != nil {
		return nil, err
	}
	conn, err := w.dial(ctx, network, address)
	if err != nil {
		w.endDial(nil)
		return nil, err
	}
	tracked := &wire{Conn: conn, owner: w}
	w.endDial(tracked)
	if w.usable.Err() != nil {
		_ = tracked.Close()
		return nil, errConnectionClosed
	}
	return tracked, nil
}

func (w *wires) beginDial() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.usable.Err() != nil {
		return errConnectionClosed
	}
	w.dialling++
	return nil
}

// endDial records the end of a dial. opened is nil if the dial failed.
func (w *wires) endDial(opened *wire) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dialling--
	if opened != nil {
		w.open[opened] = true
	}
	w.endIfEmpty()
}

// endIfEmpty ends w.usable if no wire works or is being dialled, unless serverCloses is set. w.mu must be held.
func (w *wires) endIfEmpty() {
	for _, works := range w.open {
		if works {
			return
		}
	}
	if w.dialling == 0 && !w.serverCloses {
		w.end()
	}
}

func (w *wires) expectCloses() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.serverCloses = true
}

// Close closes all sockets, without waiting for the server.
func (w *wires) Close() {
	w.mu.Lock()
	w.end()
	open := slices.Collect(maps.Keys(w.open))
	w.mu.Unlock()
	for _, conn := range open {
		_ = conn.Close()
	}
}

type wire struct {
	net.Conn
	owner *wires
	// answered is set once the wire has carried a response.
	answered atomic.Bool
}

// noteResponse records that a response has begun on the wire.
func (w *wire) noteResponse() {
	w.answered.Store(true)
	w.owner.lastRead.Touch()
}

func (w *wire) Read(p []byte) (int, error) {
	n, err := w.Conn.Read(p)
	if n > 0 {
		w.owner.heard.Store(true)
		if w.answered.Load() {
			w.owner.lastRead.Touch()
		}
	}
	return n, err
}

func (w *wire) Close() error {
	w.owner.mu.Lock()
	delete(w.owner.open, w)
	w.owner.endIfEmpty()
	w.owner.mu.Unlock()
	return w.Conn.Close()
}

// writeOff marks the wire as no longer working. Unlike Close, it cannot block.
func (w *wire) writeOff() {
	w.owner.mu.Lock()
	defer w.owner.mu.Unlock()
	if w.owner.open[w] {
		w.owner.open[w] = false
		w.owner.endIfEmpty()
	}
}
