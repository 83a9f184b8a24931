package podexec

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// A channel is one of a command's streams, by its number in the WebSocket protocol.
type channel byte

const (
	stdin channel = iota
	stdout
	stderr
	status
)

// wire is one protocol's streams. Its methods block until they are done or the
// socket is closed. Each may overlap with the others, and not with itself.
type wire interface {
	upgrade.Stream
	// start has the command started, unless the upgrade has done that.
	start() error
	// receive returns what has come next, which may be nothing.
	receive() (channel, []byte, error)
	// send sends at most [upgrade.ChunkSize] bytes to the command's input.
	send(p []byte) error
	closeInput() error
	ping() error
	limitSilence(time.Duration)
	quietFor() time.Duration
	// Wait returns when no answer to the far end's ping is being sent.
	Wait()
}

// Session is a command that is ready to be run.
type Session struct {
	command Command
	dialer  *upgrade.Dialer
	socket  net.Conn
	wire    wire
	// declined is why SPDY was turned down, in which case there is no socket yet.
	declined error
}

// spdyTries tells a gateway that has picked a dead server from one that cannot carry
// SPDY. Both may answer 502.
const spdyTries = 3

// Prepare does all that can be done without starting the command. ctx bounds only that.
func Prepare(ctx context.Context, config *rest.Config, command Command) (*Session, error) {
	dialer, err := upgrade.New(config)
	if err != nil {
		return nil, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, err)
	}
	s := &Session{command: command, dialer: dialer}
	for range spdyTries {
		s.socket, s.wire, err = upgrade.Try(ctx, dialer, spdyProtocol{command}, command.target())
		if !upgrade.Declined(err) || !upgrade.ServerFailed(err) {
			break
		}
	}
	switch {
	case err == nil:
		return s, nil
	case !upgrade.Declined(err):
	case command.Stdin == nil:
		s.declined = err
		return s, nil
	case upgrade.ServerFailed(err): // A mere fault is no reason to take the risk.
	case command.AllowFalseSuccess:
		s.declined = err
		return s, nil
	default:
		err = fmt.Errorf("a command with Stdin needs SPDY, since over WebSocket the API server can report a false success; "+
			"allow SPDY, or set AllowFalseSuccess: %w", err)
	}
	return nil, dialer.Explain(ctx, command.target(), err)
}

// Close ends a session that is not going to be run.
func (s *Session) Close() error {
	if s.socket == nil {
		return nil
	}
	return s.socket.Close()
}

// Limits bound a session's waits for the far end.
type Limits struct {
	// Connected is when a WebSocket must be open.
	Connected time.Time
	// Ping is the time between pings, and Silence how long nothing may arrive.
	Ping, Silence time.Duration
}

// Run runs the command and closes the session. It returns nil only if the far end
// has reported success. A connection error has MaybeSent if the command may have started.
func (s *Session) Run(ctx context.Context, limits Limits) error {
	if s.declined != nil {
		if err := s.dialWebSocket(ctx, limits.Connected); err != nil {
			return err
		}
	}
	running, stop := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { s.pingWhenQuiet(running, limits.Ping) })
	helpers.Go(func() {
		<-running.Done()
		_ = s.socket.Close()
	})
	defer func() {
		stop(nil)
		helpers.Wait()
		s.wire.Wait()
	}()

	err := s.converse(limits.Silence, stop)
	if _, broken := errors.AsType[brokenError](err); !broken {
		return err
	}
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case ctx.Err() != nil:
		err = fmt.Errorf("the command has not ended: %w", ctx.Err())
	case running.Err() != nil:
		return context.Cause(running)
	}
	return afterTheStart(s.command.target().Failure(err))
}

// pingWhenQuiet pings only while nothing is left to read. A far end that has closed
// answers a ping with a reset, which discards the output that is still on its way.
func (s *Session) pingWhenQuiet(ctx context.Context, interval time.Duration) {
	for task.Pause(ctx, interval, nil); ctx.Err() == nil; task.Pause(ctx, interval, nil) {
		if s.wire.quietFor() >= interval/2 {
			_ = s.wire.ping() // A broken socket shows in the next read.
		}
	}
}

func (s *Session) dialWebSocket(ctx context.Context, deadline time.Time) (err error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	protocol, to := &webSocketProtocol{command: s.command}, s.command.target()
	s.socket, s.wire, err = upgrade.Try(ctx, s.dialer, protocol, to)
	if err == nil {
		return nil
	}
	maybeStarted := protocol.requests.Load() > 1 || protocol.requests.Load() == 1 && !upgrade.Rejected(err)
	if upgrade.Declined(err) {
		err = upgrade.BothDeclined(s.declined, err)
	}
	err = s.dialer.Explain(ctx, to, err)
	if maybeStarted {
		return afterTheStart(err)
	}
	return err
}

// afterTheStart keeps a connection error from saying that the command did not start.
// That may be one from the caller's own streams, too.
func afterTheStart(err error) error {
	failure, ok := remoteerr.Find(err)
	if !ok {
		return err
	}
	sent := *failure
	sent.MaybeSent = true
	return &sent
}

// brokenError is a failure of the stream, and not of the command or the caller.
type brokenError struct{ error }

func (e brokenError) Unwrap() error { return e.error }

func broken(err error) error {
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return brokenError{fmt.Errorf("the stream broke before the command's status came: %w", err)}
}

// converse starts the command, and copies its streams until its status has come.
func (s *Session) converse(silence time.Duration, abort func(error)) error {
	if err := s.wire.start(); err != nil {
		return broken(err)
	}
	if s.command.Stdin == nil {
		// Pings would queue behind input, which a command may take long to read.
		s.wire.limitSilence(silence)
	} else {
		// Nothing can interrupt the caller's Read, so nobody waits for this goroutine.
		go func() {
			if err := s.feed(); err != nil {
				abort(err)
			}
		}()
	}
	var report statusReport
	for {
		from, data, err := s.wire.receive()
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return broken(fmt.Errorf("pings went unanswered for %v: %w", silence, err))
		case err != nil:
			return broken(err)
		case len(data) == 0:
		case from == stdout:
			err = deliver("Stdout", s.command.Stdout, data)
		case from == stderr:
			err = deliver("Stderr", s.command.Stderr, data)
		case from == status:
			if done, outcome := report.add(data); done {
				return outcome
			}
		}
		if err != nil {
			return err
		}
	}
}

func deliver(name string, to io.Writer, data []byte) error {
	if to == nil {
		return nil
	}
	if _, err := to.Write(data); err != nil {
		return fmt.Errorf("writing to the command's %s: %w", name, afterTheStart(err))
	}
	return nil
}

// feed returns only the reader's own errors. A broken socket shows in the next receive.
func (s *Session) feed() error {
	chunk := make([]byte, upgrade.ChunkSize)
	for {
		n, err := s.command.Stdin.Read(chunk)
		if n > 0 && s.wire.send(chunk[:n]) != nil {
			return nil //nolint:nilerr // See above.
		}
		if err == io.EOF {
			_ = s.wire.closeInput()
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the command's Stdin: %w", afterTheStart(err))
		}
	}
}
