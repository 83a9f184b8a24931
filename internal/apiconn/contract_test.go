package apiconn

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/net/http2"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// net/http does not export the errors that rules.Unsent must recognise.
func TestNetHTTPSaysWhichRequestsAServerHasNotActedOn(t *testing.T) {
	for name, tt := range map[string]struct {
		answer func(*http2.Framer) error
		unsent bool
	}{
		"a GOAWAY that leaves the request out": {func(f *http2.Framer) error { return f.WriteGoAway(0, http2.ErrCodeNo, nil) }, true},
		"a refusal of the request's stream":    {func(f *http2.Framer) error { return f.WriteRSTStream(1, http2.ErrCodeRefusedStream) }, true},
		"a GOAWAY that covers the request":     {func(f *http2.Framer) error { return f.WriteGoAway(1, http2.ErrCodeRefusedStream, nil) }, false},
		"a reset of the request's stream":      {func(f *http2.Framer) error { return f.WriteRSTStream(1, http2.ErrCodeProtocol) }, false},
	} {
		listener := testutil.Listen(t)
		go answerFirstRequest(listener, tt.answer)
		transport := &http.Transport{Protocols: new(http.Protocols)}
		transport.Protocols.SetUnencryptedHTTP2(true)
		conn := testutil.Must(transport.NewClientConn(t.Context(), "http", listener.Addr().String()))
		if conn.Available() <= 1 {
			t.Errorf("a new HTTP/2 socket has room for %d requests, as one of HTTP/1 does", conn.Available())
		}
		_, err := conn.RoundTrip(testutil.Must(http.NewRequestWithContext(t.Context(), http.MethodDelete, "http://server/", nil)))
		if err == nil || rules.Unsent(err) != tt.unsent {
			t.Errorf("%s: got %v", name, err)
		}
		if strings.Contains(name, "GOAWAY") && conn.Available() != 0 {
			t.Errorf("%s: the socket still has room for %d requests", name, conn.Available())
		}
		_ = conn.Close()
	}
}

func answerFirstRequest(listener net.Listener, answer func(*http2.Framer) error) {
	conn, err := listener.Accept()
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	_, _ = io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
	framer := http2.NewFramer(conn, conn)
	_ = framer.WriteSettings()
	for frame, err := framer.ReadFrame(); err == nil; frame, err = framer.ReadFrame() {
		if frame.Header().Type == http2.FrameHeaders {
			_ = answer(framer)
			_ = conn.(*net.TCPConn).CloseWrite()
		}
	}
}
