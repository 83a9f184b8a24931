package apiclient

import (
	"context"
	"errors"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Exec runs a caller's command. Like a tunnel, its stream outlives the API
// connection, and ends when the cluster does or its kubeconfig is withdrawn.
func (c *Client) Exec(ctx context.Context, command stream.Command) error {
	if _, err := c.API(ctx); err != nil {
		return err
	}
	defer c.Hold()()
	allowed := c.UntilWithdrawn()
	limits := stream.Limits{Connected: time.Now().Add(c.DialTimeout), Ping: c.ProbeInterval, Silence: 2*c.ProbeInterval + c.ProbeTimeout}
	dialling, cancel := context.WithDeadline(ctx, limits.Connected)
	defer cancel()
	session, err := c.PrepareExec(dialling, command)
	if err != nil {
		return err
	}

	running, stop := task.Until(ctx, allowed)
	defer stop()
	err = session.Run(running, limits)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil && allowed.Err() != nil {
		ended := c.Scope.Wrap(cluster.Ended(allowed, c.Scope))
		ended.MaybeSent = true
		return ended
	}
	if failure, own := err.(*remoteerr.RemoteClusterConnectionError); own { //nolint:errorlint // A wrapped one is from the caller's streams.
		return c.Scope.Wrap(failure)
	}
	return err
}
