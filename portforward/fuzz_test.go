package portforward_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil/fuzz"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// checkFailure accepts only a connection error that is fit to print. A time limit
// that has run out means that the code was stuck, since the far end has hung up.
func checkFailure(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, remoteerr.ErrConnection) {
		t.Fatalf("got %v, want a connection error at once", err)
	}
	fuzz.CheckMessage(t, err.Error())
}

// Whatever the far end sends, reading ends and invents no bytes.
func FuzzFraming(f *testing.F) {
	for _, tc := range framings {
		f.Add(tc.protocol == spdy, []byte(tc.wire))
	}
	f.Fuzz(func(t *testing.T, useSPDY bool, wire []byte) {
		protocol := webSocket
		if useSPDY {
			protocol = spdy
		}
		data, err := play(t, protocol, func(conn net.Conn) { fuzz.Send(conn, wire) })
		if err != nil {
			checkFailure(t, err)
		}
		fuzz.CheckSent(t, data, wire)
	})
}

// Whatever the requests for an upgrade are answered with, the dial ends.
func FuzzUpgrade(f *testing.F) {
	const badRequest = "HTTP/1.1 400 Bad Request\r\n\r\n"
	for _, answer := range []string{
		spdyAccepted + spdyStart,
		"HTTP/1.1 401 Unauthorized\r\n\r\n" + `{"kind": "Status", "code": 401, "message": "Unauthorized"}`,
		"HTTP/1.1 403 Forbidden\r\n\r\n" + `{"kind": "Status", "message": "no\n\u001b[2J"}`,
		"HTTP/1.1 404 Not Found\r\nContent-Length: 18\r\n\r\npod does not exist",
		"HTTP/1.1 502 Bad Gateway\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n",
		"HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n",
		"TTP/0" + strings.Repeat("\x96", 3000), // net/http quotes a malformed line whole.
	} {
		f.Add([]byte(answer), []byte(answer))
		f.Add([]byte(badRequest), []byte(answer))
	}
	f.Fuzz(func(t *testing.T, toWebSocket, toOthers []byte) {
		conn, err := tryDial(t, newDialer(t, fuzz.OverPipes(func(conn net.Conn, r *http.Request) {
			if r.Header.Get("Upgrade") == webSocket {
				fuzz.Send(conn, toWebSocket)
			} else {
				fuzz.Send(conn, toOthers)
			}
		})))
		if err != nil {
			checkFailure(t, err)
			return
		}
		_ = conn.Close()
	})
}
