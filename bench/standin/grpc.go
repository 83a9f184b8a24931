package standin

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strconv"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// This file has as much of gRPC as small unary calls need. An HTTP/2 server from a
// library sends the same frames, but hands each call between four goroutines, and
// a fleet's probes would then take more CPU here than in what is measured.

const (
	// prefixSize covers a message's flag for compression, and its length.
	prefixSize = 5
	// windowStep is how much is received before the client's window is topped up.
	windowStep = 4 << 10
)

// A service answers a request, or returns an error with a gRPC status.
type service func(method string, request []byte) (reply []byte, _ error)

// grpcConn is the server's end of a connection. Its replies are too small to
// need the client's leave.
type grpcConn struct {
	conn   net.Conn
	answer service
	framer *http2.Framer
	// out takes what framer writes, and block what headers does. Neither can fail.
	out, block bytes.Buffer
	headers    *hpack.Encoder
	calls      map[uint32]*call
	received   uint32
}

// call is one whose request has not arrived whole.
type call struct {
	method string
	body   []byte
}

// serveGRPC returns when the connection has ended.
func serveGRPC(conn net.Conn, answer service) error {
	c := &grpcConn{conn: conn, answer: answer, calls: map[uint32]*call{}}
	c.framer, c.headers = http2.NewFramer(&c.out, conn), hpack.NewEncoder(&c.block)
	c.framer.ReadMetaHeaders = hpack.NewDecoder(4<<10, nil)
	_ = c.framer.WriteSettings()
	if err := c.flush(); err != nil {
		return err
	}
	preface := make([]byte, len(http2.ClientPreface))
	if _, err := io.ReadFull(conn, preface); err != nil || string(preface) != http2.ClientPreface {
		return errors.Join(errors.New("the client does not speak HTTP/2"), err)
	}
	for {
		frame, err := c.framer.ReadFrame()
		if err != nil {
			return err
		}
		c.handle(frame)
		if err := c.flush(); err != nil {
			return err
		}
	}
}

func (c *grpcConn) flush() error {
	_, err := c.out.WriteTo(c.conn)
	return err
}

func (c *grpcConn) handle(frame http2.Frame) {
	switch f := frame.(type) {
	case *http2.SettingsFrame:
		if !f.IsAck() {
			_ = c.framer.WriteSettingsAck()
		}
	case *http2.PingFrame:
		if !f.IsAck() {
			_ = c.framer.WritePing(true, f.Data)
		}
	case *http2.MetaHeadersFrame:
		c.calls[f.StreamID] = &call{method: f.PseudoValue("path")}
	case *http2.RSTStreamFrame:
		delete(c.calls, f.StreamID)
	case *http2.DataFrame:
		if c.received += f.Length; c.received >= windowStep {
			_ = c.framer.WriteWindowUpdate(0, c.received)
			c.received = 0
		}
		if call := c.calls[f.StreamID]; call != nil && call.add(f.Data()) {
			delete(c.calls, f.StreamID)
			c.reply(f.StreamID, call)
		}
	}
}

// add reports whether the request is whole.
func (c *call) add(data []byte) bool {
	c.body = append(c.body, data...)
	return len(c.body) >= prefixSize && len(c.body)-prefixSize >= int(binary.BigEndian.Uint32(c.body[1:]))
}

func (c *grpcConn) reply(stream uint32, to *call) {
	reply, err := c.answer(to.method, to.body[prefixSize:])
	c.writeHeaders(stream, false, hpack.HeaderField{Name: ":status", Value: "200"}, hpack.HeaderField{Name: "content-type", Value: "application/grpc"})
	if err == nil {
		_ = c.framer.WriteData(stream, false, append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(reply))), reply...))
	}
	_ = c.flush() // As etcd does, and the client pays for each read. The next flush fails too.
	outcome := status.Convert(err)
	c.writeHeaders(stream, true,
		hpack.HeaderField{Name: "grpc-status", Value: strconv.Itoa(int(outcome.Code()))}, hpack.HeaderField{Name: "grpc-message", Value: outcome.Message()})
}

func (c *grpcConn) writeHeaders(stream uint32, last bool, fields ...hpack.HeaderField) {
	c.block.Reset()
	for _, field := range fields {
		_ = c.headers.WriteField(field)
	}
	_ = c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: c.block.Bytes(), EndHeaders: true, EndStream: last})
}

var errUnimplemented = status.Error(codes.Unimplemented, "a stand-in cannot serve this call")

// unary decodes a request and encodes its reply. answer reports false for a request that it cannot serve.
func unary[T any, Request interface {
	*T
	protoadapt.MessageV1
}, Reply protoadapt.MessageV1](body []byte, answer func(Request) (Reply, bool)) ([]byte, error) {
	request := Request(new(T))
	if err := proto.Unmarshal(body, protoadapt.MessageV2Of(request)); err != nil {
		return nil, status.Error(codes.InvalidArgument, "the request cannot be decoded")
	}
	reply, ok := answer(request)
	if !ok {
		return nil, errUnimplemented
	}
	return proto.Marshal(protoadapt.MessageV2Of(reply))
}
