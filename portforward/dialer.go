package portforward

import (
	"context"
	"fmt"
	"net"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/tunnel"
	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// ErrRefused matches, in [errors.Is], an error from a tunnel that works and
// whose far end reports that nothing listens on the pod's port.
var ErrRefused = tunnel.ErrRefused

// Dialer opens tunnels to the pods of one cluster. It is safe for concurrent
// use, and holds nothing that needs closing.
type Dialer struct{ tunnels tunnel.Dialer }

// New returns a Dialer for the API server that config describes. It honours
// the config's Dial, Proxy, TLS settings, path prefix, credentials, user agent,
// impersonation and WrapTransport. Timeout and rate limits do not apply.
//
// New does not change config and makes no connection. It reads only the
// certificate and token files that config names.
func New(config *rest.Config) (*Dialer, error) {
	upgrader, err := upgrade.New(config)
	if err != nil {
		return nil, fmt.Errorf("portforward: %w", err)
	}
	return &Dialer{tunnels: tunnel.Dialer{Dialer: upgrader}}, nil
}

// Dial opens a tunnel to a TCP port of a pod. The caller must close it.
//
// ctx bounds the dial, and has no effect on the connection once Dial has
// returned. If ctx is cancelled the error is ctx.Err(). If its deadline passes,
// the error has the reason Timeout and names the stage that stalled.
//
// The connection outlives a read or write deadline that passes. When the far
// end reports an error, Read and Write return it.
func (d *Dialer) Dial(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	conn, err := d.tunnels.Dial(ctx, pod, port)
	if err != nil {
		return nil, err
	}
	return conn.Timed(), nil
}
