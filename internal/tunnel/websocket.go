package tunnel

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"

	"github.com/gorilla/websocket"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// In the channel protocol each binary message starts with its channel's number.
// The first two bytes that the server sends on each channel repeat the port.
const (
	channelProtocol = "v4.channel.k8s.io"
	dataChannel     = 0
	errorChannel    = 1
	portPrefixSize  = 2
)

type webSocketProtocol struct{ port int }

func (webSocketProtocol) String() string { return "WebSocket" }

func (p webSocketProtocol) Prepare(req *http.Request) {
	req.URL.RawQuery = "ports=" + strconv.Itoa(p.port)
	upgrade.AskForWebSocket(req, channelProtocol)
}

func (webSocketProtocol) Upgrade(conn net.Conn, req *http.Request) (*http.Response, stream, error) {
	s := &webSocketStream{}
	resp, ws, err := upgrade.WebSocket(conn, req, channelProtocol, &s.Answerer)
	if ws == nil {
		return resp, nil, err
	}
	s.ws = ws
	return resp, s, nil
}

type webSocketStream struct {
	upgrade.Answerer
	ws *websocket.Conn
	// skipped is how much of each channel's port prefix has arrived.
	skipped [2]int
	scratch [portPrefixSize]byte
}

// Open does not wait for the port prefixes, which confirm nothing.
func (*webSocketStream) Open() error { return nil }

func (s *webSocketStream) send(p []byte) error { return upgrade.SendOnChannel(s.ws, dataChannel, p) }

func (s *webSocketStream) next() (io.Reader, error) {
	for {
		_, message, err := s.ws.NextReader()
		if err != nil {
			return nil, explainEnd(err)
		}
		switch err := s.skipToData(message); {
		case err == nil:
			return data{message}, nil
		case err != io.EOF: //nolint:errorlint // A bare io.EOF is the end of one message.
			return nil, explainEnd(err)
		}
	}
}

// data is the rest of a message on the data channel.
type data struct{ message io.Reader }

func (d data) Read(p []byte) (int, error) {
	n, err := d.message.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // A bare io.EOF is the end of one message.
		err = explainEnd(err)
	}
	return n, err
}

func explainEnd(err error) error {
	switch {
	case websocket.IsCloseError(err, websocket.CloseNormalClosure, websocket.CloseNoStatusReceived):
		return io.EOF
	case websocket.IsCloseError(err, websocket.CloseAbnormalClosure), errors.Is(err, io.EOF):
		return errCut
	default:
		return err
	}
}

var errCut = fmt.Errorf("the tunnel was cut: %w", io.ErrUnexpectedEOF)

// skipToData reads up to the pod's bytes in a message. io.EOF means that it has none.
func (s *webSocketStream) skipToData(message io.Reader) error {
	if _, err := io.ReadFull(message, s.scratch[:1]); err != nil {
		return err
	}
	channel := s.scratch[0]
	if channel != dataChannel && channel != errorChannel {
		return fmt.Errorf("the far end sent a message on the unknown channel %d", channel)
	}
	for s.skipped[channel] < portPrefixSize {
		n, err := message.Read(s.scratch[s.skipped[channel]:])
		s.skipped[channel] += n
		if err != nil {
			return err
		}
	}
	if channel == dataChannel {
		return nil
	}
	text, err := io.ReadAll(io.LimitReader(message, upgrade.MaxText))
	if len(text) > 0 {
		return newFarEndError(text)
	}
	return cmp.Or(err, io.EOF)
}
