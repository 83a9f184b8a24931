package etcdconn

import (
	"bytes"
	"io"
	"net"
	"slices"
	"testing"

	"golang.org/x/net/http2"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// recorded is a socket that reads from one buffer and writes to another.
type recorded struct {
	net.Conn
	in, out bytes.Buffer
}

func (r *recorded) Read(p []byte) (int, error)  { return r.in.Read(p) }
func (r *recorded) Write(p []byte) (int, error) { return r.out.Write(p) }

func frames(t *testing.T, write ...func(*http2.Framer) error) []byte {
	var out bytes.Buffer
	framer := http2.NewFramer(&out, nil)
	for _, frame := range write {
		testutil.NoError(t, frame(framer))
	}
	return out.Bytes()
}

func TestOnlyTheFirstAcknowledgementIsKeptFromTheServer(t *testing.T) {
	// The bytes around this setting look like an acknowledgement.
	settings := func(f *http2.Framer) error {
		return f.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 1 << 24})
	}
	window := func(f *http2.Framer) error { return f.WriteWindowUpdate(0, 1<<20) }
	data := func(f *http2.Framer) error { return f.WriteData(1, false, settingsAck) }
	ack := (*http2.Framer).WriteSettingsAck

	written := append([]byte(http2.ClientPreface), frames(t, settings, window, data, ack, data, ack)...)
	want := append([]byte(http2.ClientPreface), frames(t, settings, window, data, data, ack)...)
	for size := 1; size <= len(written); size++ {
		socket := &recorded{}
		conn := withDefaultSettings(socket)
		for piece := range slices.Chunk(written, size) {
			if n, err := conn.Write(piece); n != len(piece) || err != nil {
				t.Fatalf("wrote %d of %d bytes: %v", n, len(piece), err)
			}
		}
		if !bytes.Equal(socket.out.Bytes(), want) {
			t.Fatalf("in pieces of %d bytes, the server got\n%x, want\n%x", size, socket.out.Bytes(), want)
		}
	}
}

func TestTheDefaultSettingsComeBeforeTheServers(t *testing.T) {
	socket := &recorded{}
	socket.in.WriteString("the server's")
	want := append(frames(t, func(f *http2.Framer) error { return f.WriteSettings() }), "the server's"...)
	if got := testutil.Must(io.ReadAll(withDefaultSettings(socket))); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}
