package etcdconn

import (
	"context"
	"crypto/tls"
	"fmt"

	"github.com/goetcdpool/go-etcdpool/internal/hint"
)

// Resume fills in the outcome of an attempt at resuming a TLS session with the member. It uses a connection of its own,
// and closes it. The connections that serve never resume, since etcd would skip some checks of their certificates.
func (c *Conn) Resume(ctx context.Context, r *hint.Resumption) error {
	if c.endpoint.Plain {
		return nil
	}
	extra, err := c.DialAgain(ctx) // Its greeting also reads the ticket, which the server sends after the handshake.
	if err != nil {
		return err
	}
	defer extra.Close()
	r.Member, r.Listener = extra.greeted.member, fmt.Sprint(c.endpoint.Pod, c.endpoint.Port, c.endpoint.Address)
	if conn, secure := extra.Conn.(*tls.Conn); secure {
		r.Resumed = conn.ConnectionState().DidResume
	}
	return nil
}
