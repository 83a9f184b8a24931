package apiconn

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// maxIdle bounds the HTTP/1 sockets that are kept for later requests.
const maxIdle = 25

// sockets chooses the socket for each request, in place of an http.Transport's
// own pool. That would dial behind our back, perhaps to another cluster, and it
// sends a request again after an HTTP/2 PROTOCOL_ERROR, when the server may have
// acted.
type sockets struct {
	*wires
	server    *url.URL
	transport *http.Transport
	// turn is held during a dial, unless each request needs its own socket.
	turn chan struct{}

	mu    sync.Mutex
	ready []*socket
	http1 bool
	// oneShot is set if the server closes each socket after one response, which
	// leaves no room for a check.
	oneShot bool
	// identity is the first that a reply has shown, if any has.
	identity types.UID
}

type socket struct {
	*http.ClientConn
	wire *wire
	// The rest is under sockets.mu. checked is set if it may carry callers'
	// requests. limit is how many it could carry when it last took one.
	checked, used bool
	limit         int
}

// reap reports whether the socket has failed, and then writes off its wire. net/http
// closes that only after it has failed the requests, and a dial in between would outlive the loss.
func (s *socket) reap() bool {
	failed := s.Err() != nil
	if failed {
		s.wire.writeOff()
	}
	return failed
}

func newSockets(server *url.URL, dial DialFunc, timeout time.Duration, transport *http.Transport) *sockets {
	s := &sockets{wires: newWires(dial, timeout), server: server, transport: transport, turn: make(chan struct{}, 1)}
	transport.DialContext = s.dialContext
	return s
}

type ownKey struct{}

// onAnySocket marks a request as the pool's own, past the wrappers that
// authenticate it. It needs no checked socket, and stores the one that it uses.
func onAnySocket(ctx context.Context, used **socket) context.Context {
	return context.WithValue(ctx, ownKey{}, used)
}

// locate returns a path's URL on the server.
func (s *sockets) locate(target url.URL) *url.URL {
	target.Scheme, target.Host = s.server.Scheme, s.server.Host
	if prefix := strings.TrimSuffix(s.server.Path, "/"); prefix != "" {
		target.RawPath = strings.TrimSuffix(s.server.EscapedPath(), "/") + target.EscapedPath()
		target.Path = prefix + target.Path
	}
	return &target
}

// HTTP1 reports whether each request under way needs a socket of its own.
func (s *sockets) HTTP1() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.http1
}

// OneSocket reports whether all requests, and so the probes too, share one socket.
func (s *sockets) OneSocket() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.http1 && len(s.ready) <= 1
}

// RoundTrip sends a request once. As a Transport does, it calls the trace's
// GotConn when the request may reach the server, and GetConn when it has not.
func (s *sockets) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	trace := httptrace.ContextClientTrace(ctx)
	notSent := func() {
		if trace != nil && trace.GetConn != nil {
			trace.GetConn(s.server.Host)
		}
	}
	notSent()
	used, own := ctx.Value(ownKey{}).(**socket)
	socket, err := s.reserve(req, own)
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		if busy, ok := errors.AsType[checkPutOff](err); ok {
			return busy.response, nil
		}
		return nil, err
	}
	if own {
		*used = socket
	}
	if trace != nil && trace.GotConn != nil {
		trace.GotConn(httptrace.GotConnInfo{Conn: socket.wire})
	}
	resp, err := s.send(socket, req)
	if err != nil && (turnedAway(err) || streamRefused(err)) {
		notSent()
	}
	return resp, err
}

