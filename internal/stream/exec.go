package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file runs a command in a pod, at most once.
//
// Over SPDY the container runtime starts the command only when the last of the command's streams has been requested, so
// every earlier step may be repeated, even on several sockets. Over WebSocket the request itself starts the command. So
// [Dialer.PrepareExec] asks for SPDY, and if SPDY was turned down, [Session.Run] makes a single attempt over WebSocket.

// A channel is one of a command's streams, by its number in the WebSocket protocol.
type channel byte

const (
	stdin channel = iota
	stdout
	stderr
	status
)

// commandStreams are a command's streams in one protocol. The methods block until they are done or the socket is
// closed. Different methods may run concurrently, but calls of the same method must not overlap.
type commandStreams interface {
	io.Closer
	// start starts the command, unless the upgrade has already started it.
	start() error
	// allAccepted reports whether the far end has accepted all the streams that were asked for.
	allAccepted() bool
	// receive returns the next data and the channel that it came on. The data may be empty, as after a control frame.
	receive() (channel, []byte, error)
	// send sends at most [chunkSize] bytes to the command's input.
	send(p []byte) error
	closeInput() error
	ping() error
	limitSilence(Limits)
	quietFor() time.Duration
	// awaitPongs returns when no answer to the far end's ping is being sent.
	awaitPongs()
}

// Session is a command that is ready to be run.
type Session struct {
	command Command
	dialer  *Dialer
	streams commandStreams
	// declined is why SPDY was turned down, in which case there is no socket yet.
	declined error
}

// spdyTries is how often SPDY is tried while the answer is a 5xx. A gateway may answer 502 either because it picked a
// dead server or because it cannot carry SPDY, and only a retry tells the two apart.
const spdyTries = 3

// PrepareExec does all that can be done without starting the command. ctx bounds only the preparation.
func (d *Dialer) PrepareExec(ctx context.Context, command Command) (_ *Session, err error) {
	s := &Session{command: command, dialer: d}
	for range spdyTries {
		s.streams, err = try(ctx, d.attempt(command.target(), "SPDY"), command.openSPDY)
		if !isDeclined(err) || !isServerFailure(err) {
			break
		}
	}
	switch {
	case err == nil:
		return s, nil
	case !isDeclined(err):
	case command.Stdin == nil:
		s.declined = err
		return s, nil
	case isServerFailure(err): // A server fault is no reason to risk a false success over WebSocket.
	case command.AllowFalseSuccess:
		s.declined = err
		return s, nil
	default:
		err = fmt.Errorf("a command with Stdin needs SPDY, since over WebSocket the API server can report a false success; "+
			"allow SPDY, or set AllowFalseSuccess: %w", err)
	}
	return nil, d.explain(ctx, command.target(), err)
}

// Close ends a session that is not going to be run.
func (s *Session) Close() error {
	if s.streams == nil {
		return nil
	}
	return s.streams.Close()
}

// Limits bound a session's waits for the far end.
type Limits struct {
	// Clock measures Connect and Silence.
	Clock *task.Clock
	// Connect is the time for opening a WebSocket.
	Connect time.Duration
	// Ping is the time between pings on a quiet stream. Silence is how long a read may wait before the session fails.
	Ping, Silence time.Duration
}

// Run runs the command and closes the session. It returns nil only if the far end
// has reported success. A connection error has MaybeSent if the command may have started.
func (s *Session) Run(ctx context.Context, limits Limits) error {
	if s.declined != nil {
		if err := s.dialWebSocket(ctx, limits); err != nil {
			return err
		}
	}
	running, stop := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { s.pingWhenQuiet(running, limits.Ping) })
	helpers.Go(func() {
		<-running.Done()
		_ = s.streams.Close()
	})
	defer func() {
		stop(nil)
		helpers.Wait()
		s.streams.awaitPongs()
	}()

	err := s.converse(limits, stop)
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
	return asMaybeSent(s.command.target().failure(err))
}

// pingWhenQuiet pings at each interval, but only while a read is waiting for data, which shows that no output is
// unread. If the far end has already closed its socket, it answers a ping with a TCP reset, and the reset discards any
// output that has not been read yet.
func (s *Session) pingWhenQuiet(ctx context.Context, interval time.Duration) {
	for task.Pause(ctx, interval, nil); ctx.Err() == nil; task.Pause(ctx, interval, nil) {
		if s.streams.quietFor() >= interval/2 {
			_ = s.streams.ping() // A broken socket shows in the next read.
		}
	}
}

func (s *Session) dialWebSocket(ctx context.Context, limits Limits) (err error) {
	ctx, cancel := limits.Clock.WithTimeout(ctx, limits.Connect)
	defer cancel()
	to := s.command.target()
	a := s.dialer.attempt(to, "WebSocket")
	a.once = true
	s.streams, err = try(ctx, a, s.command.openWebSocket)
	if err == nil {
		return nil
	}
	maybeStarted := a.requests.Load() > 1 || a.requests.Load() == 1 && !isRejected(err)
	if isDeclined(err) {
		err = bothDeclined(s.declined, err)
	}
	err = s.dialer.explain(ctx, to, err)
	if maybeStarted {
		return asMaybeSent(err)
	}
	return err
}

// asMaybeSent sets MaybeSent on a copy of a connection error, so that the error does not claim that the command never
// started. Connection errors from the caller's own Stdin, Stdout and Stderr need this too.
func asMaybeSent(err error) error {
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
func (s *Session) converse(limits Limits, abort func(error)) error {
	if err := s.streams.start(); err != nil {
		return broken(err)
	}
	// A runtime that has waited too long for the streams accepts no more of them, but keeps the socket open.
	defer limits.Clock.AfterFunc(limits.Silence, func() {
		if !s.streams.allAccepted() {
			cause := fmt.Errorf("the container runtime did not accept the command's streams within %v: %w", limits.Silence, context.DeadlineExceeded)
			abort(asMaybeSent(s.command.target().failure(cause)))
		}
	}).Stop()
	if s.command.Stdin == nil {
		// Limit silence only if there is no input. With input, pings would queue behind data that the command may be
		// slow to read, and a healthy stream would look dead.
		s.streams.limitSilence(limits)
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
		from, data, err := s.streams.receive()
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return broken(fmt.Errorf("pings went unanswered for %v: %w", limits.Silence, err))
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
		return fmt.Errorf("writing to the command's %s: %w", name, asMaybeSent(err))
	}
	return nil
}

// feed copies the caller's Stdin to the command. It returns only errors from reading Stdin. If a send fails, feed
// returns nil, because the next receive reports the broken socket.
func (s *Session) feed() error {
	chunk := make([]byte, chunkSize)
	for {
		n, err := s.command.Stdin.Read(chunk)
		if n > 0 && s.streams.send(chunk[:n]) != nil {
			return nil //nolint:nilerr // See above.
		}
		if err == io.EOF {
			_ = s.streams.closeInput()
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the command's Stdin: %w", asMaybeSent(err))
		}
	}
}
