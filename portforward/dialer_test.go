package portforward_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestFallsBackToSPDYWhenWebSocketIsDeclined(t *testing.T) {
	for name, decline := range map[string]http.Handler{
		"RBAC grants only create":    status(403, "cannot get pods/portforward"),
		"runtime without WebSocket":  text(400, "unable to upgrade"),
		"gateway drops the header":   status(400, "Upgrade request required"),
		"kubelet ignores it":         status(500, "invalid upgrade response: status code 200"),
		"gateway answers for itself": text(200, "welcome"),
		"method not allowed":         text(405, ""),
		"upgrade required":           text(426, ""),
		"not implemented":            text(501, ""),
		"another protocol": raw(func(conn net.Conn) {
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
		}),
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, split(spdy, echo, decline))
			wantEcho(t, mustDial(t, newDialer(t, s.config)))
			s.wantAsked(t, webSocket, spdy)
		})
	}
}

func TestTheProtocolThatWorkedLastGoesFirst(t *testing.T) {
	var spoken atomic.Pointer[string]
	s := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { only(*spoken.Load(), echo).ServeHTTP(w, r) }))
	d := newDialer(t, s.config)
	for _, asked := range [][]string{{webSocket}, {webSocket, spdy}, {spdy}, {spdy, webSocket}, {webSocket}} {
		spoken.Store(&asked[len(asked)-1])
		wantEcho(t, mustDial(t, d))
		s.wantAsked(t, asked...)
	}
}

func TestRefusalsHaveTheirReasonAndAreNotRepeated(t *testing.T) {
	for _, tc := range []struct {
		name     string
		answer   http.Handler
		reason   remoteerr.Reason
		mentions string
		is       func(error) bool
	}{
		{"bad token", status(401, "token expired"), remoteerr.Unauthorized, "token expired", apierrors.IsUnauthorized},
		{"missing pod", status(404, `pods "etcd-cp-1" not found`), remoteerr.TunnelFailed, "not found", apierrors.IsNotFound},
		{"unscheduled pod", status(400, "no host assigned"), remoteerr.TunnelFailed, "no host assigned", apierrors.IsBadRequest},
		{"dead kubelet", status(500, "error dialing backend"), remoteerr.TunnelFailed, "dialing backend", apierrors.IsInternalError},
		{"API server's 503", status(503, "no agent available"), remoteerr.TunnelFailed, "no agent", apierrors.IsServiceUnavailable},
		{"kubelet's 404", text(404, "pod does\nnot exist"), remoteerr.TunnelFailed, "pod does not exist", apierrors.IsNotFound},
		{"runtime's 500", text(500, "rpc error: code = NotFound desc = no sandbox"), remoteerr.TunnelFailed, "no sandbox", apierrors.IsInternalError},
		{"gateway's 401", text(401, "log in first"), remoteerr.Unauthorized, "log in first", apierrors.IsUnauthorized},
		{"gateway's 429", text(429, "slow down"), remoteerr.TunnelFailed, "slow down", apierrors.IsTooManyRequests},
		{"redirect", http.RedirectHandler("/login", http.StatusFound), remoteerr.Unreachable, "follow no redirects", nil},
		{"hang-up", raw(func(net.Conn) {}), remoteerr.Unreachable, "upgrade: net/http: Transport failed to read from server: EOF", nil},
		{"endless header", raw(func(conn net.Conn) {
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\n", strings.Repeat("Padding: "+strings.Repeat("x", 1000)+"\r\n", 1000))
		}), remoteerr.Unreachable, "exceeded 262144 bytes", nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, protocol string) {
				s := serve(t, only(protocol, tc.answer))
				_, err := tryDial(t, newDialer(t, s.config))
				wantFailure(t, err, tc.reason, tc.mentions, "kube-system/etcd-cp-1:2379")
				if tc.is != nil && !tc.is(err) {
					t.Errorf("the StatusError is lost in %v", err)
				}
				if len(err.Error()) > 2000 {
					t.Errorf("the message has %d bytes", len(err.Error()))
				}
				s.wantAsked(t, map[string][]string{webSocket: {webSocket}, spdy: {webSocket, spdy}}[protocol]...)
			})
		})
	}
}

