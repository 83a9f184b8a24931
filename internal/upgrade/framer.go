package upgrade

import (
	"io"
	"sync"

	"github.com/moby/spdystream/spdy"
)

// Framer reads and writes SPDY frames. It stands in for spdystream's Connection,
// which costs a dozen goroutines and lets the end of one stream overtake the
// error on another that explains it.
type Framer struct {
	frames *spdy.Framer
	conn   io.Writer

	// mu is held across a write: writers take turns.
	mu      sync.Mutex
	pending frameBuffer
}

// NewFramer returns a Framer that writes to conn, and reads from reader.
func NewFramer(conn io.Writer, reader io.Reader) (f *Framer, err error) {
	f = &Framer{conn: conn}
	f.frames, err = spdy.NewFramer(&f.pending, reader)
	return f, err
}

// Read returns the next frame. Calls must not overlap.
func (f *Framer) Read() (spdy.Frame, error) {
	frame, err := f.frames.ReadFrame()
	if err != nil {
		return nil, err // spdystream v0.5 returns a nil pointer in a Frame that is not nil.
	}
	return frame, nil
}

// Write sends frames in one piece. The first that has headers costs about 1 MiB,
// for as long as the Framer lasts.
func (f *Framer) Write(frames ...spdy.Frame) error {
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
