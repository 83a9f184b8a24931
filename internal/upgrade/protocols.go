package upgrade

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/gorilla/websocket"
)

// This file has the two upgrades themselves, whatever the streams then carry.

const (
	// ChunkSize is the most that one frame carries to the pod.
	ChunkSize = 32 << 10
	// readBufferSize only has to fit frame headers: larger reads bypass the buffer.
	readBufferSize = 256

	spdyUpgrade = "SPDY/3.1"
)

// AskForSPDY makes a request ask for SPDY, and for a protocol within it.
func AskForSPDY(req *http.Request, protocol string) {
	req.Method = http.MethodPost
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", spdyUpgrade)
	req.Header.Set("X-Stream-Protocol-Version", protocol)
}

// SPDY sends such a request. The reader of frames is nil unless the server agreed.
func SPDY(conn net.Conn, req *http.Request) (*http.Response, io.Reader, error) {
	resp, reader, err := exchange(conn, req)
	if err != nil || resp.StatusCode != http.StatusSwitchingProtocols || !strings.EqualFold(resp.Header.Get("Upgrade"), spdyUpgrade) {
		return resp, nil, err
	}
	return resp, reader, nil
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
	body, _ := io.ReadAll(io.LimitReader(resp.Body, MaxText))
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return resp, reader, nil
}

// AskForWebSocket makes a request ask for a WebSocket with a subprotocol.
func AskForWebSocket(req *http.Request, subprotocol string) {
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", "websocket")
	req.Header.Set("Sec-WebSocket-Protocol", subprotocol)
}

var frameBuffers sync.Pool

// WebSocket sends such a request. The WebSocket is nil unless the server agreed to
// the subprotocol. It leaves the replies to pings to answerer.
func WebSocket(conn net.Conn, req *http.Request, subprotocol string, answerer *Answerer) (*http.Response, *websocket.Conn, error) {
	dialer := websocket.Dialer{
		NetDial:        dialed{conn}.Dial,
		ReadBufferSize: readBufferSize,
		// A message must fit in one frame: the runtimes' WebSocket server takes
		// each fragment for a message of its own.
		WriteBufferSize: 1 + ChunkSize,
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
	case ws.Subprotocol() != subprotocol:
		return resp, nil, nil
	}
	ws.SetCloseHandler(func(int, string) error { return nil }) // An answer could block.
	ws.SetPingHandler(func(data string) error {
		// No deadline: one that passed in the middle of a frame would ruin the stream.
		answerer.Answer(func() { _ = ws.WriteControl(websocket.PongMessage, []byte(data), time.Time{}) })
		return nil
	})
	return resp, ws, nil
}

// SendOnChannel sends at most ChunkSize bytes, after their channel's number.
// Calls must not overlap.
func SendOnChannel(ws *websocket.Conn, channel byte, p []byte) error {
	message, err := ws.NextWriter(websocket.BinaryMessage)
	if err != nil {
		return err
	}
	if _, err := message.Write([]byte{channel}); err != nil {
		return err
	}
	if _, err := message.Write(p); err != nil {
		return err
	}
	return message.Close()
}
