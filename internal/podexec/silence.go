package podexec

import (
	"net"
	"time"
)

// watchedConn fails a read during which nothing at all arrives for some time.
type watchedConn struct {
	net.Conn
	// silence is 0 for no limit. It belongs to whoever reads.
	silence time.Duration
}

func (c *watchedConn) limitSilence(limit time.Duration) { c.silence = limit }

func (c *watchedConn) Read(p []byte) (int, error) {
	if c.silence > 0 {
		_ = c.SetReadDeadline(time.Now().Add(c.silence)) // A Profile's own Dial may have no deadlines.
	}
	return c.Conn.Read(p)
}
