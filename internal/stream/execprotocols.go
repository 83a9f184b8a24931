package stream

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
	"github.com/moby/spdystream/spdy"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
)

// These are the SPDY IDs of a command's streams and pings. SPDY requires a client to use odd IDs, and to open its
// streams in rising order of ID.
const (
	statusStream spdy.StreamId = 1 + 2*iota
	stdinStream
	stdoutStream
	stderrStream

	pingID = 1
)

var channelOf = map[spdy.StreamId]channel{statusStream: status, stdoutStream: stdout, stderrStream: stderr}

// openSPDY asks for all of a command's streams but its outputs, so the command does not start yet.
func (c Command) openSPDY(a *attempt) (commandStreams, error) {
	conn, version, err := a.spdy(c.query(), remotecommand.StreamProtocolV4Name)
	if err != nil {
		return nil, err
	}
	if version != remotecommand.StreamProtocolV4Name { // Earlier versions do not report success.
		return nil, errWrongProtocol()
	}
	w := &spdyCommand{watchedConn: &watchedConn{Conn: conn}, hasInput: c.Stdin != nil}
	if w.framer, err = newFramer(conn, w.watchedConn); err == nil {
		err = w.open()
	}
	return w, err
}

type spdyCommand struct {
	pingAnswerer
	*watchedConn
	framer     *framer
	hasInput   bool
	unanswered atomic.Int32 // how many requests for a stream the far end has yet to accept
}

func request(id spdy.StreamId, kind string) spdy.Frame {
	return &spdy.SynStreamFrame{StreamId: id, Headers: http.Header{corev1.StreamType: {kind}}}
}

// open asks for all streams but the outputs, and waits until they are accepted. The wait has two reasons.
// The acceptance shows that a container runtime is at the far end. And the runtime drops any input that arrives before
// it has accepted the input stream.
func (w *spdyCommand) open() error {
	requests := []spdy.Frame{request(statusStream, corev1.StreamTypeError)}
	if w.hasInput {
		requests = append(requests, request(stdinStream, corev1.StreamTypeStdin))
	}
	err := w.ask(requests...)
	for err == nil && !w.allAccepted() {
		_, _, err = w.receive()
	}
	return err
}

func (w *spdyCommand) ask(requests ...spdy.Frame) error {
	for range requests {
		w.unanswered.Add(1)
	}
	return w.framer.Write(requests...)
}

func (w *spdyCommand) allAccepted() bool { return w.unanswered.Load() <= 0 }

func (w *spdyCommand) start() error {
	return w.ask(request(stdoutStream, corev1.StreamTypeStdout), request(stderrStream, corev1.StreamTypeStderr))
}

func (w *spdyCommand) receive() (channel, []byte, error) {
	frame, err := w.framer.Read()
	switch frame := frame.(type) {
	case *spdy.SynReplyFrame:
		w.unanswered.Add(-1)
	case *spdy.DataFrame:
		if frame.StreamId == statusStream && frame.Flags&spdy.DataFlagFin != 0 && len(frame.Data) == 0 {
			return status, nil, io.EOF
		}
		return channelOf[frame.StreamId], frame.Data, nil
	case *spdy.RstStreamFrame:
		if frame.StreamId == statusStream {
			err = errors.New("the far end reset it")
		}
	case *spdy.PingFrame:
		if frame.Id != pingID {
			w.answer(func() { _ = w.framer.Write(frame) })
		}
	}
	return status, nil, err
}

func (w *spdyCommand) send(p []byte) error {
	return w.framer.Write(&spdy.DataFrame{StreamId: stdinStream, Data: p})
}

func (w *spdyCommand) closeInput() error {
	return w.framer.Write(&spdy.DataFrame{StreamId: stdinStream, Flags: spdy.DataFlagFin})
}

func (w *spdyCommand) ping() error { return w.framer.Write(&spdy.PingFrame{Id: pingID}) }

// maxMessage bounds one WebSocket message. It is the same as the most that a SPDY frame can hold.
const maxMessage = 16 << 20

// openWebSocket starts the command. It prefers version 4 of the protocol, which the API server passes through to the
// container runtime unchanged. A command with input needs version 5, because only that version can signal the end of
// the input. The API server translates version 5 for the kubelet, and wrongly reports success if its own stream to the
// kubelet is cut.
func (c Command) openWebSocket(a *attempt) (_ commandStreams, err error) {
	version := remotecommand.StreamProtocolV4Name
	if c.Stdin != nil {
		version = remotecommand.StreamProtocolV5Name
	}
	w := &webSocketCommand{}
	w.ws, err = a.webSocket(c.query(), version, &w.pingAnswerer, func(conn net.Conn) net.Conn {
		w.watchedConn = &watchedConn{Conn: conn}
		return w.watchedConn
	})
	if err == nil {
		w.ws.SetReadLimit(maxMessage)
	}
	return w, err
}

type webSocketCommand struct {
	pingAnswerer
	*watchedConn
	ws *websocket.Conn
}

func (*webSocketCommand) start() error      { return nil }
func (*webSocketCommand) allAccepted() bool { return true }

func (w *webSocketCommand) receive() (channel, []byte, error) {
	_, message, err := w.ws.ReadMessage()
	if _, closed := errors.AsType[*websocket.CloseError](err); closed {
		err = io.EOF // This keeps the text of the far end's close frame out of the error.
	}
	if err != nil || len(message) == 0 {
		return status, nil, err
	}
	return channel(message[0]), message[1:], nil
}

func (w *webSocketCommand) send(p []byte) error { return sendOnChannel(w.ws, byte(stdin), p) }

func (w *webSocketCommand) closeInput() error {
	return sendOnChannel(w.ws, remotecommand.StreamClose, []byte{byte(stdin)})
}

func (w *webSocketCommand) ping() error {
	return w.ws.WriteControl(websocket.PingMessage, nil, time.Time{})
}

// watchedConn fails a read during which nothing at all arrives for some time.
type watchedConn struct {
	net.Conn
	// limits.Silence is how long a read may wait, or 0 for no limit. Only the reading goroutine uses it.
	limits Limits
	// reading is when the read under way began, or nil.
	reading atomic.Pointer[time.Time]
}

func (c *watchedConn) limitSilence(limits Limits) { c.limits = limits }

// quietFor returns how long the read under way has been waiting, or 0.
func (c *watchedConn) quietFor() time.Duration {
	if since := c.reading.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

func (c *watchedConn) Read(p []byte) (int, error) {
	c.reading.Store(new(time.Now()))
	defer c.reading.Store(nil)
	if c.limits.Silence == 0 {
		return c.Conn.Read(p)
	}
	// A deadline would not do, because a socket from a Profile's Dial may not support deadlines.
	timer := c.limits.Clock.AfterFunc(c.limits.Silence, func() { _ = c.Close() })
	n, err := c.Conn.Read(p)
	if expired := !timer.Stop(); expired {
		return n, os.ErrDeadlineExceeded
	}
	return n, err
}
