package apiconn

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

var errConnectionClosed = errors.New("the connection has closed")

// DialFunc opens a socket.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// sockets tracks what an http.Transport dials, which it cannot close by itself.
// Once the last socket has gone it dials no other. Reconnecting is left to the
// state machine, so that callers share one dial and the server's identity is
// checked.
type sockets struct {
	dial     DialFunc
	timeout  time.Duration
	usable   context.Context
	end      context.CancelFunc
	lastRead task.Stamp

	mu       sync.Mutex
	open     map[*socket]struct{}
	dialling int
	// serverCloses is set once the server has shown that it closes a socket
	// after each response. Having none is then normal.
	serverCloses bool
}

func newSockets(dial DialFunc, timeout time.Duration) *sockets {
	s := &sockets{dial: dial, timeout: timeout, open: map[*socket]struct{}{}}
	s.usable, s.end = context.WithCancel(context.Background())
	return s
}

// Usable returns a context that ends when the last socket has closed. Calls in
// flight then fail by themselves, each with its own cause.
func (s *sockets) Usable() context.Context { return s.usable }

// LastRead is when any socket last received a byte.
func (s *sockets) LastRead() time.Time { return s.lastRead.Time() }

func (s *sockets) dialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if err := s.beginDial(); err != nil {
		return nil, err
	}
	// The transport lets a dial outlive the request that set it off.
	ctx, cancel := task.Until(ctx, s.usable)
	defer cancel()
	ctx, cancel = context.WithTimeout(ctx, s.timeout)
	defer cancel()
	conn, err := s.dial(ctx, network, address)
	if err != nil {
		s.endDial(nil)
		return nil, err
	}
	tracked := &socket{Conn: conn, owner: s}
	s.endDial(tracked)
	if s.usable.Err() != nil {
		_ = tracked.Close()
		return nil, errConnectionClosed
	}
	return tracked, nil
}

func (s *sockets) beginDial() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.usable.Err() != nil {
		return errConnectionClosed
	}
	s.dialling++
	return nil
}

// endDial gets nil for a dial that has failed.
func (s *sockets) endDial(opened *socket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dialling--
	if opened != nil {
		s.open[opened] = struct{}{}
	}
	s.endIfEmpty()
}

// endIfEmpty needs s.mu.
func (s *sockets) endIfEmpty() {
	if len(s.open)+s.dialling == 0 && !s.serverCloses {
		s.end()
	}
}

func (s *sockets) expectCloses() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serverCloses = true
}

func (s *sockets) closeAll() {
	s.mu.Lock()
	s.end()
	open := slices.Collect(maps.Keys(s.open))
	s.mu.Unlock()
	for _, socket := range open {
		_ = socket.Close()
	}
}

type socket struct {
	net.Conn
	owner *sockets
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.owner.lastRead.Touch()
	}
	return n, err
}

func (s *socket) Close() error {
	s.owner.mu.Lock()
	delete(s.owner.open, s)
	s.owner.endIfEmpty()
	s.owner.mu.Unlock()
	return s.Conn.Close()
}
