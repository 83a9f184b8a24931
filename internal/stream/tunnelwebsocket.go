package stream

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"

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

func (to podAddr) openWebSocket(a *attempt) (_ *Tunnel, err error) {
	// The tunnel does not wait for the port prefixes, which confirm nothing.
	s := &webSocketChannel{}
	s.ws, err = a.webSocket("ports="+strconv.Itoa(to.port), channelProtocol, &s.pingAnswerer, func(conn net.Conn) net.Conn { return conn })
	return &Tunnel{Conn: a.conn, channel: s, remote: to}, err
}

type webSocketChannel struct {
	pingAnswerer
	ws *websocket.Conn
	// skipped is how much of each channel's port prefix has arrived.
	skipped [2]int
	scratch [portPrefixSize]byte
}

func (s *webSocketChannel) send(p []byte) error { return sendOnChannel(s.ws, dataChannel, p) }

func (s *webSocketChannel) next() (io.Reader, error) {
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
func (s *webSocketChannel) skipToData(message io.Reader) error {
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
	text, err := io.ReadAll(io.LimitReader(message, maxText))
	if len(text) > 0 {
		return newFarEndError(text)
	}
	return cmp.Or(err, io.EOF)
}
