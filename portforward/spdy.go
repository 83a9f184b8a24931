package portforward

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/moby/spdystream/spdy"
)

const (
	spdyUpgrade = "SPDY/3.1"

	errorStreamID spdy.StreamId = 1
	dataStreamID  spdy.StreamId = 3
)

type spdyProtocol struct{}

func (spdyProtocol) String() string { return "SPDY" }

func (spdyProtocol) prepare(req *http.Request, _ int) {
	req.Method = http.MethodPost
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", spdyUpgrade)
	req.Header.Set("X-Stream-Protocol-Version", "portforward.k8s.io")
}

func (spdyProtocol) upgrade(conn net.Conn, req *http.Request, port int) (*http.Response, stream, error) {
	resp, reader, err := exchange(conn, req)
	if err != nil {
		return nil, nil, err
	}
	if resp.StatusCode != http.StatusSwitchingProtocols || !strings.EqualFold(resp.Header.Get("Upgrade"), spdyUpgrade) {
		return resp, nil, nil
	}
	s := &spdyStream{conn: conn, port: port}
	s.framer, err = spdy.NewFramer(&s.pending, reader)
	if err != nil {
		return nil, nil, err
	}
	return resp, s, nil
}

// exchange sends a request and reads its response. The reader has what follows.
func exchange(conn net.Conn, req *http.Request) (*http.Response, *bufio.Reader, error) {
	if err := req.Write(conn); err != nil {
		return nil, nil, err
	}
	reader := bufio.NewReaderSize(conn, readBufferSize)
	resp, err := http.ReadResponse(reader, req)
	if err != nil {
		return nil, nil, err
	}
	// The real body is not closed, since that would read it to its end.
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxText))
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return resp, reader, nil
}

// spdyStream is a SPDY session with one data stream and its error stream. It
// uses spdystream's framer without its Connection, which costs a dozen
// goroutines and lets the end of the data overtake the error that explains it.
type spdyStream struct {
	answerer
	conn   net.Conn
	port   int
	framer *spdy.Framer

	// writeMu is held across a write: sends and answers to pings take turns.
	writeMu sync.Mutex
	pending frameBuffer

	// These belong to open, and after it to receive.
	accepted              bool
	dataEnded, errorEnded bool
	cut                   bool // The data ended without the pod having finished.
	reported              error
}

// open asks for both streams at once, and waits until the data stream is
// accepted: the server drops data that it gets before that.
func (s *spdyStream) open() error {
	// These are the only frames with headers. A framer of their own lets the
	// header compressor, about 1 MiB, be collected.
	var request bytes.Buffer
	framer, err := spdy.NewFramer(&request, nil)
	if err != nil {
		return err
	}
	for _, frame := range []*spdy.SynStreamFrame{
		{StreamId: errorStreamID, Headers: s.headers("error"), CFHeader: spdy.ControlFrameHeader{Flags: spdy.ControlFlagFin}},
		{StreamId: dataStreamID, Headers: s.headers("data")},
	} {
		if err := framer.WriteFrame(frame); err != nil {
			return err
		}
	}
	if _, err := request.WriteTo(s.conn); err != nil {
		return err
	}

	for !s.accepted && s.reported == nil {
		if s.dataEnded {
			return farEndError("the far end turned down the data stream")
		}
		if err := s.next(io.Discard); err != nil {
			return err
		}
	}
	return nil
}

func (s *spdyStream) headers(streamType string) http.Header {
	return http.Header{"streamtype": {streamType}, "port": {strconv.Itoa(s.port)}, "requestid": {"0"}}
}

func (s *spdyStream) send(p []byte) error {
	return s.write(&spdy.DataFrame{StreamId: dataStreamID, Data: p})
}

func (s *spdyStream) write(frame spdy.Frame) error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if err := s.framer.WriteFrame(frame); err != nil {
		return err
	}
	return s.pending.flush(s.conn)
}

func (s *spdyStream) receive(w io.Writer) error {
	for !s.dataEnded && s.reported == nil {
		if err := s.next(w); err != nil {
			return err
		}
	}
	// Runtimes close the data stream first, and then say why.
	_ = s.conn.SetReadDeadline(time.Now().Add(causeWait))
	for !s.errorEnded && s.reported == nil {
		if s.next(io.Discard) != nil {
			break
		}
	}
	switch {
	case s.reported != nil:
		return s.reported
	case s.cut:
		return errCut
	default:
		return io.EOF
	}
}

// next handles one frame.
func (s *spdyStream) next(w io.Writer) error {
	frame, err := s.framer.ReadFrame()
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errCut
	} else if err != nil {
		return err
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
			_, err = w.Write(frame.Data)
		} else if frame.StreamId == errorStreamID && len(frame.Data) > 0 {
			s.reported = newFarEndError(frame.Data)
		}
	case *spdy.RstStreamFrame:
		s.cut = s.cut || frame.StreamId == dataStreamID && !s.dataEnded
		s.end(frame.StreamId)
	case *spdy.PingFrame:
		s.answer(func() { _ = s.write(frame) }) // A broken socket shows in the next read.
	case *spdy.GoAwayFrame:
		s.cut = s.cut || !s.dataEnded
		s.dataEnded, s.errorEnded = true, true
	}
	return err
}

func (s *spdyStream) end(id spdy.StreamId) {
	s.dataEnded = s.dataEnded || id == dataStreamID
	s.errorEnded = s.errorEnded || id == errorStreamID
}

// frameBuffer gathers the framer's small writes into one, and holds no memory
// between frames.
type frameBuffer []byte

func (b *frameBuffer) Write(p []byte) (int, error) {
	*b = append(*b, p...)
	return len(p), nil
}

func (b *frameBuffer) flush(w io.Writer) error {
	_, err := w.Write(*b)
	*b = nil
	return err
}
