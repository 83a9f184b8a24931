package etcdpool_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/internal/testutil/fuzz"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestNoCallGoesToAnotherClusterBeforeItsIdentityIsChecked(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ http1, goodbye bool }{
		"after a GOAWAY":                   {goodbye: true},
		"after an HTTP/1 socket's goodbye": {http1: true, goodbye: true},
		"on a second HTTP/1 socket":        {http1: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newCacheFixture(t, behindGateway(0), unwatchful)
			other := testutil.Must(f.API.NewFront(f.API.CA))
			t.Cleanup(other.Close)
			if tc.http1 {
				f.Front.SpeakOnlyHTTP1()
				other.SpeakOnlyHTTP1()
			}
			var checked sync.Map // by socket
			var unchecked atomic.Int32
			other.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if r.URL.Path == probePath {
					checked.Store(r.RemoteAddr, true)
					clusterWithUID("another")(w, r)
					return
				}
				if _, ok := checked.Load(r.RemoteAddr); !ok {
					unchecked.Add(1)
				}
				next.ServeHTTP(w, r)
			})
			// The watch keeps the first socket open.
			cached, live := f.cached(), f.live()
			testutil.NoError(t, readAPI(t.Context(), live))
			testutil.NoError(t, cached.List(t.Context(), &corev1.ServiceAccountList{}))

			if tc.goodbye {
				testutil.NoError(t, readAPI(t.Context(), live))
				f.Front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
					w.Header().Set("Connection", "close")
					next.ServeHTTP(w, r)
				})
			}
			f.Relay().Retarget(other.Addr())
			if !tc.goodbye { // A caller's watch opens a socket of its own.
				w := testutil.Must(testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Secrets(f.namespace).Watch(t.Context(), metav1.ListOptions{}))
				defer w.Stop()
			}
			testutil.EventuallyEqual(t, "the cache lists the other cluster", func() int {
				testutil.NoError(t, readAPI(t.Context(), live))
				return f.lists()
			}, 2)
			wantEqual(t, "calls on a socket that was not checked", unchecked.Load(), 0)
		})
	}
}

// lingeringConn is slow to take TLS's goodbye, and to close, once its peer has gone.
type lingeringConn struct {
	net.Conn
	gone   atomic.Bool
	linger func()
}

func (c *lingeringConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.gone.CompareAndSwap(false, err != nil)
	return n, err
}

func (c *lingeringConn) Write(p []byte) (int, error) {
	if c.gone.Load() {
		c.linger()
	}
	return c.Conn.Write(p)
}

func (c *lingeringConn) Close() error {
	if c.gone.Load() {
		c.linger()
	}
	return c.Conn.Close()
}

func TestACallWhileACutSocketIsClosingDoesNotKeepItsConnectionAlive(t *testing.T) {
	t.Parallel()
	closing, beginClosing := context.WithCancel(t.Context())
	f := newFixture(t, behindGateway(0), noPoolTimeouts, func(o *etcdpool.Options) {
		o.Profile.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return &lingeringConn{Conn: conn, linger: func() { beginClosing(); <-t.Context().Done() }}, err
		}
	})
	live := f.live()
	f.Front.Intercept(hangs)
	f.Relay().Cut()
	<-closing.Done()

	ctx, cancel := context.WithTimeout(t.Context(), callDeadline)
	defer cancel()
	err := inBackground(t, func() error { return readAPI(ctx, live) })()
	wantReason(t, err, remoteerr.Timeout, "waiting for a connection")
}

func TestABurstOverHTTP1LeavesABoundedNumberOfSockets(t *testing.T) {
	t.Parallel()
	const burst, kept = 40, 1 + 25 // One for the next call, and the idle ones.
	f := newFixture(t, behindGateway(0), noPoolTimeouts, func(o *etcdpool.Options) { o.Burst = 100 })
	f.Front.SpeakOnlyHTTP1()
	namespaces := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Namespaces()
	get := func(ctx context.Context) error { return errOf(namespaces.Get(ctx, "default", metav1.GetOptions{})) }

	calls, ctx := errgroup.WithContext(t.Context())
	held, release := context.WithCancel(ctx)
	defer release()
	var arrived atomic.Int32
	f.Front.Intercept(only(pathHas("/namespaces/default"), func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if arrived.Add(1) == burst {
			release()
		}
		<-held.Done()
		next.ServeHTTP(w, r)
	}))
	for range burst {
		calls.Go(func() error { return get(ctx) })
	}
	testutil.NoError(t, calls.Wait())

	testutil.NoError(t, get(t.Context()))
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, kept)
}

func TestAnAnswerThatIsNotHTTPMakesAShortError(t *testing.T) {
	t.Parallel()
	for name, connected := range map[string]bool{"to a dial": false, "to a call": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, behindGateway(0), unwatchful)
			f.Front.SpeakOnlyHTTP1()
			if connected {
				f.live()
			}
			f.Front.Intercept(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
				if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
					_, _ = conn.Write(append(bytes.Repeat([]byte{0x96}, 1<<14), '\n'))
					_ = conn.Close()
				}
			})
			clientset, err := f.pool.Clientset(t.Context(), f.Key)
			if connected {
				testutil.NoError(t, err)
				_, err = clientset.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{}, metav1.CreateOptions{})
			}
			wantReason(t, err, remoteerr.Unreachable, "malformed HTTP response")
			fuzz.CheckMessage(t, err.Error())
		})
	}
}

