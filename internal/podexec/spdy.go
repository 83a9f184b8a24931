package podexec

import (
	"errors"
	"io"
	"net"
	"net/http"

	"github.com/moby/spdystream/spdy"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// A client's streams and pings have odd IDs, and its streams' IDs must rise.
const (
	statusStream spdy.StreamId = 1 + 2*iota
	stdinStream
	stdoutStream
	stderrStream

	pingID = 1
)

var channelOf = map[spdy.StreamId]channel{statusStream: status, stdoutStream: stdout, stderrStream: stderr}

type spdyProtocol struct{ command Command }

func (spdyProtocol) String() string { return "SPDY" }

func (p spdyProtocol) Prepare(req *http.Request) {
	req.URL.RawQuery = p.command.query()
	upgrade.AskForSPDY(req, remotecommand.StreamProtocolV4Name)
}

func (p spdyProtocol) Upgrade(conn net.Conn, req *http.Request) (*http.Response, wire, error) {
	watched := &watchedConn{Conn: conn}
	resp, reader, err := upgrade.SPDY(watched, req)
	// Earlier versions do not report success.
	if reader == nil || resp.Header.Get("X-Stream-Protocol-Version") != remotecommand.StreamProtocolV4Name {
		return resp, nil, err
	}
	framer, err := upgrade.NewFramer(conn, reader)
	if err != nil {
		return nil, nil, err
	}
	return resp, &spdyWire{watchedConn: watched, framer: framer, hasInput: p.command.Stdin != nil}, nil
}

type spdyWire struct {
	upgrade.Answerer
	*watchedConn
	framer   *upgrade.Framer
	hasInput bool
	accepted spdy.StreamId // the latest that the far end has accepted
}

func request(id spdy.StreamId, kind string) spdy.Frame {
	return &spdy.SynStreamFrame{StreamId: id, Headers: http.Header{corev1.StreamType: {kind}}}
}

// Open asks for all streams but the outputs, and waits until the last is accepted.
// That shows that a runtime is there, and it drops input that it gets earlier.
func (w *spdyWire) Open() error {
	requests, last := []spdy.Frame{request(statusStream, corev1.StreamTypeError)}, statusStream
	if w.hasInput {
		requests, last = append(requests, request(stdinStream, corev1.StreamTypeStdin)), stdinStream
	}
	err := w.framer.Write(requests...)
	for err == nil && w.accepted != last {
		_, _, err = w.receive()
	}
	return err
}

func (w *spdyWire) start() error {
	return w.framer.Write(request(stdoutStream, corev1.StreamTypeStdout), request(stderrStream, corev1.StreamTypeStderr))
}

func (w *spdyWire) receive() (channel, []byte, error) {
	frame, err := w.framer.Read()
	switch frame := frame.(type) {
	case *spdy.SynReplyFrame:
		w.accepted = frame.StreamId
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
			w.Answer(func() { _ = w.framer.Write(frame) })
		}
	}
	return status, nil, err
}

func (w *spdyWire) send(p []byte) error {
	return w.framer.Write(&spdy.DataFrame{StreamId: stdinStream, Data: p})
}

func (w *spdyWire) closeInput() error {
	return w.framer.Write(&spdy.DataFrame{StreamId: stdinStream, Flags: spdy.DataFlagFin})
}

func (w *spdyWire) ping() error { return w.framer.Write(&spdy.PingFrame{Id: pingID}) }
