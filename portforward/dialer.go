package portforward

import (
	"context"
	"fmt"
	"io"
	"math"
	"net"
	"strconv"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// Dialer opens tunnels to the pods of one cluster. It is safe for concurrent
// use, and holds nothing that needs closing.
type Dialer struct {
	upgrader   *upgrade.Dialer
	preferSPDY atomic.Bool
}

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
	return &Dialer{upgrader: upgrader}, nil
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
	to := podAddr{pod: pod, port: port}
	if err := to.validate(); err != nil {
		return nil, err
	}

	var first, second upgrade.Protocol[stream] = webSocketProtocol{port}, spdyProtocol{port}
	spdyFirst := d.preferSPDY.Load()
	if spdyFirst {
		first, second = second, first
	}
	socket, s, err := upgrade.Try(ctx, d.upgrader, first, to.target())
	if upgrade.Declined(err) {
		firstErr := err
		socket, s, err = upgrade.Try(ctx, d.upgrader, second, to.target())
		if err == nil {
			d.preferSPDY.Store(!spdyFirst)
		} else if upgrade.Declined(err) {
			err = upgrade.BothDeclined(firstErr, err)
		}
	}
	if err != nil {
		return nil, d.upgrader.Explain(ctx, to.target(), err)
	}
	return newConn(socket, s, to), nil
}

// stream carries a tunnel's bytes. All its methods block until they are done or
// the socket is closed.
type stream interface {
	upgrade.Stream
	// receive copies the pod's bytes to w, and returns why they ended: io.EOF,
	// a farEndError, or a failure of the socket or of w.
	receive(w io.Writer) error
	// send sends at most chunkSize bytes. Calls must not overlap.
	send(p []byte) error
	// Wait returns when no answer to a ping is being sent. Call it after receive.
	Wait()
}

// podAddr is the far end of a tunnel.
type podAddr struct {
	pod  types.NamespacedName
	port int
}

const network = "portforward"

func (podAddr) Network() string  { return network }
func (a podAddr) String() string { return a.pod.String() + ":" + strconv.Itoa(a.port) }

func (a podAddr) target() upgrade.Target {
	return upgrade.Target{Pod: a.pod, Subresource: "portforward", What: "port-forward to " + a.String()}
}

func (a podAddr) validate() error {
	if err := upgrade.CheckPod(a.pod); err != nil {
		return fmt.Errorf("portforward: %w", err)
	}
	if a.port < 1 || a.port > math.MaxUint16 {
		return fmt.Errorf("portforward: invalid port %d: it must be from 1 to 65535", a.port)
	}
	return nil
}
