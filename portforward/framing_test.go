package portforward_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	frames "github.com/moby/spdystream/spdy"

	"github.com/goetcdpool/go-etcdpool/internal/testutil/fuzz"
)

const spdyAccepted = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n"

// scripted opens a tunnel whose far end agrees to the upgrade, and is then left to script.
func scripted(t *testing.T, protocol string, script func(net.Conn)) (net.Conn, error) {
	return tryDial(t, newDialer(t, fuzz.OverPipes(func(conn net.Conn, r *http.Request) {
		if fuzz.AgreeTo(protocol, conn, r) {
			script(conn)
		}
	})))
}

// play returns what a reader gets from a far end that follows script and hangs up.
func play(t *testing.T, protocol string, script func(net.Conn)) ([]byte, error) {
	conn, err := scripted(t, protocol, script)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return io.ReadAll(iotest.OneByteReader(conn))
}

// The first bytes of WebSocket frames.
const (
	wsFragment = 0x02
	wsRest     = 0x80
	wsBinary   = 0x82
	wsClose    = 0x88
	wsPing     = 0x89
	wsPong     = 0x8a
)

func wsFrame(kind byte, payload string) string {
	return string([]byte{kind, byte(len(payload))}) + payload
}

func spdyData(id uint32, flags frames.DataFlags, payload string) string {
	header := binary.BigEndian.AppendUint32(nil, id)
	return string(binary.BigEndian.AppendUint32(header, uint32(flags)<<24|uint32(len(payload)))) + payload
}

func spdyControl(frame frames.Frame) string {
	var wire bytes.Buffer
	framer, err := frames.NewFramer(&wire, nil)
	if err == nil {
		err = framer.WriteFrame(frame)
	}
	if err != nil {
		panic(err)
	}
	return wire.String()
}

var (
	wsStart = wsFrame(wsBinary, "\x00\x4b\x09") + wsFrame(wsBinary, "\x01\x4b\x09")
	wsEnd   = wsFrame(wsClose, "\x03\xe8")

	spdyStart = spdyControl(&frames.SynReplyFrame{StreamId: 3})
	spdyEnd   = spdyData(3, frames.DataFlagFin, "") + spdyData(1, frames.DataFlagFin, "")
	spdyPing  = spdyControl(&frames.PingFrame{Id: 2})
	spdyReset = spdyControl(&frames.RstStreamFrame{StreamId: 3, Status: frames.Cancel})
)

var framings = []struct {
	name, protocol, wire string
	data, failure        string // No failure means an orderly end.
}{
	{"orderly", webSocket, wsStart + wsFrame(wsBinary, "\x00ab") + wsEnd, "ab", ""},
	{"port prefix in pieces", webSocket, wsFrame(wsBinary, "\x00\x4b") + wsFrame(wsBinary, "\x00\x09ab") + wsEnd, "ab", ""},
	{"empty messages", webSocket, wsStart + wsFrame(wsBinary, "") + wsFrame(wsBinary, "\x00") + wsFrame(wsBinary, "\x01") + wsEnd, "", ""},
	{"fragments", webSocket, wsStart + wsFrame(wsFragment, "\x00a") + wsFrame(wsRest, "b") + wsEnd, "ab", ""},
	{"pings whose answers are not read", webSocket, wsStart + strings.Repeat(wsFrame(wsPing, "")+wsFrame(wsBinary, "\x00a"), 100) + wsEnd, strings.Repeat("a", 100), ""},
	{"cut between frames", webSocket, wsStart + wsFrame(wsBinary, "\x00ab"), "ab", "the tunnel was cut"},
	{"cut in a frame", webSocket, wsStart + wsFrame(wsBinary, "\x00abc")[:5], "ab", "the tunnel was cut"},
	{"going away", webSocket, wsStart + wsFrame(wsClose, "\x03\xe9"), "", "going away"},
	{"unknown channel", webSocket, wsStart + wsFrame(wsBinary, "\x07ab"), "", "unknown channel 7"},
	{"untidy error text", webSocket, wsStart + wsFrame(wsBinary, "\x01two\nlines \xff\x1b[2J"), "", "two lines ??[2J"},

	{"orderly", spdy, spdyStart + spdyData(3, 0, "ab") + spdyEnd, "ab", ""},
	{"data on the last frame", spdy, spdyStart + spdyData(3, frames.DataFlagFin, "ab"), "ab", ""},
	{"reset after the end", spdy, spdyStart + spdyData(3, frames.DataFlagFin, "ab") + spdyReset, "ab", ""},
	{"another stream's data", spdy, spdyStart + spdyData(5, 0, "ab") + spdyEnd, "", ""},
	{"pings whose answers are not read", spdy, spdyStart + strings.Repeat(spdyPing+spdyData(3, 0, "a"), 100) + spdyEnd, strings.Repeat("a", 100), ""},
	{"cut between frames", spdy, spdyStart + spdyData(3, 0, "ab"), "ab", "the tunnel was cut"},
	{"cut in a frame", spdy, spdyStart + spdyData(3, 0, "ab")[:9], "", "the tunnel was cut"},
	{"reset", spdy, spdyStart + spdyData(3, 0, "ab") + spdyReset, "ab", "the tunnel was cut"},
	{"going away", spdy, spdyStart + spdyControl(&frames.GoAwayFrame{}), "", "the tunnel was cut"},
	{"stream turned down", spdy, spdyReset, "", "turned down the data stream"},
	{"error before the stream", spdy, spdyData(1, 0, "too slow"), "", "too slow"},
	{"error after a reset", spdy, spdyStart + spdyReset + spdyData(1, 0, "no sandbox"), "", "no sandbox"},
}

func TestOnlyAnOrderlyEndIsEOF(t *testing.T) {
	for _, tc := range framings {
		t.Run(tc.protocol+"/"+tc.name, func(t *testing.T) {
			data, err := play(t, tc.protocol, func(conn net.Conn) { fmt.Fprint(conn, tc.wire) })
			if string(data) != tc.data {
				t.Errorf("read %q, want %q", data, tc.data)
			}
			if (err == nil) != (tc.failure == "") || err != nil && !strings.Contains(err.Error(), tc.failure) {
				t.Errorf("error = %v, want %q", err, tc.failure)
			}
		})
	}
}

func TestPingsAreAnswered(t *testing.T) {
	eachProtocol(t, func(t *testing.T, protocol string) {
		start, ping, want, size := spdyStart, spdyPing, spdyPing, len(spdyPing)
		if protocol == webSocket {
			start, ping, want, size = wsStart, wsFrame(wsPing, ""), string([]byte{wsPong, 0x80}), 6 // A random mask follows.
		}
		answers := make(chan string, 2)
		_, err := scripted(t, protocol, func(conn net.Conn) {
			_ = conn.SetDeadline(time.Now().Add(patience))
			fmt.Fprint(conn, start)
			for range cap(answers) {
				fmt.Fprint(conn, ping)
				answer := make([]byte, size)
				_, _ = io.ReadFull(conn, answer)
				answers <- string(answer)
			}
		})
		if err != nil {
			t.Fatal(err)
		}
		for range cap(answers) {
			if got := <-answers; !strings.HasPrefix(got, want) {
				t.Errorf("answer = %q, want %q", got, want)
			}
		}
	})
}
