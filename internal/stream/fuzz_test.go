package stream_test

import (
	"bytes"
	"net"
	"net/http"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/internal/testutil/fuzz"
)

func message(channel byte, data string) string {
	return string([]byte{0x82, byte(1 + len(data)), channel}) + data
}

func dataFrame(stream byte, data string) string {
	return string([]byte{0, 0, 0, stream, 0, 0, 0, byte(len(data))}) + data
}

// Whatever the far end sends, a command ends, invents no output, and succeeds only
// if it was told so.
func FuzzExec(f *testing.F) {
	const streamAccepted = "\x80\x03\x00\x02\x00\x00\x00\x13\x00\x00\x00\x01" + "\x78\x01\x00\x04\x00\xfb\xff\x00\x00\x00\x00" + "\x00\x00\x00\xff"
	for _, status := range []string{
		`{"status":"Success"}`,
		`{"status":"Failure","reason":"NonZeroExitCode","details":{"causes":[{"reason":"ExitCode","message":"3"}]}}`,
		`{"status":"Failure","message":"POST /exec?command=ls: no\n\u001b[2J"}`,
	} {
		f.Add(false, []byte(message(1, "out")+message(2, "err")+message(3, status[:9])+message(3, status[9:])))
		f.Add(true, []byte(streamAccepted+dataFrame(5, "out")+dataFrame(7, "err")+dataFrame(1, status)))
	}
	f.Fuzz(func(t *testing.T, useSPDY bool, wire []byte) {
		output, err := run(t, useSPDY, wire)
		fuzz.CheckSent(t, output, wire)
		if err != nil {
			fuzz.CheckMessage(t, err.Error())
		} else if !bytes.Contains(wire, []byte(`\`)) { // JSON has other ways to spell it.
			fuzz.CheckSent(t, []byte("Success"), wire)
		}
	})
}

func run(t *testing.T, useSPDY bool, wire []byte) ([]byte, error) {
	upgrade := "websocket"
	if useSPDY {
		upgrade = "SPDY/3.1"
	}
	config := fuzz.OverPipes(func(conn net.Conn, r *http.Request) {
		if fuzz.AgreeTo(upgrade, conn, r) {
			fuzz.Send(conn, wire)
		}
	})
	dialer, err := stream.New(config)
	if err != nil {
		t.Fatal(err)
	}
	var output bytes.Buffer
	session, err := dialer.PrepareExec(t.Context(), stream.Command{
		Pod: types.NamespacedName{Namespace: "ns", Name: "pod"}, Args: []string{"ls"}, Stdout: &output, Stderr: &output,
	})
	if err == nil {
		err = session.Run(t.Context(), stream.Limits{Clock: new(task.Clock), Connect: time.Hour, Ping: time.Hour, Silence: time.Hour})
	}
	return output.Bytes(), err
}
