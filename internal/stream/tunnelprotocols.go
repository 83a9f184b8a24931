package stream

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/gorilla/websocket"
	"github.com/moby/spdystream/spdy"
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
	// The tunnel does not wait for the port numbers that begin each channel. The server sends them whether or not
	// anything listens on the port.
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

func (s *webSocketChannel) ping() error {
	return s.ws.WriteControl(websocket.PingMessage, nil, time.Time{})
}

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

// skipToData reads a message up to the start of the pod's bytes. io.EOF means that the message has no such bytes.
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

const (
	errorStreamID spdy.StreamId = 1
	dataStreamID  spdy.StreamId = 3
)

func (to podAddr) openSPDY(a *attempt) (*Tunnel, error) {
	conn, _, err := a.spdy("", "portforward.k8s.io")
	if err != nil {
		return nil, err
	}
	s := &spdyChannel{conn: conn, port: to.port}
	if s.framer, err = newFramer(conn, conn); err == nil {
		err = s.open()
	}
	return &Tunnel{Conn: conn, channel: s, remote: to}, err
}

// spdyChannel is a SPDY session with one data stream and its error stream.
type spdyChannel struct {
	pingAnswerer
	conn   net.Conn
	port   int
	framer *framer

	// Only open, and later next, use the fields below.
	accepted              bool
	dataEnded, errorEnded bool
	cut                   bool // The data ended without the pod having finished.
	reported              error
}

// open asks for both streams at once, and waits until the data stream is
// accepted: the server drops data that it gets before that.
func (s *spdyChannel) open() error {
	// These two frames are the only ones with headers, for which a framer allocates a compressor of about 1 MiB. A
	// temporary framer writes them, so that the compressor can be garbage collected while the tunnel lasts.
	opener, err := newFramer(s.conn, nil)
	if err != nil {
		return err
	}
	if err := opener.Write(
		&spdy.SynStreamFrame{StreamId: errorStreamID, Headers: s.headers("error"), CFHeader: spdy.ControlFrameHeader{Flags: spdy.ControlFlagFin}},
		&spdy.SynStreamFrame{StreamId: dataStreamID, Headers: s.headers("data")},
	); err != nil {
		return err
	}

	for !s.accepted && s.reported == nil {
		if s.dataEnded {
			return farEndError("the far end turned down the data stream")
		}
		if _, err := s.readFrame(); err != nil {
			return err
		}
	}
	return nil
}

func (s *spdyChannel) headers(streamType string) http.Header {
	return http.Header{"streamtype": {streamType}, "port": {strconv.Itoa(s.port)}, "requestid": {"0"}}
}

func (s *spdyChannel) send(p []byte) error {
	return s.framer.Write(&spdy.DataFrame{StreamId: dataStreamID, Data: p})
}

func (s *spdyChannel) ping() error { return s.framer.Write(&spdy.PingFrame{Id: pingID}) }

func (s *spdyChannel) next() (io.Reader, error) {
	for !s.dataEnded && s.reported == nil {
		data, err := s.readFrame()
		if err != nil {
			return nil, err
		}
		if len(data) > 0 {
			return bytes.NewReader(data), nil
		}
	}
	// A container runtime closes the data stream first, and only then sends the reason on the error stream. So wait
	// briefly for that reason.
	_ = s.conn.SetReadDeadline(time.Now().Add(causeWait))
	for !s.errorEnded && s.reported == nil {
		if _, err := s.readFrame(); err != nil {
			break
		}
	}
	switch {
	case s.reported != nil:
		return nil, s.reported
	case s.cut:
		return nil, errCut
	default:
		return nil, io.EOF
	}
}

// readFrame handles one frame, and returns the pod's bytes if it has any.
func (s *spdyChannel) readFrame() (data []byte, _ error) {
	frame, err := s.framer.Read()
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, errCut
	} else if err != nil {
		return nil, err
	}
	switch frame := frame.(type) {
	case *spdy.SynReplyFrame:
		s.accepted = s.accepted || frame.StreamId == dataStreamID
		if frame.CFHeader.Flags&spdy.ControlFlagFin != 0 {
			s.end(frame.StreamId)
		}
	case *spdy.DataFrame:
		if frame.Flags&spdy.DataFlagFin != 0 {
			s.end(frame.StreamId)
		}
		if frame.StreamId == dataStreamID {
			data = frame.Data
		} else if frame.StreamId == errorStreamID && len(frame.Data) > 0 {
			s.reported = newFarEndError(frame.Data)
		}
	case *spdy.RstStreamFrame:
		s.cut = s.cut || frame.StreamId == dataStreamID && !s.dataEnded
		s.end(frame.StreamId)
	case *spdy.PingFrame:
		if frame.Id != pingID {
			s.answer(func() { _ = s.framer.Write(frame) }) // A broken socket shows in the next read.
		}
	case *spdy.GoAwayFrame:
		s.cut = s.cut || !s.dataEnded
		s.dataEnded, s.errorEnded = true, true
	}
	return data, nil
}

func (s *spdyChannel) end(id spdy.StreamId) {
	s.dataEnded = s.dataEnded || id == dataStreamID
	s.errorEnded = s.errorEnded || id == errorStreamID
}
