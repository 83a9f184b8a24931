package upgrade

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Protocol is one way to ask for a stream. S must be an interface type.
type Protocol[S Stream] interface {
	fmt.Stringer
	// Prepare makes a plain request for the subresource into an upgrade request.
	Prepare(req *http.Request)
	// Upgrade sends the request. The stream is nil unless the server agreed.
	// The response's body is in memory.
	Upgrade(conn net.Conn, req *http.Request) (*http.Response, S, error)
}

// Stream is what a server has agreed to.
type Stream interface {
	// Open does what is left to do after the upgrade. It blocks until it is done
	// or the socket is closed.
	Open() error
}

// attempt is one try with one protocol. It travels in the request's context,
// through the config's wrappers, to the connector.
type attempt struct {
	protocol string
	upgrade  func(net.Conn, *http.Request) (*http.Response, Stream, error)

	mu      sync.Mutex
	stage   string
	socket  net.Conn
	stream  Stream
	aborted bool
}

type attemptKey struct{}

const stagePreparing = "getting credentials for the request"

// Try opens a stream with one protocol, and returns it with the socket to close.
// An error names the stage that failed: pass it to [Declined] or [Dialer.Explain].
func Try[S Stream](ctx context.Context, d *Dialer, p Protocol[S], to Target) (socket net.Conn, stream S, err error) {
	if err := ctx.Err(); err != nil {
		return nil, stream, fmt.Errorf("before the %s upgrade: %w", p, err)
	}
	a := &attempt{protocol: p.String(), stage: stagePreparing}
	a.upgrade = func(conn net.Conn, req *http.Request) (*http.Response, Stream, error) { return p.Upgrade(conn, req) }

	// A credential plugin takes no context, so the work needs a goroutine that
	// can be left behind. Every other stage ends when the socket is closed.
	result := make(chan error, 1)
	go func() { result <- d.run(ctx, a, to, p.Prepare) }()
	select {
	case err = <-result:
		if err == nil {
			return a.socket, a.stream.(S), nil
		}
	case <-ctx.Done():
	}

	stage := a.abort()
	if ctx.Err() != nil {
		return nil, stream, fmt.Errorf("%s: %w", stage, ctx.Err())
	}
	if _, classified := remoteerr.Find(err); !classified && d.execPlugin && stage == stagePreparing {
		return nil, stream, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, err)
	}
	return nil, stream, fmt.Errorf("%s: %w", stage, err)
}

func (d *Dialer) run(ctx context.Context, a *attempt, to Target, prepare func(*http.Request)) error {
	target := d.server.JoinPath("api/v1/namespaces", to.Pod.Namespace, "pods", to.Pod.Name, to.Subresource)
	req, err := http.NewRequestWithContext(context.WithValue(ctx, attemptKey{}, a), http.MethodGet, target.String(), nil)
	if err != nil {
		return err
	}
	req.Header.Set("Accept", "application/json, */*")
	prepare(req)

	resp, err := d.transport.RoundTrip(req)
	if err != nil {
		return err
	}
	if resp.Body == nil { // A wrapper may have made the response up.
		resp.Body = http.NoBody
	}
	defer func() { _ = resp.Body.Close() }()
	s := a.upgraded()
	if s == nil || resp.StatusCode != http.StatusSwitchingProtocols {
		return newRefusal(resp)
	}
	a.enter(a.protocol + " stream creation")
	return s.Open()
}

func (a *attempt) enter(stage string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stage = stage
}

// own makes the attempt responsible for closing a socket. It closes the one
// before, which is there if a wrapper repeats the request.
func (a *attempt) own(socket net.Conn) error {
	a.mu.Lock()
	aborted, unwanted := a.aborted, socket
	if !aborted {
		unwanted, a.socket, a.stream = a.socket, socket, nil
	}
	a.mu.Unlock()
	if unwanted != nil {
		_ = unwanted.Close()
	}
	if aborted {
		return errors.New("the dial was abandoned")
	}
	return nil
}

func (a *attempt) setUpgraded(s Stream) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stream = s
}

func (a *attempt) upgraded() Stream {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.stream
}

// abort closes the socket, and any that comes later. It returns the stage that
// the attempt had reached.
func (a *attempt) abort() string {
	a.mu.Lock()
	a.aborted = true
	socket, stage := a.socket, a.stage
	a.mu.Unlock()
	if socket != nil {
		_ = socket.Close()
	}
	return stage
}
