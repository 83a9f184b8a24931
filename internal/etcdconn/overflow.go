package etcdconn

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// This file keeps watches, keep-alives and snapshots from using up the streams that a server allows on one socket,
// which would block every call and probe. When the socket is nearly full, further streams go to overflow connections
// to the same member.
//
// Each client keeps a watch stream of its own. If clients shared one, a progress request from one client would act on
// the watches of all, and on etcd 3.4 could make them skip events.

// ErrNoRoom marks the failure to open a stream because the sockets are full, and no further socket could be opened.
var ErrNoRoom = errors.New("the member allows no more streams on this socket, and a further socket failed")

// overflow is the part of a Conn that places its streams.
type overflow struct {
	// dialling holds a value while an overflow connection is being opened, so that waiting streams share that dial.
	dialling chan struct{}
	tending  sync.WaitGroup

	mu    sync.Mutex
	conns []*Conn
}

// connForStream returns c or one of its overflow connections, and counts a stream there until ctx ends.
func (c *Conn) connForStream(ctx context.Context) (*Conn, error) {
	if found := c.findRoom(ctx); found != nil {
		return found, nil
	}
	select {
	case c.overflow.dialling <- struct{}{}:
		defer func() { <-c.overflow.dialling }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if found := c.findRoom(ctx); found != nil {
		return found, nil
	}
	extra, err := c.DialAgain(ctx)
	if err == nil {
		if err = c.addOverflow(ctx, extra); err == nil {
			return extra, nil
		}
		extra.Close()
	}
	return nil, fmt.Errorf("%w: %s", ErrNoRoom, printable.Cause(err))
}

// findRoom is like connForStream, but returns nil if a dial is needed.
func (c *Conn) findRoom(ctx context.Context) *Conn {
	c.overflow.mu.Lock()
	defer c.overflow.mu.Unlock()
	for _, on := range append([]*Conn{c}, c.overflow.conns...) {
		if on.streams < rules.RoomForStreams(on.streamLimit.get(), on == c) && (on == c || on.usable.Err() == nil) {
			c.countStream(ctx, on)
			return on
		}
	}
	return nil
}

// countStream counts a stream on a connection until ctx ends. c.overflow.mu must be held.
func (c *Conn) countStream(ctx context.Context, on *Conn) {
	on.streams++
	context.AfterFunc(ctx, func() {
		c.overflow.mu.Lock()
		defer c.overflow.mu.Unlock()
		on.streams--
	})
}

// addOverflow takes extra into use for a stream that lasts until ctx ends. The pool takes the stream's messages for those of
// c's member, so extra must lead to that very member. Behind a load balancer it may not.
func (c *Conn) addOverflow(ctx context.Context, extra *Conn) error {
	c.overflow.mu.Lock()
	defer c.overflow.mu.Unlock()
	switch {
	case c.open.Err() != nil:
		return errors.New("the connection has closed")
	case c.greeted.member != 0 && extra.greeted != c.greeted:
		return fmt.Errorf("it leads to member %x, not to %x", extra.greeted.member, c.greeted.member)
	}
	c.overflow.conns = append(c.overflow.conns, extra)
	c.countStream(ctx, extra)
	c.overflow.tending.Go(func() { c.tend(extra) })
	return nil
}

// tend checks an overflow connection at every ProbeInterval, and closes it once it is unused or silent, or c has closed.
// Its watches then resume as they do after any lost connection.
func (c *Conn) tend(extra *Conn) {
	ctx, stop := task.Until(c.open, extra.usable)
	defer stop()
	for keep := true; keep; keep = ctx.Err() == nil && !c.retireIfUnused(extra) && extra.answers(ctx) {
		task.Pause(ctx, c.shared.Timings.ProbeInterval, nil)
	}
	extra.Close()
	c.overflow.mu.Lock()
	defer c.overflow.mu.Unlock()
	c.overflow.conns = slices.DeleteFunc(c.overflow.conns, func(other *Conn) bool { return other == extra })
}

// retireIfUnused reports whether extra has no stream, and if so keeps new streams off it.
func (c *Conn) retireIfUnused(extra *Conn) bool {
	c.overflow.mu.Lock()
	defer c.overflow.mu.Unlock()
	if extra.streams == 0 {
		extra.retire()
	}
	return extra.streams == 0
}

// answers reports whether anything arrives on the connection during a probe.
func (c *Conn) answers(ctx context.Context) bool {
	ctx, cancel := c.shared.Clock.WithTimeout(ctx, c.shared.Timings.ProbeTimeout)
	defer cancel()
	began := time.Now()
	_, err := c.Probe(ctx)
	return err == nil || c.LastRead().After(began)
}

// wait returns once the overflow connections have closed. Their Conn's socket must be closed already.
func (o *overflow) wait() {
	o.mu.Lock() // This waits for an addOverflow that saw the socket open. No later one starts a goroutine.
	o.conns = nil
	o.mu.Unlock()
	o.tending.Wait()
}

// streamLimit learns how many concurrent streams a server allows, which gRPC does not tell its user. HTTP/2 has a
// server begin with a SETTINGS frame, and the limit is one of the settings.
type streamLimit struct {
	// head is all that has been read while that frame is incomplete. Only the socket's reader uses head and known.
	head  []byte
	known bool
	limit atomic.Int64 // 0 for none
}

// maxFirstFrame is the largest frame that HTTP/2 lets a server send before the client has allowed more.
const maxFirstFrame = 1 << 14

// observe takes the next bytes that the server has sent.
func (l *streamLimit) observe(p []byte) {
	if l.known {
		return
	}
	l.head = append(l.head, p...)
	framer := http2.NewFramer(nil, bytes.NewReader(l.head))
	framer.SetMaxReadFrameSize(maxFirstFrame)
	frame, err := framer.ReadFrame()
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return
	}
	l.head, l.known = nil, true
	if settings, ok := frame.(*http2.SettingsFrame); ok {
		limit, _ := settings.Value(http2.SettingMaxConcurrentStreams)
		l.limit.Store(int64(limit))
	}
}

func (l *streamLimit) get() int64 { return cmp.Or(l.limit.Load(), math.MaxUint32) }
