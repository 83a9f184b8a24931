package apiconn

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"
)

func TestAFailedWireEndsItsConnectionAndIsStillClosedWithIt(t *testing.T) {
	near, far := net.Pipe()
	w := newWires(func(context.Context, string, string) (net.Conn, error) { return near, nil })
	only, err := w.dialWire(t.Context(), "tcp", "pipe")
	if err != nil {
		t.Fatal(err)
	}

	only.writeOff()
	if w.Usable().Err() == nil {
		t.Error("the connection is usable with no wire that works")
	}
	w.Close()
	_ = far.SetReadDeadline(time.Now())
	if _, err := far.Read(nil); !errors.Is(err, io.EOF) {
		t.Errorf("the far end reads %v, want EOF", err)
	}
}
