package portforward_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestTunnelsKeepTheContractOfNetConn(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
			runtime, inPod := net.Pipe()
			s := serve(t, only(protocol, podFunc(func(stream io.ReadWriteCloser) error {
				go func() {
					_, _ = io.Copy(runtime, stream)
					_ = runtime.Close()
					_, _ = io.Copy(io.Discard, stream)
				}()
				_, _ = io.Copy(stream, runtime)
				return nil
			})))
			conn, err := newDialer(t, s.config).Dial(t.Context(), pod, port)
			return conn, inPod, func() {
				_ = conn.Close()
				_ = inPod.Close()
			}, err
		})
	})
}

func TestLargeTransfersCrossBothWaysAtOnce(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		conn := tunnelTo(t, protocol, echo)
		sent, got := make([]byte, 8<<20+1), make([]byte, 8<<20+1)
		_, _ = rand.Read(sent)
		written := make(chan error, 1)
		go func() {
			_, err := conn.Write(sent)
			written <- err
		}()
		_, err := io.ReadFull(conn, got)
		if err := errors.Join(err, <-written); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("the echo differs; error = %v", err)
		}
	})
}

func TestThePodsLastBytesComeBeforeItsEnd(t *testing.T) {
	last := bytes.Repeat([]byte("0123456789"), 100_000)
	for _, tc := range []struct {
		name    string
		end     error
		refused bool
	}{
		{"orderly", nil, false},
		{"runtime error", errors.New("network namespace is gone"), false},
		{"refused", errors.New("dial tcp4 127.0.0.1:2379: connect: connection refused"), true},
		{"refused on Windows", errors.New("the target machine actively refused it"), true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, protocol string) {
				conn := tunnelTo(t, protocol, podFunc(func(stream io.ReadWriteCloser) error {
					_, _ = stream.Write(last) // One frame, many times the size of any buffer.
					_ = stream.Close()        // Runtimes do this before they report.
					return tc.end
				}))
				got, readErr := io.ReadAll(conn)
				if !bytes.Equal(got, last) {
					t.Errorf("read %d bytes of %d", len(got), len(last))
				}
				_, writeErr := conn.Write([]byte("late"))
				if tc.end == nil {
					if readErr != nil || writeErr == nil {
						t.Errorf("Read: %v, Write: %v; want EOF and a failure", readErr, writeErr)
					}
					return
				}
				for _, err := range []error{readErr, writeErr} {
					wantFailure(t, err, remoteerr.TunnelFailed, tc.end.Error())
					if errors.Is(err, portforward.ErrRefused) != tc.refused {
						t.Errorf("error = %v, want ErrRefused = %t", err, tc.refused)
					}
				}
			})
		})
	}
}

func TestAPortWithNoListenerFailsTheFirstRead(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	_ = listener.Close()
	_, refused := net.Dial("tcp", listener.Addr().String())
	eachProtocol(t, func(t *testing.T, protocol string) {
		d := newDialer(t, serve(t, only(protocol, podFunc(func(io.ReadWriteCloser) error { return refused }))).config)
		for range 20 {
			conn := mustDial(t, d)
			_, _ = conn.Write([]byte("a client speaks first"))
			if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, portforward.ErrRefused) {
				t.Fatalf("Read: %v, want ErrRefused", err)
			}
		}
	})
}

// stuckTunnel leads to a pod that echoes nothing until release is called.
func stuckTunnel(t *testing.T, protocol string) (conn net.Conn, release func()) {
	released := make(chan struct{})
	conn = tunnelTo(t, protocol, podFunc(func(stream io.ReadWriteCloser) error {
		select {
		case <-released:
			return echo(stream)
		case <-t.Context().Done():
			_, err := io.Copy(io.Discard, stream)
			return err
		}
	}))
	return conn, func() { close(released) }
}

// fill writes data again and again until a deadline stops it, and returns what
// Write claims to have written.
func fill(t *testing.T, conn net.Conn) []byte {
	t.Helper()
	data := make([]byte, 1<<20)
	_, _ = rand.Read(data)
	var written []byte
	for {
		_ = conn.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
		n, err := conn.Write(data)
		written = append(written, data[:n]...)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return written
		} else if err != nil {
			t.Fatalf("Write: %v, want a timeout", err)
		}
	}
}

func TestTheStreamSurvivesDeadlinesIntact(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		conn, release := stuckTunnel(t, protocol)
		written := fill(t, conn)
		_ = conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("Read: %v, want a timeout", err)
		}

		release()
		_ = conn.SetDeadline(time.Now().Add(patience))
		got := make([]byte, len(written))
		if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, written) {
			t.Fatalf("the pod did not get the %d bytes that Write counted; error = %v", len(written), err)
		}
		wantEcho(t, conn)
	})
}

func TestCloseEndsCallsThatAPeerHoldsUp(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		conn, _ := stuckTunnel(t, protocol)
		fill(t, conn)
		_ = conn.SetDeadline(time.Time{})
		results := make(chan error, 2)
		for _, call := range []func([]byte) (int, error){conn.Read, conn.Write} {
			go func() {
				_, err := call(make([]byte, 32<<20))
				results <- err
			}()
		}
		if err := errors.Join(conn.Close(), conn.Close()); err != nil {
			t.Errorf("Close: %v", err)
		}
		for _, err := range []error{<-results, <-results, conn.SetDeadline(time.Now())} {
			if !errors.Is(err, net.ErrClosed) {
				t.Errorf("error = %v, want net.ErrClosed", err)
			}
		}
	})
}

func TestRemoteAddrIsThePod(t *testing.T) {
	if addr := tunnelTo(t, webSocket, echo).RemoteAddr(); addr.Network() != "portforward" || addr.String() != "kube-system/etcd-cp-1:2379" {
		t.Errorf("RemoteAddr = %s %s", addr.Network(), addr)
	}
}
