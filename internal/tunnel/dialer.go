// Package tunnel is a port-forward: the bytes to and from a pod's port, over
// WebSocket or SPDY. Package portforward is its public face, and explains its errors.
package tunnel

import (
	"context"
	"fmt"
	"io"
	"math"
	"strconv"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// Dialer opens tunnels to the pods of one cluster. It is safe for concurrent use.
type Dialer struct {
	*upgrade.Dialer
	preferSPDY atomic.Bool
}

// Dial opens a tunnel, which the caller must close. ctx bounds only the dial.
func (d *Dialer) Dial(ctx context.Context, pod types.NamespacedName, port int) (*Conn, error) {
	return d.DialThrough(ctx, d.Dialer, pod, port)
}

// DialThrough is Dial with other credentials for the same server.
func (d *Dialer) DialThrough(ctx context.Context, upgrader *upgrade.Dialer, pod types.NamespacedName, port int) (*Conn, error) {
	to := podAddr{pod: pod, port: port}
	if err := to.validate(); err != nil {
		return nil, err
	}

	var first, second upgrade.Protocol[stream] = webSocketProtocol{port}, spdyProtocol{port}
	spdyFirst := d.preferSPDY.Load()
	if spdyFirst {
		first, second = second, first
	}
	socket, s, err := upgrade.Try(ctx, upgrader, first, to.target())
	if upgrade.Declined(err) {
		firstErr := err
		socket, s, err = upgrade.Try(ctx, upgrader, second, to.target())
		if err == nil {
			d.preferSPDY.Store(!spdyFirst)
		} else if upgrade.Declined(err) {
			err = upgrade.BothDeclined(firstErr, err)
		}
	}
	if err != nil {
		return nil, upgrader.Explain(ctx, to.target(), err)
	}
	return newConn(socket, s, to), nil
}

// stream carries a tunnel's bytes. All its methods block until they are done or
// the socket is closed.
type stream interface {
	upgrade.Stream
	// next returns the next piece of the pod's bytes, once the one before is used
	// up. Its error is why they have ended: io.EOF, a farEndError, or the socket's.
	next() (io.Reader, error)
	// send sends at most chunkSize bytes. Calls must not overlap.
	send(p []byte) error
	// Wait returns when no answer to a ping is being sent. Call it after next has failed.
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