func TestRBACComesFirstWhenBothProtocolsAreDeclined(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		_, err := tryDial(t, newDialer(t, serve(t, only(protocol, status(403, "no access to pods/portforward"))).config))
		wantFailure(t, err, remoteerr.TunnelFailed, "no access to pods/portforward", "unable to upgrade")
		if !apierrors.IsForbidden(err) {
			t.Errorf("error = %v, want it Forbidden", err)
		}
	})
}

func TestFailuresBelowHTTPHaveTheirReason(t *testing.T) {
	for _, tc := range []struct {
		name     string
		settings *tls.Config
		spoil    func(*apiServer)
		reason   remoteerr.Reason
		mentions string
	}{
		{"closed port", nil, (*apiServer).Close, remoteerr.Refused, "connecting to 127.0.0.1"},
		{"unknown CA", nil, func(s *apiServer) { s.config.CAData = nil }, remoteerr.Untrusted, "TLS handshake"},
		{"wrong name", nil, func(s *apiServer) { s.config.ServerName = "other.invalid" }, remoteerr.Untrusted, "other.invalid"},
		{"no client certificate", &tls.Config{ClientAuth: tls.RequireAnyClientCert}, func(*apiServer) {}, remoteerr.Unauthorized, "certificate required"},
		{"the config's Dial chooses", nil, func(s *apiServer) {
			s.config.Dial = func(context.Context, string, string) (net.Conn, error) {
				return nil, remoteerr.New(remoteerr.APIServer, remoteerr.NotReady, errors.New("no agent yet"))
			}
		}, remoteerr.NotReady, "no agent yet"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			s := serveTLS(t, echo, tc.settings)
			tc.spoil(s)
			_, err := tryDial(t, newDialer(t, s.config))
			wantFailure(t, err, tc.reason, tc.mentions)
			s.wantAsked(t)
		})
	}
}

func TestBadAddressesAreNotConnectionErrors(t *testing.T) {
	s := serve(t, echo)
	d := newDialer(t, s.config)
	for _, tc := range []struct {
		namespace, name string
		port            int
		mentions        string
	}{
		{"", "etcd", port, "needs both"},
		{"default", "", port, "needs both"},
		{"a/b", "etcd", port, "invalid namespace"},
		{"default", "../nodes", port, "invalid pod name"},
		{"default", "etcd", 0, "invalid port"},
		{"default", "etcd", 65536, "invalid port"},
	} {
		_, err := d.Dial(t.Context(), types.NamespacedName{Namespace: tc.namespace, Name: tc.name}, tc.port)
		if err == nil || errors.Is(err, remoteerr.ErrConnection) || !strings.Contains(err.Error(), tc.mentions) {
			t.Errorf("%+v: error = %v", tc, err)
		}
	}
	s.wantAsked(t)
}

// expiring is a context whose deadline passes when it is cancelled, so that a
// test can make that happen at an exact stage.
type expiring struct{ context.Context }

// Value hides the inner context from the contexts that are derived from this one.
func (expiring) Value(any) any { return nil }

