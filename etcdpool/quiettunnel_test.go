package etcdpool_test

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// countingConn counts the writes to a socket, which is what a load balancer's idle timeout goes by.
type countingConn struct {
	net.Conn
	writes atomic.Int32
}

func (c *countingConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

func TestAQuietTunnelSendsPings(t *testing.T) {
	t.Parallel()
	for name, spdy := range map[string]bool{"WebSocket": false, "SPDY": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var latest atomic.Pointer[countingConn]
			f := newFixture(t, members(1), func(o *etcdpool.Options) {
				o.Profile.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
					conn, err := new(net.Dialer).DialContext(ctx, network, address)
					if err != nil {
						return nil, err
					}
					counted := &countingConn{Conn: conn}
					latest.Store(counted)
					return counted, nil
				}
			})
			echo := testutil.Listen(t)
			defer func() { _ = echo.Close() }()
			go func() {
				if conn, err := echo.Accept(); err == nil {
					_, _ = io.Copy(conn, conn)
					_ = conn.Close()
				}
			}()
			f.Node(0).Kubelet.RefuseWebSocket(spdy)
			f.Node(0).Kubelet.Route(f.Node(0).Pod, 7, echo.Addr().String())
			tunnel := testutil.Must(f.pool.DialPod(t.Context(), f.Key, f.pod(0), 7))
			defer func() { _ = tunnel.Close() }()

			socket, opened := latest.Load(), time.Now()
			before := socket.writes.Load()
			testutil.EventuallyEqual(t, "there have been two pings", func() bool { return socket.writes.Load() >= before+2 }, true)
			if time.Since(opened) < 9*time.Second {
				t.Errorf("there were two writes within %v: the answer to a ping may have been answered", time.Since(opened))
			}
			testutil.Must(io.WriteString(tunnel, "x"))
			got := make([]byte, 2)
			wantEqual(t, "the echo", string(got[:testutil.Must(tunnel.Read(got))]), "x")
		})
	}
}
