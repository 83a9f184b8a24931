package apiconn

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// maxIdle bounds the HTTP/1 sockets that are kept for later requests.
const maxIdle = 25

// sockets chooses the socket for each request, in place of an http.Transport's own pool. A Transport would dial by
// itself, perhaps to another cluster. It would also send a request again after an HTTP/2 PROTOCOL_ERROR, when the
// server may already have acted on the request.
type sockets struct {
	*wires
	server *url.URL
	// newTransport returns a Transport with which to open a single socket.
	newTransport func() *http.Transport
	// openLimit bounds the opening of a socket, on clock.
	openLimit time.Duration
	clock     *task.Clock
	// opened is called whenever a socket is ready for requests.
	opened func()
	// dialLock is a mutex whose waiters can give up. It allows one dial at a time, so that the waiting requests can
	// share the new socket. It is not used over HTTP/1, where each request needs its own socket.
	dialLock chan struct{}

	mu    sync.Mutex
	ready []*socket
	known rules.Sockets
}

type socket struct {
	*http.ClientConn
	wire *wire

	// The rest is under sockets.mu.
	known rules.Socket
	// limit is how many concurrent requests the socket could carry when it was last given a request.
	limit int
}

// reap reports whether the socket has failed, and if so marks its network connection as broken. That ends the Conn if
// no other network connection works or is being dialled. The mark is needed because net/http fails a socket's requests
// first, and closes its network connection only later. Without the mark, a request could dial in that gap and keep the
// Conn alive, and the state machine would not learn of the loss.
func (s *socket) reap() bool {
	failed := s.Err() != nil
	if failed {
		s.wire.writeOff()
	}
	return failed
}

// sending is what the Conn method that sends a request shares with sockets.RoundTrip. It travels in the request's
// context, because client-go's and the user's transport wrappers stand between the two.
type sending struct {
	// own is set for the questions of a greeting or a probe. They may use a socket that is not yet known to lead to the
	// right cluster.
	own  bool
	seat Seat
	// socket is the socket that the request was given last.
	socket atomic.Pointer[socket]
	// sent counts the times that the request may have reached the server. A wrapper may repeat the request.
	sent atomic.Int32
}

type sendingKey struct{}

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
	return s.known.HTTP1
}

// OneSocket reports whether all requests, and so the probes too, share one socket.
func (s *sockets) OneSocket() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.known.HTTP1 && len(s.ready) <= 1
}

// RoundTrip sends a request once, and records in its [sending] whether it may have reached the server.
func (s *sockets) RoundTrip(req *http.Request) (*http.Response, error) {
	record, _ := req.Context().Value(sendingKey{}).(*sending)
	var socket *socket
	err := errContextReplaced
	// The record is missing if a wrapper has replaced the request's context. A GET may go ahead without it: a GET is
	// safe to repeat, so no one needs to know whether it was sent.
	if record == nil && req.Method == http.MethodGet {
		record = &sending{}
	}
	if record != nil {
		socket, err = s.reserve(req, record)
	}
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		if busy, ok := errors.AsType[checkDeferred](err); ok {
			return busy.response, nil
		}
		return nil, err
	}
	record.socket.Store(socket)
	if record.seat.Taken != nil {
		record.seat.Taken()
	}
	record.sent.Add(1)
	resp, err := s.send(socket, req)
	if err != nil && rules.Unsent(err) {
		record.sent.Add(-1)
	}
	return resp, err
}

var errContextReplaced = errors.New("WrapTransport replaced the request's context: derive the new context from the old one")

func (s *sockets) send(socket *socket, req *http.Request) (*http.Response, error) {
	resp, err := socket.RoundTrip(req)
	if err != nil {
		if rules.TurnedAway(err) {
			s.end()
		}
		return nil, err
	}
	socket.wire.noteResponse()
	s.mu.Lock()
	defer s.mu.Unlock()
	if resp.ProtoMajor == 1 && !req.Close {
		if resp.Close {
			s.expectCloses()
		}
		s.known.OneShot = s.known.IsOneShot(socket.known, resp.StatusCode, resp.Close)
	}
	socket.known.Used = true
	return resp, nil
}