func (c expiring) Err() error {
	if c.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestTheContextEndsEveryStage(t *testing.T) {
	// stall calls reached once the client has spoken, and never answers.
	stall := func(reached func(), greeting string) func(net.Conn) {
		return func(conn net.Conn) {
			if greeting != "" {
				fmt.Fprint(conn, greeting)
			}
			_, _ = conn.Read(make([]byte, 1))
			reached()
			_, _ = io.Copy(io.Discard, conn)
		}
	}
	silentPeer := func(t *testing.T, reached func()) *apiServer {
		s := serve(t, echo)
		s.config.Dial = func(context.Context, string, string) (net.Conn, error) {
			near, far := net.Pipe()
			go stall(reached, "")(far)
			return near, nil
		}
		return s
	}
	silentUpgrade := func(protocol string) func(*testing.T, func()) *apiServer {
		return func(t *testing.T, reached func()) *apiServer {
			return serve(t, only(protocol, raw(func(conn net.Conn) {
				reached()
				_, _ = io.Copy(io.Discard, conn)
			})))
		}
	}
	for stage, start := range map[string]func(t *testing.T, reached func()) *apiServer{
		"getting credentials": func(t *testing.T, reached func()) *apiServer {
			s := serve(t, echo)
			s.config.Wrap(func(next http.RoundTripper) http.RoundTripper {
				return roundTripper(func(r *http.Request) (*http.Response, error) {
					reached()
					<-t.Context().Done() // Like a plugin, it ignores the dial's context.
					return next.RoundTrip(r)
				})
			})
			return s
		},
		"connecting to": func(t *testing.T, reached func()) *apiServer {
			s := serve(t, echo)
			s.config.Dial = func(ctx context.Context, _, _ string) (net.Conn, error) {
				reached()
				<-ctx.Done()
				return nil, ctx.Err()
			}
			return s
		},
		"asking the proxy": func(t *testing.T, reached func()) *apiServer {
			s := silentPeer(t, reached)
			s.config.Proxy = proxyAt(t, "http://proxy.invalid")
			return s
		},
		"TLS handshake":     silentPeer,
		"WebSocket upgrade": silentUpgrade(webSocket),
		"SPDY upgrade":      silentUpgrade(spdy),
		"SPDY stream creation": func(t *testing.T, reached func()) *apiServer {
			return serve(t, only(spdy, raw(stall(reached, spdyAccepted))))
		},
	} {
		t.Run(stage+"/cancelled", func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			_, err := newDialer(t, start(t, cancel).config).Dial(ctx, pod, port)
			if !errors.Is(err, context.Canceled) || errors.Is(err, remoteerr.ErrConnection) {
				t.Errorf("error = %v, want the caller's own cancellation", err)
			}
		})
		t.Run(stage+"/deadline", func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			_, err := newDialer(t, start(t, cancel).config).Dial(expiring{ctx}, pod, port)
			wantFailure(t, err, remoteerr.Timeout, stage)
		})
	}
}

func TestTheDialsContextDoesNotEndTheConnection(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		t.Parallel()
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		conn, err := newDialer(t, serve(t, only(protocol, echo)).config).Dial(ctx, pod, port)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		<-ctx.Done()
		for range 10 {
			wantEcho(t, conn)
		}
	})
}

func TestManyDialsLeaveNothingBehind(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		answers := []http.Handler{
			echo, status(404, "gone"), status(403, "forbidden"), raw(func(net.Conn) {}),
			podFunc(func(io.ReadWriteCloser) error { return errors.New("connection refused") }),
		}
		var next, echoed, failed atomic.Int32
		s := serve(t, only(protocol, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			answers[int(next.Add(1))%len(answers)].ServeHTTP(w, r)
		})))
		d := newDialer(t, s.config)
		before := append([]goleak.Option{goleak.IgnoreCurrent()}, serverLeftovers...)

		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				for i := range 20 {
					timeout := patience
					if i%2 == 1 { // These give up at whatever stage they have reached.
						timeout = time.Duration(i) * time.Millisecond
					}
					ctx, cancel := context.WithTimeout(t.Context(), timeout)
					conn, err := d.Dial(ctx, pod, port)
					cancel()
					if err != nil {
						failed.Add(1)
						continue
					}
					_, _ = conn.Write([]byte("ab"))
					if n, _ := conn.Read(make([]byte, 1)); n == 1 { // One byte stays unread.
						echoed.Add(1)
					}
					_ = conn.Close()
				}
			})
		}
		callers.Wait()

		if echoed.Load() == 0 || failed.Load() == 0 {
			t.Errorf("%d tunnels worked and %d dials failed, want some of each", echoed.Load(), failed.Load())
		}
		eventually(t, "every socket is closed", func() bool { return s.sockets.Load() == 0 })
		for end := time.Now().Add(patience); goleak.Find(before...) != nil; {
			if time.Now().After(end) {
				t.Fatal(goleak.Find(before...))
			}
		}
	})
}
