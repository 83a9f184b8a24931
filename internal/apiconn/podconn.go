package apiconn

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// DialPod opens a tunnel for a caller. It is closed when the Conn ends or its
// credentials are withdrawn.
func (c *Conn) DialPod(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	if _, err := c.Ready(ctx); err != nil {
		return nil, err
	}
	c.mu.Lock()
	grant := c.grant
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, c.cfg.DialTimeout)
	defer cancel()
	conn, err := c.Tunnel(ctx, pod, port)
	if err != nil {
		return nil, err
	}
	c.streams.Add(1)
	stop := context.AfterFunc(grant, func() { _ = conn.Close() })
	return &podConn{Conn: conn, owner: c, grant: grant, release: sync.OnceFunc(func() {
		stop()
		c.streams.Add(-1)
	})}, nil
}

// podConn gives a tunnel's failures the cluster's name.
type podConn struct {
	net.Conn
	owner   *Conn
	grant   context.Context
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
	p.release()
	return p.Conn.Close()
}

func (p *podConn) explain(err error) error {
	switch {
	case err == nil, errors.Is(err, os.ErrDeadlineExceeded):
		return err
	case p.grant.Err() != nil:
		return p.owner.Ended(p.grant)
	case errors.Is(err, io.EOF), errors.Is(err, net.ErrClosed):
		return err
	}
	failure := p.owner.Blame(err)
	if errors.Is(err, portforward.ErrRefused) {
		failure.Reason = remoteerr.Refused
	}
	return failure
}
