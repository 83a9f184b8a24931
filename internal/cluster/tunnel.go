package cluster

import (
	"context"
	"errors"
	"net"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Tunnel opens a port-forward with the credentials that work now. ctx must have
// a deadline. The tunnel has a socket of its own, and outlives the API connection.
func (c *Cluster) Tunnel(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	return c.tunnel(ctx, pod, port, func() {})
}

// tunnel calls progress when it has an API server that answers, and again when it is open.
func (c *Cluster) tunnel(ctx context.Context, pod types.NamespacedName, port int, progress func()) (net.Conn, error) {
	for n := 1; ; n++ {
		l, err := c.API(ctx)
		if err != nil {
			return nil, err
		}
		progress()
		tunnel, err := l.tunnel(ctx, pod, port)
		failure, failed := remoteerr.Find(err)
		switch {
		case err == nil:
			progress()
			return tunnel, nil
		case !c.Alive():
			return nil, Ended(c.life.ctx, l.Scope)
		case errors.Is(err, context.Canceled) && ctx.Err() == nil:
			failure = l.Scope.Errorf(remoteerr.Unreachable, "the connection was replaced again and again during a port-forward to %s", pod)
		case !failed:
			return nil, err
		}

		attempt := state.TunnelAttempt{Attempt: state.Attempt{Number: n, Superseded: l.Conn.Superseded()}, Reason: failure.Reason}
		next := attempt.Next()
		repeat := next == state.Repeat
		if next == state.RepeatIfTrialSupersedes {
			repeat = l.Trial(ctx) == state.Superseded
		}
		if !repeat || ctx.Err() != nil {
			return nil, l.Scope.Wrap(failure)
		}
	}
}

// tunnel searches once, and gives up if the connection ceases to serve meanwhile.
func (l *Link) tunnel(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	ctx, cancel := task.Until(ctx, l.Conn.Serving())
	defer cancel()
	slow := time.AfterFunc(l.cluster.SlowTunnel(), func() { l.Send(state.TrialRequested{Use: l.Use}) })
	defer slow.Stop()
	return searcher[net.Conn]{
		slots:   l.cluster.Slots,
		try:     func(ctx context.Context, _ int) (net.Conn, error) { return l.Conn.API.Tunnel(ctx, pod, port) },
		discard: func(tunnel net.Conn) { _ = tunnel.Close() },
	}.run(ctx, l.cluster.TunnelSearch())
}
