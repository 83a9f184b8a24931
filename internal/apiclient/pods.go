package apiclient

import (
	"context"
	"errors"
	"io"
	"net"
	"os"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// DialPod opens a tunnel for a caller. The tunnel is closed when the cluster ends or its kubeconfig is withdrawn.
func (c *Client) DialPod(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	if _, err := c.cluster.API(ctx); err != nil {
		return nil, err
	}
	allowed := c.cluster.UntilWithdrawn()
	ctx, cancel := c.cluster.Clock().WithTimeout(ctx, c.options.DialTimeout)
	defer cancel()
	opened, err := c.cluster.Tunnel(ctx, pod, port)
	if err != nil {
		return nil, err
	}
	conn := opened.Timed()
	stop := context.AfterFunc(allowed, func() { _ = conn.Close() })
	return &podConn{Conn: conn, scope: c.Scope, allowed: allowed, stop: stop, release: c.cluster.Hold()}, nil
}

// podConn is a tunnel whose failures are connection errors that name the cluster.
type podConn struct {
	net.Conn
	scope   rules.Scope
	allowed context.Context
	stop    func() bool
	release func()
}

func (p *podConn) Read(b []byte) (int, error) {
	n, err := p.Conn.Read(b)
	return n, p.explain(err)
}

func (p *podConn) Write(b []byte) (int, error) {
	n, err := p.Conn.Write(b)
	return n, p.explain(err)
}

func (p *podConn) Close() error {
	p.stop()
	p.release()
	return p.Conn.Close()
}

func (p *podConn) explain(err error) error {
	switch {
	case err == nil, errors.Is(err, os.ErrDeadlineExceeded):
		return err
	case p.allowed.Err() != nil:
		return cluster.Ended(p.allowed, p.scope)
	case errors.Is(err, io.EOF), errors.Is(err, net.ErrClosed):
		return err
	}
	failure := p.scope.Wrap(err)
	if errors.Is(err, stream.ErrRefused) {
		failure.Reason = remoteerr.Refused
	}
	return failure
}

// Exec runs a caller's command. Like a tunnel, its stream outlives the API
// connection, and ends when the cluster does or its kubeconfig is withdrawn.
func (c *Client) Exec(ctx context.Context, command stream.Command) error {
	if _, err := c.cluster.API(ctx); err != nil {
		return err
	}
	defer c.cluster.Hold()()
	allowed := c.cluster.UntilWithdrawn()
	clock := c.cluster.Clock()
	since := clock.Start()
	dialling, cancel := clock.WithTimeout(ctx, c.options.DialTimeout)
	defer cancel()
	session, err := c.cluster.PrepareExec(dialling, command)
	if err != nil {
		return err
	}

	running, stop := task.Until(ctx, allowed)
	defer stop()
	err = session.Run(running, stream.Limits{
		Clock: clock, Connect: c.options.DialTimeout - since.Elapsed(),
		Ping: c.options.ProbeInterval, Silence: 2*c.options.ProbeInterval + c.options.ProbeTimeout,
	})
	if errors.Is(err, context.Canceled) && !errors.Is(ctx.Err(), context.Canceled) && allowed.Err() != nil {
		ended := c.Scope.Wrap(cluster.Ended(allowed, c.Scope))
		ended.MaybeSent = true
		return ended
	}
	// Only an unwrapped connection error is about this cluster. A wrapped one has come from the caller's own stdin,
	// stdout or stderr, and is returned as it is.
	if failure, own := err.(*remoteerr.RemoteClusterConnectionError); own { //nolint:errorlint // See above.
		return c.Scope.Wrap(failure)
	}
	return err
}
