package portforward

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/gorilla/websocket"
)

// In the channel protocol each binary message starts with its channel's number.
// The first two bytes that the server sends on each channel repeat the port.
const (
	channelProtocol = "v4.channel.k8s.io"
	dataChannel     = 0
	errorChannel    = 1
	portPrefixSize  = 2
)

// readBufferSize only has to fit frame headers: larger reads bypass the buffer.
const readBufferSize = 256

var frameBuffers sync.Pool

type webSocketProtocol struct{}

func (webSocketProtocol) String() string { return "WebSocket" }

func (webSocketProtocol) prepare(req *http.Request, port int) {
	req.URL.RawQuery = "ports=" + strconv.Itoa(port)
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", "websocket")
	req.Header.Set("Sec-WebSocket-Protocol", channelProtocol)
}

func (webSocketProtocol) upgrade(conn net.Conn, req *http.Request, _ int) (*http.Response, stream, error) {
	dialer := websocket.Dialer{
		NetDial:        dialed{conn}.Dial,
		ReadBufferSize: readBufferSize,
		// A message must fit in one frame: the runtimes' WebSocket server takes
		// each fragment for a message of its own.
		WriteBufferSize: 1 + chunkSize,
		WriteBufferPool: &frameBuffers,
	}
	target := *req.URL
	target.Scheme = "ws" // TLS is already in place.
	header := req.Header.Clone()
	header.Del("Connection") // The library insists on setting these two itself.
	header.Del("Upgrade")
	if req.Host != "" {
		header.Set("Host", req.Host)
	}

	ws, resp, err := dialer.Dial(target.String(), header)
	switch {
	case errors.Is(err, websocket.ErrBadHandshake):
		return resp, nil, nil
	case err != nil:
		return nil, nil, err
	case ws.Subprotocol() != channelProtocol:
		return resp, nil, nil
	}
	ws.SetCloseHandler(func(int, string) error { return nil }) // An answer could block.
	s := &webSocketStream{ws: ws}
	ws.SetPingHandler(func(data string) error {
		// No deadline: one that passed in the middle of a frame would ruin the stream.
		s.answer(func() { _ = ws.WriteControl(websocket.PongMessage, []byte(data), time.Time{}) })
		return nil
	})
	return resp, s, nil
}

type webSocketStream struct {
	answerer
	ws *websocket.Conn
	// skipped is how much of each channel's port prefix has arrived.
	skipped [2]int
	scratch [portPrefixSize]byte
}

// open does not wait for the port prefixes, which confirm nothing.
func (*webSocketStream) open() error { return nil }

func (s *webSocketStream) send(p []byte) error {
	message, err := s.ws.NextWriter(websocket.BinaryMessage)
	if err != nil {
		return err
	}
	if _, err := message.Write([]byte{dataChannel}); err != nil {
		return err
	}
	if _, err := message.Write(p); err != nil {
		return err
	}
	return message.Close()
}

func (s *webSocketStream) receive(w io.Writer) error {
	for {
		_, message, err := s.ws.NextReader()
		if err == nil {
			err = s.dispatch(message, w)
			if err == io.EOF { //nolint:errorlint // A bare io.EOF is the end of one message.
				continue
			}
		}
		switch {
		case websocket.IsCloseError(err, websocket.CloseNormalClosure, websocket.CloseNoStatusReceived):
			return io.EOF
		case websocket.IsCloseError(err, websocket.CloseAbnormalClosure), errors.Is(err, io.EOF):
			return errCut
		case err != nil:
			return err
		}
	}
}

var errCut = fmt.Errorf("the tunnel was cut: %w", io.ErrUnexpectedEOF)

// dispatch handles one message. Both nil and io.EOF mean that it is used up.
func (s *webSocketStream) dispatch(message io.Reader, w io.Writer) error {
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

	if channel == errorChannel {
		text, err := io.ReadAll(io.LimitReader(message, maxText))
		if len(text) > 0 {
			return newFarEndError(text)
		}
		return err
	}
	chunk := chunks.Get().(*[chunkSize]byte)
	defer chunks.Put(chunk)
	_, err := io.CopyBuffer(w, message, chunk[:])
	return err
}
