package stream

import (
	"io"
	"sync"

	"github.com/gorilla/websocket"
	"github.com/moby/spdystream/spdy"
)

// This file has what tunnels and commands share once their protocol has been agreed.

const (
	// chunkSize is the most that one frame carries to the pod.
	chunkSize = 32 << 10
	// readBufferSize only has to fit frame headers: larger reads bypass the buffer.
	readBufferSize = 256
)

// framer reads and writes SPDY frames. It is used in place of spdystream's Connection, which costs a dozen goroutines.
// A Connection can also deliver events out of order: it may report that the data stream has ended before it delivers
// the message on the error stream that says why.
type framer struct {
	frames *spdy.Framer
	conn   io.Writer

	// mu is held during a write, so that frames never interleave.
	mu      sync.Mutex
	pending frameBuffer
}

// newFramer returns a framer that writes to conn, and reads from reader.
func newFramer(conn io.Writer, reader io.Reader) (f *framer, err error) {
	f = &framer{conn: conn}
	f.frames, err = spdy.NewFramer(&f.pending, reader)
	return f, err
}

// Read returns the next frame. Calls must not overlap.
func (f *framer) Read() (spdy.Frame, error) {
	frame, err := f.frames.ReadFrame()
	if err != nil {
		return nil, err // spdystream v0.5 returns a nil pointer in a Frame that is not nil.
	}
	return frame, nil
}

// Write sends frames in one write. The first frame that has headers allocates a compressor of about 1 MiB, which lasts
// as long as the framer.
func (f *framer) Write(frames ...spdy.Frame) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer func() { f.pending = nil }()
	for _, frame := range frames {
		if err := f.frames.WriteFrame(frame); err != nil {
			return err
		}
	}
	_, err := f.conn.Write(f.pending)
	return err
}

// frameBuffer gathers the small writes that make up a frame.
type frameBuffer []byte

func (b *frameBuffer) Write(p []byte) (int, error) {
	*b = append(*b, p...)
	return len(p), nil
}

// pingAnswerer replies to pings on a goroutine of its own. If the reading goroutine wrote the replies, it could block
// on a full socket and stop reading. That would deadlock with a peer that is blocked in the same way.
//
// The goroutine runs only while there is a reply to send, so an idle tunnel does
// not pay for it. Only the latest reply waits, so a flood of pings uses no memory.
type pingAnswerer struct {
	done sync.WaitGroup

	mu      sync.Mutex
	next    func() // sends the reply that is waiting; nil if there is none
	running bool   // whether the goroutine will call take again
}

// answer arranges for write to be called, unless a later ping comes first.
func (a *pingAnswerer) answer(write func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.next = write
	if !a.running {
		a.running = true
		a.done.Go(func() {
			for write := a.take(); write != nil; write = a.take() {
				write()
			}
		})
	}
}

// take returns the reply that is waiting. If it returns nil, the goroutine must end.
func (a *pingAnswerer) take() func() {
	a.mu.Lock()
	defer a.mu.Unlock()
	write := a.next
	a.next, a.running = nil, write != nil
	return write
}

// awaitPongs returns when no reply is being sent.
func (a *pingAnswerer) awaitPongs() { a.done.Wait() }

// sendOnChannel sends at most chunkSize bytes, after their channel's number.
// Calls must not overlap.
func sendOnChannel(ws *websocket.Conn, channel byte, p []byte) error {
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
