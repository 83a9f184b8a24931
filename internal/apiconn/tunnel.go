package apiconn

import (
	"context"
	"errors"
	"net"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Tunnel opens a port-forward with the credentials that work now. ctx must have
// a deadline. The tunnel has a socket of its own, and outlives the session.
//
// A tunnel is a new connection to the API server, so its failure may be the
// first sign that the credentials are stale. The keeper is asked to find out,
// and if it comes up with others the tunnel is tried again.
func (c *Conn) Tunnel(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	for n := 1; ; n++ {
		h, err := c.Ready(ctx)
		if err != nil {
			return nil, err
		}
		login := h.Link.login.Load()
		conn, err := c.tunnelOn(ctx, h, login, pod, port)
		if err == nil {
			return conn, nil
		}
		failure, failed := remoteerr.Find(err)
		switch {
		case c.ctx.Err() != nil:
			return nil, c.Ended(c.ctx)
		case errors.Is(err, context.Canceled) && ctx.Err() == nil && n < maxAttempts:
			continue
		case errors.Is(err, context.Canceled) && ctx.Err() == nil:
			return nil, c.Errorf(remoteerr.Unreachable, "the connection was replaced again and again during a port-forward to %s", pod)
		case !failed:
			return nil, err
		case failure.Reason != remoteerr.TunnelFailed:
			c.pause(ctx, c.Verify())
		}
		same := c.Held() == h && h.Link.login.Load() == login
		if same || n == maxAttempts || ctx.Err() != nil {
			return nil, c.Blame(failure)
		}
	}
}

// tunnelOn dials once, and gives up if the session stops serving meanwhile.
func (c *Conn) tunnelOn(ctx context.Context, h *held, login *login, pod types.NamespacedName, port int) (net.Conn, error) {
	ctx, cancel := task.Until(ctx, h.Serving())
	defer cancel()
	// A silent API server and a silent kubelet look alike from here.
	slow := time.AfterFunc(c.cfg.DialTimeout/4, func() { c.Verify() })
	defer slow.Stop()
	return login.tunnels.Dial(ctx, pod, port)
}
