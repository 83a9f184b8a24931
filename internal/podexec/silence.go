package podexec

import (
	"net"
	"sync/atomic"
	"time"
)

// watchedConn fails a read during which nothing at all arrives for some time.
type watchedConn struct {
	net.Conn
	// silence is 0 for no limit. It belongs to whoever reads.
	silence time.Duration
	// reading is when the read under way began, or nil.
	reading atomic.Pointer[time.Time]
}

func (c *watchedConn) limitSilence(limit time.Duration) { c.silence = limit }

// quietFor returns how long the read under way has been waiting, or 0.
func (c *watchedConn) quietFor() time.Duration {
	if since := c.reading.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

func (c *watchedConn) Read(p []byte) (int, error) {
	c.reading.Store(new(time.Now()))
	defer c.reading.Store(nil)
	if c.silence > 0 {
		_ = c.SetReadDeadline(time.Now().Add(c.silence)) // A Profile's own Dial may have no deadlines.
	}
	return c.Conn.Read(p)
}
