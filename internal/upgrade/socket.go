package upgrade

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
)

// Socket leads to the API server, and has carried no request yet. Opening one
// before the pod is known saves its upgrade two round trips.
type Socket struct {
	raw   net.Conn // under TLS
	conn  net.Conn
	way   route
	taken atomic.Bool
}

// Connect opens a Socket. The caller must close it, or offer it.
func (d *Dialer) Connect(ctx context.Context) (*Socket, error) {
	way, err := d.connector.routeOf(&http.Request{URL: d.server})
	if err != nil {
		return nil, err
	}
	return d.connector.connect(ctx, way, func(string) {}, func(net.Conn) error { return nil })
}

// Close sends no TLS alert, which could block.
func (s *Socket) Close() error { return s.raw.Close() }

type socketKey struct{}

// Offer has the first upgrade under the context use the socket, unless a wrapper
// sends it elsewhere. done closes the socket if none has.
func (s *Socket) Offer(ctx context.Context) (_ context.Context, done func()) {
	return context.WithValue(ctx, socketKey{}, s), func() {
		if s.take() {
			_ = s.Close()
		}
	}
}

func (s *Socket) take() bool { return !s.taken.Swap(true) }

// takeSocket returns nil unless one along that way is on offer.
func takeSocket(ctx context.Context, way route) *Socket {
	s, offered := ctx.Value(socketKey{}).(*Socket)
	if offered && s.way.equal(way) && s.take() {
		return s
	}
	return nil
}
