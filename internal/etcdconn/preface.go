package etcdconn

import (
	"bytes"
	"net"
	"slices"
)

// HTTP/2 lets a client send requests before it has the server's settings, and go
// by the defaults meanwhile (RFC 9113, section 3.4). gRPC waits, which costs each
// dial a round trip.

const (
	clientPrefaceSize = 24
	frameHeaderSize   = 9
)

var (
	defaultSettings = []byte{0, 0, 0, 4, 0, 0, 0, 0, 0} // a SETTINGS frame that changes nothing
	settingsAck     = []byte{0, 0, 0, 4, 1, 0, 0, 0, 0}
)

// prefaced gives gRPC the default settings as the server's first frame, and keeps
// its acknowledgement from the server. The real settings follow as an update.
type prefaced struct {
	net.Conn
	unread []byte // the reader's own
	// The writer's own. It holds all back until the acknowledgement, which is due at once.
	held         []byte
	acknowledged bool
}

func withDefaultSettings(conn net.Conn) net.Conn {
	return &prefaced{Conn: conn, unread: defaultSettings}
}

func (c *prefaced) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *prefaced) Write(p []byte) (int, error) {
	if c.acknowledged {
		return c.Conn.Write(p)
	}
	c.held = append(c.held, p...)
	for at := clientPrefaceSize; at+frameHeaderSize <= len(c.held); {
		header := c.held[at : at+frameHeaderSize]
		if bytes.Equal(header, settingsAck) {
			rest := slices.Delete(c.held, at, at+frameHeaderSize)
			c.held, c.acknowledged = nil, true
			if _, err := c.Conn.Write(rest); err != nil {
				return 0, err
			}
			break
		}
		at += frameHeaderSize + (int(header[0])<<16 | int(header[1])<<8 | int(header[2]))
	}
	return len(p), nil
}
