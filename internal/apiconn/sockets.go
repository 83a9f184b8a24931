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

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

var errSessionOver = errors.New("the connection has closed")

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// sockets tracks what an http.Transport dials, which it cannot close by itself.
// Once the last socket has gone it dials no other: reconnecting is the keeper's
// job, so that callers share one dial and the server's identity is checked.
type sockets struct {
	dial     dialFunc
	timeout  time.Duration
	lost     func(error)
	ctx      context.Context
	end      context.CancelFunc
	lastRead task.Stamp
	// disposable is set once the server has shown that it closes sockets after
	// a response. Having none is then normal.
	disposable atomic.Bool

	mu      sync.Mutex
	open    map[*socket]struct{}
	dialing int
}

func newSockets(dial dialFunc, timeout time.Duration, lost func(error)) *sockets {
	s := &sockets{dial: dial, timeout: timeout, lost: lost, open: map[*socket]struct{}{}}
	s.ctx, s.end = context.WithCancel(context.Background())
	return s
}

func (s *sockets) dialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if !s.change(func() { s.dialing++ }) {
		return nil, errSessionOver
	}
	// The transport lets a dial outlive the request that set it off.
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	conn, err := s.dial(ctx, network, address)
	if err != nil {
		s.change(func() { s.dialing-- })
		return nil, err
	}
	tracked := &socket{Conn: conn, owner: s}
	if !s.change(func() { s.dialing--; s.open[tracked] = struct{}{} }) {
		_ = conn.Close()
		return nil, errSessionOver
	}
	return tracked, nil
}

// change applies edit under the lock and reports true, unless the session is over.
func (s *sockets) change(edit func()) bool {
	s.mu.Lock()
	if s.ctx.Err() != nil {
		s.mu.Unlock()
		return false
	}
	edit()
	over := len(s.open)+s.dialing == 0 && !s.disposable.Load()
	if over {
		s.end()
	}
	s.mu.Unlock()
	if over {
		// Calls in flight fail by themselves, each with its own cause.
		s.lost(keeper.ErrDraining)
	}
	return true
}

// LastRead is when any socket last received a byte.
func (s *sockets) LastRead() time.Time { return s.lastRead.Time() }

func (s *sockets) closeAll() {
	s.mu.Lock()
	s.end()
	open := slices.Collect(maps.Keys(s.open))
	s.open = nil
	s.mu.Unlock()
	for _, socket := range open {
		_ = socket.Conn.Close()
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
	s.owner.change(func() { delete(s.owner.open, s) })
	return s.Conn.Close()
}
