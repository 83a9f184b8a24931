package portforward

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// protocol is one way to ask for a tunnel.
type protocol interface {
	fmt.Stringer
	// prepare makes a plain request for the subresource into an upgrade request.
	prepare(req *http.Request, port int)
	// upgrade sends the request. The stream is nil unless the server agreed.
	// The response's body is in memory.
	upgrade(conn net.Conn, req *http.Request, port int) (*http.Response, stream, error)
}

// stream carries a tunnel's bytes. All its methods block until they are done or
// the socket is closed.
type stream interface {
	// open does what is left to do between the upgrade and the first byte.
	open() error
	// receive copies the pod's bytes to w, and returns why they ended: io.EOF,
	// a farEndError, or a failure of the socket or of w.
	receive(w io.Writer) error
	// send sends at most chunkSize bytes. Calls must not overlap.
	send(p []byte) error
	// wait returns when no answer to a ping is being sent. Call it after receive.
	wait()
}

// attempt is one try with one protocol. It travels in the request's context,
// through the config's wrappers, to the connector.
type attempt struct {
	protocol protocol
	port     int

	mu      sync.Mutex
	stage   string
	socket  net.Conn
	stream  stream
	aborted bool
}

type attemptKey struct{}

const stagePreparing = "getting credentials for the request"

// try opens a tunnel with one protocol. An error names the stage that failed.
func (d *Dialer) try(ctx context.Context, p protocol, to podAddr) (net.Conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, fmt.Errorf("before the %s upgrade: %w", p, err)
	}
	a := &attempt{protocol: p, port: to.port, stage: stagePreparing}

	// A credential plugin takes no context, so the work needs a goroutine that
	// can be left behind. Every other stage ends when the socket is closed.
	result := make(chan error, 1)
	go func() { result <- d.run(ctx, a, to) }()
	var err error
	select {
	case err = <-result:
		if err == nil {
			return newConn(a.socket, a.stream, to), nil
		}
	case <-ctx.Done():
	}

	stage := a.abort()
	if ctx.Err() != nil {
		return nil, fmt.Errorf("%s: %w", stage, ctx.Err())
	}
	if _, classified := remoteerr.Find(err); !classified && d.execPlugin && stage == stagePreparing {
		return nil, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, err)
	}
	return nil, fmt.Errorf("%s: %w", stage, err)
}

func (d *Dialer) run(ctx context.Context, a *attempt, to podAddr) error {
	target := d.server.JoinPath("api/v1/namespaces", to.pod.Namespace, "pods", to.pod.Name, "portforward")
	req, err := http.NewRequestWithContext(context.WithValue(ctx, attemptKey{}, a), http.MethodGet, target.String(), nil)
	if err != nil {
		return err
	}
	req.Header.Set("Accept", "application/json, */*")
	a.protocol.prepare(req, to.port)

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
	a.enter(a.protocol.String() + " stream creation")
	return s.open()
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

func (a *attempt) setUpgraded(s stream) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stream = s
}

func (a *attempt) upgraded() stream {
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
