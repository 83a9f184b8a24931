// Package fuzz is what the fuzz tests share: a far end that needs no socket, and
// the checks that hold for any input.
package fuzz

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"k8s.io/client-go/rest"
)

// maxMessage has room for two of a peer's texts, quoted.
const maxMessage = 10 << 10

// CheckMessage fails unless text is one short line that cannot drive a terminal.
func CheckMessage(t *testing.T, text string) {
	t.Helper()
	if len(text) > maxMessage || !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
		t.Fatalf("this message of %d bytes is not fit to print: %.2000q", len(text), text)
	}
}

// CheckSent fails unless each byte of data is in wire, in the same order.
func CheckSent(t *testing.T, data, wire []byte) {
	t.Helper()
	for _, b := range data {
		at := bytes.IndexByte(wire, b)
		if at < 0 {
			t.Fatalf("got %q, which was not sent", data)
		}
		wire = wire[at+1:]
	}
}

// OverPipes returns a config whose sockets are unbuffered pipes. The far end of
// each reads a request, calls answer, and hangs up.
func OverPipes(answer func(net.Conn, *http.Request)) *rest.Config {
	return &rest.Config{
		Host:  "http://pipe.invalid",
		Proxy: http.ProxyURL(nil),
		Dial: func(context.Context, string, string) (net.Conn, error) {
			near, far := net.Pipe()
			go func() {
				defer func() { _ = far.Close() }()
				if r, err := http.ReadRequest(bufio.NewReader(far)); err == nil {
					answer(far, r)
				}
			}()
			return near, nil
		},
	}
}

// Send writes wire, and meanwhile drops what arrives. A socket would buffer that, but
// over a pipe the two ends would wait for each other.
func Send(conn net.Conn, wire []byte) {
	go func() { _, _ = io.Copy(io.Discard, conn) }()
	_, _ = conn.Write(wire)
}

// AgreeTo grants r if it asks for that upgrade, and otherwise refuses it. With
// SPDY it also takes the first request for streams.
func AgreeTo(upgrade string, conn net.Conn, r *http.Request) bool {
	if r.Header.Get("Upgrade") != upgrade {
		_, _ = fmt.Fprint(conn, "HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
		return false
	}
	accept := sha1.Sum([]byte(r.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	_, _ = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n"+
		"X-Stream-Protocol-Version: %s\r\nSec-WebSocket-Protocol: %s\r\nSec-WebSocket-Accept: %s\r\n\r\n",
		upgrade, r.Header.Get("X-Stream-Protocol-Version"), r.Header.Get("Sec-WebSocket-Protocol"), base64.StdEncoding.EncodeToString(accept[:]))
	if upgrade != "websocket" {
		_, _ = conn.Read(make([]byte, 4096))
	}
	return true
}
