package cluster

import (
	"context"
	"errors"
	"io"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Tunnel opens a port-forward with the credentials that work now. ctx must have
// a time limit. The tunnel has a socket of its own, and outlives the API connection.
func (c *Cluster) Tunnel(ctx context.Context, pod types.NamespacedName, port int) (*stream.Tunnel, error) {
	return c.tunnel(ctx, podPort{pod, port}, c.API, func() {})
}

// tunnel opens a port-forward. It calls progress once it has the API server's link, and again when the tunnel is open.
func (c *Cluster) tunnel(ctx context.Context, to podPort, api linkSource, progress func()) (*stream.Tunnel, error) {
	return open(ctx, c, "a port-forward to "+to.pod.String(), api, progress, func(ctx context.Context, conn *Connection) (*stream.Tunnel, error) {
		return conn.tunnel(ctx, to)
	})
}

// PrepareExec is like Tunnel, but opens the stream for a command. The command has not started when it returns.
func (c *Cluster) PrepareExec(ctx context.Context, command stream.Command) (*stream.Session, error) {
	return open(ctx, c, "an exec in "+command.Pod.String(), c.API, func() {}, func(ctx context.Context, conn *Connection) (*stream.Session, error) {
		return conn.API.Streams().PrepareExec(ctx, command)
	})
}

// A linkSource gives the API server's link, as [Cluster.API] does.
type linkSource func(context.Context) (*Link, error)

// A dialer opens a stream to a pod. It may be called several times, and concurrently.
type dialer[T io.Closer] func(context.Context, *Connection) (T, error)

func open[T io.Closer](ctx context.Context, c *Cluster, what string, api linkSource, progress func(), dial dialer[T]) (none T, _ error) {
	for n := 1; ; n++ {
		l, err := api(ctx)
		if err != nil {
			return none, err
		}
		progress()
		opened, err := dial.search(ctx, l)
		failure, failed := remoteerr.Find(err)
		switch {
		case err == nil:
			progress()
			return opened, nil
		case !c.Alive():
			return none, Ended(c.life.ctx, l.Scope)
		case errors.Is(err, context.Canceled) && ctx.Err() != nil:
			// The connection may have stopped serving just before ctx ran out of time, so only ctx shows who cancelled.
			return none, GaveUp(ctx, l.Scope, what)
		case errors.Is(err, context.Canceled):
			failure = l.Scope.Errorf(remoteerr.Unreachable, "the connection was replaced again and again during %s", what)
		case !failed:
			return none, err
		}

		attempt := rules.TunnelAttempt{Attempt: rules.Attempt{Number: n, Superseded: l.Conn.Superseded()}, Reason: failure.Reason}
		next := attempt.Next()
		repeat := next == rules.Repeat
		if next == rules.RepeatIfTrialSupersedes {
			repeat = l.Trial(ctx) == rules.Superseded
		}
		if !repeat || ctx.Err() != nil {
			return none, l.Scope.Wrap(failure)
		}
	}
}

// search opens a stream on l's connection, in one or more attempts. It gives up if the connection stops serving.
func (dial dialer[T]) search(ctx context.Context, l *Link) (T, error) {
	ctx, cancel := task.Until(ctx, l.Conn.Serving())
	defer cancel()
	slow := l.Clock().AfterFunc(l.cluster.settings.SlowTunnel(), func() { l.Send(state.TrialRequested{Use: l.Use}) })
	defer slow.Stop()
	return searcher[T]{
		slots:   l.cluster.settings.Slots,
		try:     func(ctx context.Context, _ int) (T, error) { return dial(ctx, l.Conn) },
		discard: func(opened T) { _ = opened.Close() },
	}.run(ctx, l.cluster.settings.BalancerSearch())
}