// reserve returns a socket that has room for a request, dialling one if need be.
func (s *sockets) reserve(req *http.Request, record *sending) (*socket, error) {
	ctx, own := req.Context(), record.own
	if record.seat.New {
		return s.reserveNew(req, own)
	}
	found, http1, err := s.reserveReady(own)
	if found != nil || err != nil {
		return found, err
	}
	if !http1 {
		select {
		case s.dialLock <- struct{}{}:
			defer func() { <-s.dialLock }()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if found, _, err := s.reserveReady(own); found != nil || err != nil {
			return found, err
		}
	}
	return s.reserveNew(req, own)
}

var errRetired = errors.New("the server has asked for a new connection")

// reserveReady reserves room for a request on a socket that is open already. It returns no socket and no error if no
// socket that the request may use has room.
func (s *sockets) reserveReady(own bool) (found *socket, http1 bool, err error) {
	var surplus []*socket
	defer func() { // This runs after the deferred Unlock, so that no I/O happens under s.mu.
		for _, socket := range surplus {
			_ = socket.Close()
		}
	}()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = slices.DeleteFunc(s.ready, (*socket).reap)
	idle := 0
	for _, socket := range s.ready {
		// Requests are only reserved under s.mu, so no reservation can come between these two counts.
		inFlight, available := socket.InFlight(), socket.Available()
		switch {
		case available == 0 && !s.known.HTTP1 && inFlight < socket.limit:
			// The socket takes no more requests although it is below its limit, so it has received a GOAWAY. End the
			// whole connection, and let the state machine dial the next. If only a new socket were opened, watches
			// would stay behind on this socket, which no probe can test any more.
			s.end()
			return nil, false, errRetired
		case available == 0:
		case found == nil && (own || s.known.Trusts(socket.known)) && socket.Reserve() == nil:
			found, socket.limit = socket, socket.Available()+socket.InFlight()
			if !s.known.HTTP1 {
				return found, false, nil
			}
		case s.known.HTTP1:
			idle++
			if idle > maxIdle && socket.Reserve() == nil {
				surplus = append(surplus, socket)
			}
		}
	}
	return found, s.known.HTTP1, nil
}

func (s *sockets) reserveNew(req *http.Request, own bool) (*socket, error) {
	fresh, trusted, err := s.open(req.Context())
	if err != nil {
		return nil, err
	}
	s.opened()
	if !own && !trusted {
		if err := s.check(fresh, req); err != nil {
			_ = fresh.Close()
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = append(s.ready, fresh)
	if fresh.Reserve() != nil {
		return nil, errRetired
	}
	fresh.limit = fresh.Available() + fresh.InFlight()
	return fresh, nil
}

func (s *sockets) open(ctx context.Context) (_ *socket, trusted bool, err error) {
	ctx, stop := task.Until(ctx, s.usable)
	defer stop()
	ctx, cancel := s.clock.WithTimeout(ctx, s.openLimit)
	defer cancel()
	fresh, transport := &socket{}, s.newTransport()
	transport.DialContext = func(ctx context.Context, network, address string) (_ net.Conn, err error) {
		if fresh.wire, err = s.dialWire(ctx, network, address); err != nil {
			return nil, err
		}
		return fresh.wire, nil
	}
	fresh.ClientConn, err = kubehttp.Connect(ctx, transport, s.server)
	if err != nil {
		return nil, false, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known.HTTP1, fresh.known.First = fresh.Available() == 1, len(s.ready) == 0
	return fresh, s.known.Trusts(fresh.known), nil
}

// The code below keeps callers' requests off sockets that lead to another cluster.

var errAnotherCluster = errors.New("a new socket leads to another cluster")

// checkDeferred is the error when the server answers the check of a new socket with a 429 or a 5xx. The caller's
// request is not sent, and the caller gets the check's response instead.
type checkDeferred struct{ response *http.Response }

func (checkDeferred) Error() string { return "the server has put off the check of a new socket" }

// sawIdentity records the cluster identity that the reply to a question has shown. on is the socket that carried the
// reply, or nil if a wrapper made the reply up.
func (s *sockets) sawIdentity(on *socket, identity types.UID) {
	if on == nil || identity == "" {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known.Identity, on.known.Identity = cmp.Or(s.known.Identity, identity), identity
}

// check reads the cluster's identity on a new socket, before req is sent there. It copies req's headers to get the
// credentials. It cannot go through the transport wrappers that add them, because req is still inside those wrappers,
// and they are the user's code, which must not be re-entered. A server that refuses the read passes the check, because
// there is no way to tell it from the right server.
func (s *sockets) check(fresh *socket, req *http.Request) error {
	path, _ := url.Parse(paths[rules.ReadFromCache]) // It is a constant.
	read := req.Clone(req.Context())
	read.Method, read.URL, read.Close = http.MethodGet, s.locate(*path), false
	read.Body, read.GetBody, read.ContentLength = nil, nil, 0
	read.Header.Set("Accept", "application/json")
	read.Header.Del("Accept-Encoding")
	resp, err := s.send(fresh, read) //nolint:bodyclose // readBody does.
	if err != nil {
		return err
	}
	body, err := readBody(resp)
	if err != nil {
		return err
	}
	if resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError {
		resp.Body = io.NopCloser(bytes.NewReader(body))
		return checkDeferred{resp}
	}

	var namespace metav1.PartialObjectMetadata
	_ = json.Unmarshal(body, &namespace) // A refusal has no UID.
	s.mu.Lock()
	defer s.mu.Unlock()
	fresh.known.Identity, fresh.known.Checked, fresh.known.CheckedAgainst = namespace.UID, true, s.known.Identity
	if s.known.Contradicts(namespace.UID) {
		s.end() // The next dial finds out which cluster is there now.
		return errAnotherCluster
	}
	return nil
}