func (s *sockets) send(socket *socket, req *http.Request) (*http.Response, error) {
	resp, err := socket.RoundTrip(req)
	if err != nil {
		if turnedAway(err) {
			s.end()
		}
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if resp.ProtoMajor == 1 && !req.Close {
		if resp.Close {
			s.expectCloses()
		}
		if s.oneShot && !resp.Close {
			socket.checked = false // It was let off the check, and lives on.
		}
		s.oneShot = resp.Close && (s.oneShot || !socket.used && resp.StatusCode == http.StatusOK)
	}
	socket.used = true
	return resp, nil
}

// streamRefused reports whether the server has reset the request's own stream before acting
// on it. A GOAWAY with the same code promises nothing about the streams that it covers.
func streamRefused(err error) bool {
	var reset http2.StreamError
	return errors.As(err, &reset) && reset.Code == http2.ErrCodeRefusedStream
}

// turnedAway reports whether an HTTP/2 socket took no more requests, so that the
// server has not seen this one. Go 1.26 does not export these errors.
func turnedAway(err error) bool {
	return slices.Contains([]string{
		"http2: Transport received Server's graceful shutdown GOAWAY",
		"http2: client conn not usable",
		"http2: client conn could not be established",
	}, err.Error())
}

// reserve returns a socket that has room for a request, dialling one if need be.
func (s *sockets) reserve(req *http.Request, own bool) (*socket, error) {
	ctx, checked := req.Context(), !own
	found, http1, err := s.reserveReady(checked)
	if found != nil || err != nil {
		return found, err
	}
	if !http1 {
		select {
		case s.turn <- struct{}{}:
			defer func() { <-s.turn }()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if found, _, err := s.reserveReady(checked); found != nil || err != nil {
			return found, err
		}
	}
	return s.reserveNew(req, checked)
}

var errRetired = errors.New("the server has asked for a new connection")

// reserveReady returns no socket and no error if all are full.
func (s *sockets) reserveReady(checked bool) (found *socket, http1 bool, err error) {
	var surplus []*socket
	defer func() { // After the unlock.
		for _, socket := range surplus {
			_ = socket.Close()
		}
	}()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = slices.DeleteFunc(s.ready, (*socket).reap)
	idle := 0
	for _, socket := range s.ready {
		// Requests are only reserved under s.mu, so these two can be compared.
		inFlight, available := socket.InFlight(), socket.Available()
		switch {
		case available == 0 && !s.http1 && inFlight < socket.limit:
			// It has had a GOAWAY. The state machine makes the next connection, so
			// that watches do not stay behind on a socket that no probe can use.
			s.end()
			return nil, false, errRetired
		case available == 0:
		case found == nil && (socket.checked || !checked) && socket.Reserve() == nil:
			found, socket.limit = socket, socket.Available()+socket.InFlight()
			if !s.http1 {
				return found, false, nil
			}
		case s.http1:
			idle++
			if idle > maxIdle && socket.Reserve() == nil {
				surplus = append(surplus, socket)
			}
		}
	}
	return found, s.http1, nil
}

func (s *sockets) reserveNew(req *http.Request, checked bool) (*socket, error) {
	fresh, err := s.open(req.Context())
	if err != nil {
		return nil, err
	}
	letOff := fresh.checked
	if checked && !letOff {
		if err := s.check(fresh, req); err != nil {
			_ = fresh.Close()
			return nil, err
		}
		fresh.checked = true
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if letOff && !s.oneShot && s.identity != "" {
		fresh.checked = false // The identity has become known meanwhile.
	}
	s.ready = append(s.ready, fresh)
	if fresh.Reserve() != nil {
		return nil, errRetired
	}
	fresh.limit = fresh.Available() + fresh.InFlight()
	return fresh, nil
}

func (s *sockets) open(ctx context.Context) (*socket, error) {
	ctx, cancel := task.Until(ctx, s.usable)
	defer cancel()
	fresh := &socket{}
	conn, err := s.transport.NewClientConn(reportWire(ctx, &fresh.wire), s.server.Scheme, net.JoinHostPort(s.server.Hostname(), s.server.Port()))
	if err != nil {
		return nil, err
	}
	fresh.ClientConn = conn
	s.mu.Lock()
	defer s.mu.Unlock()
	s.http1 = conn.Available() == 1
	// A further HTTP/2 socket is checked in any case, which brings its stream limit.
	fresh.checked = s.oneShot || s.identity == "" && (s.http1 || len(s.ready) == 0)
	return fresh, nil
}