// occupyTheIdleSocket follows a log until the test ends, so that the next request over HTTP/1 needs a new socket. A
// watch would not do, since it opens a socket of its own.
func (f *fixture) occupyTheIdleSocket(core typedcorev1.CoreV1Interface) {
	f.Front.Intercept(only(pathHas("/log"), func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Audit-Id", "log")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	log := testutil.Must(core.Pods(f.ID).GetLogs("pod", &corev1.PodLogOptions{Follow: true}).Stream(f.t.Context()))
	f.t.Cleanup(func() { log.Close() })
	f.Front.Intercept(nil)
}

func TestAThrottledCheckOfANewSocketCostsOnlyThatRequest(t *testing.T) {
	t.Parallel()
	// The wrapper allows one request at a time, so the check must not pass through it.
	var one sync.Mutex
	f := newFixture(t, behindGateway(0), unwatchful, func(o *etcdpool.Options) {
		o.WrapTransport = func(next http.RoundTripper) http.RoundTripper {
			return roundTripFunc(func(r *http.Request) (*http.Response, error) {
				one.Lock()
				defer one.Unlock()
				return next.RoundTrip(r)
			})
		}
	})
	f.Front.SpeakOnlyHTTP1()
	core := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1()
	f.occupyTheIdleSocket(core)
	get := func() error { return errOf(core.Namespaces().Get(t.Context(), "default", metav1.GetOptions{})) }

	f.Front.Intercept(only(pathHas(probePath), answers(429, "text/plain", "slow down")))
	wantEqual(t, "the caller is throttled", apierrors.IsTooManyRequests(get()), true)
	f.Front.Intercept(nil)
	testutil.NoError(t, get())
	wantEqual(t, "dials", f.API.Count(testutil.Request{User: f.User, URI: probePath})-f.API.Count(testutil.Request{User: f.User, URI: "resourceVersion=0"}), 1)
}

// serveFrames puts an HTTP/2 server where the fixture's API server was. It takes
// each POST whole, and lets refuse answer the first.
func (f *fixture) serveFrames(posts *atomic.Int32, refuse func(framer *http2.Framer, stream uint32) error) {
	server := httptest.NewUnstartedServer(nil)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{testutil.Must(f.API.CA.Server()).TLS()}, NextProtos: []string{"h2"}}
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
		framer := http2.NewFramer(conn, conn)
		framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
		_, err := io.ReadFull(conn, make([]byte, len(http2.ClientPreface)))
		if err == nil {
			err = framer.WriteSettings()
		}
		for err == nil {
			var frame http2.Frame
			frame, err = framer.ReadFrame()
			switch frame := frame.(type) {
			case *http2.MetaHeadersFrame:
				if frame.StreamEnded() {
					err = writeOK(framer, frame.StreamID)
				}
			case *http2.DataFrame:
				if !frame.StreamEnded() {
					continue
				}
				if n := posts.Add(1); n == 1 {
					err = refuse(framer, frame.StreamID)
				} else {
					err = writeOK(framer, frame.StreamID)
				}
			}
		}
	}}
	server.StartTLS()
	f.t.Cleanup(server.Close)
	f.t.Cleanup(f.pool.Close)
	f.Relay().Retarget(server.Listener.Addr().String())
}

func writeOK(framer *http2.Framer, stream uint32) error {
	var headers bytes.Buffer
	encoder := hpack.NewEncoder(&headers)
	_ = encoder.WriteField(hpack.HeaderField{Name: ":status", Value: "200"})
	_ = encoder.WriteField(hpack.HeaderField{Name: "content-type", Value: "application/json", Sensitive: true})
	if err := framer.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: headers.Bytes(), EndHeaders: true}); err != nil {
		return err
	}
	return framer.WriteData(stream, true, []byte(`{"kind": "Namespace", "apiVersion": "v1", "metadata": {"uid": "one"}}`))
}

// This also pins the words in which net/http says that a request was turned away.
func TestAMutationIsSentAgainOnlyIfHTTP2SaysThatItWasNotProcessed(t *testing.T) {
	t.Parallel()
	resets := func(code http2.ErrCode) func(*http2.Framer, uint32) error {
		return func(framer *http2.Framer, stream uint32) error { return framer.WriteRSTStream(stream, code) }
	}
	for name, tc := range map[string]struct {
		refuse   func(*http2.Framer, uint32) error
		repeated bool
	}{
		"PROTOCOL_ERROR": {refuse: resets(http2.ErrCodeProtocol)},
		"INTERNAL_ERROR": {refuse: resets(http2.ErrCodeInternal)},
		"REFUSED_STREAM": {refuse: resets(http2.ErrCodeRefusedStream), repeated: true},
		"a GOAWAY for this stream, with REFUSED_STREAM": {refuse: func(framer *http2.Framer, stream uint32) error {
			return errors.Join(framer.WriteGoAway(stream, http2.ErrCodeRefusedStream, nil), io.EOF) // The error closes the socket.
		}},
		"a GOAWAY for an earlier stream": {repeated: true, refuse: func(framer *http2.Framer, stream uint32) error {
			return framer.WriteGoAway(stream-2, http2.ErrCodeNo, nil)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(0), unwatchful)
			var posts atomic.Int32
			f.serveFrames(&posts, tc.refuse)
			namespaces := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Namespaces()
			_, err := namespaces.Create(t.Context(), &corev1.Namespace{}, metav1.CreateOptions{})
			if tc.repeated {
				testutil.NoError(t, err)
				wantEqual(t, "requests", posts.Load(), 2)
				return
			}
			wantEqual(t, "MaybeSent", wantReason(t, err, remoteerr.Unreachable).MaybeSent, true)
			wantEqual(t, "requests", posts.Load(), 1)
			testutil.NoError(t, errOf(namespaces.Create(t.Context(), &corev1.Namespace{}, metav1.CreateOptions{})))
		})
	}
}
