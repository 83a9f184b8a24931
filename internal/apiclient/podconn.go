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
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// DialPod opens a tunnel for a caller. It is closed when the cluster ends or its
// kubeconfig is withdrawn.
func (c *Client) DialPod(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	if _, err := c.API(ctx); err != nil {
		return nil, err
	}
	allowed := c.UntilWithdrawn()
	ctx, cancel := context.WithTimeout(ctx, c.DialTimeout)
	defer cancel()
	opened, err := c.Tunnel(ctx, pod, port)
	if err != nil {
		return nil, err
	}
	conn := opened.Timed()
	stop := context.AfterFunc(allowed, func() { _ = conn.Close() })
	return &podConn{Conn: conn, scope: c.Scope, allowed: allowed, stop: stop, release: c.Hold()}, nil
}

// podConn gives a tunnel's failures the cluster's name.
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
