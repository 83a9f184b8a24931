package rules

import (
	"errors"
	"slices"

	"golang.org/x/net/http2"
	"k8s.io/apimachinery/pkg/types"
)

// This file decides which of an API connection's sockets may carry callers' requests. Behind
// one address, a further socket may lead to another cluster than the first one did.

// Sockets is what is known of all the sockets of one connection.
type Sockets struct {
	// Identity is the first UID of the namespace kube-system that a reply has shown, or empty.
	Identity types.UID
	HTTP1    bool
	// OneShot is set if the server closes each socket after one response, so no socket can be checked before use.
	OneShot bool
}

// Socket is what is known of one socket.
type Socket struct {
	// First is set if the socket was opened while there was no other. Used is set once it has had a response.
	First, Used bool
	// Identity is the UID that a reply on this socket has shown, or empty.
	Identity types.UID
	// Checked is set once the socket has been asked for the UID, whatever the answer was.
	// CheckedAgainst is the connection's Identity at that time.
	Checked        bool
	CheckedAgainst types.UID
}

// Trusts reports whether a socket may carry a caller's request with no further check.
func (all Sockets) Trusts(s Socket) bool {
	switch {
	case s.Identity != "":
		return !all.Contradicts(s.Identity)
	case all.OneShot && !s.Used:
		return true
	case s.Checked:
		// The server was asked for the UID and did not show it, so asking again would not help. The socket is trusted,
		// unless the connection has learned its Identity since that check.
		return s.CheckedAgainst == all.Identity
	default:
		// If the connection has no Identity, there is nothing to compare with. A further HTTP/2 socket is checked all
		// the same, because the reply brings the socket's limit on concurrent streams.
		return all.Identity == "" && (all.HTTP1 || s.First)
	}
}

// Contradicts reports whether a UID is known to be another cluster's.
func (all Sockets) Contradicts(shown types.UID) bool {
	return shown != "" && all.Identity != "" && shown != all.Identity
}

// IsOneShot returns the new value of OneShot after an HTTP/1 response on a socket. closes is set if the server closes
// the socket after this response. Ordinary servers also do so after an error or after many responses, so only a close
// after a socket's first response, with status 200, sets OneShot.
func (all Sockets) IsOneShot(s Socket, code int, closes bool) bool {
	return closes && (all.OneShot || !s.Used && code == statusOK)
}

// Unsent reports whether an error from a socket proves that the server has not acted on the request. That is so if the
// server has reset the request's own stream with REFUSED_STREAM. It is also so if [TurnedAway] reports true. A GOAWAY
// frame with the code REFUSED_STREAM is not enough, because the server may have acted on the streams that it had
// already accepted.
func Unsent(err error) bool {
	var reset http2.StreamError
	return TurnedAway(err) || errors.As(err, &reset) && reset.Code == http2.ErrCodeRefusedStream
}

// TurnedAway reports whether err says that an HTTP/2 socket took no more requests, so that the server has not seen the
// failed request. Go 1.26 does not export these errors. If a later Go words them differently, the request counts as
// maybe sent, and a mutation is not repeated.
func TurnedAway(err error) bool {
	return slices.Contains([]string{
		"http2: Transport received Server's graceful shutdown GOAWAY",
		"http2: client conn not usable",
		"http2: client conn could not be established",
	}, err.Error())
}

// RoomForStreams returns how many lasting streams, such as watches, may use a socket to an etcd member that allows limit
// streams at once. A connection's first socket keeps room for callers' calls. A further socket needs room only for a probe.
func RoomForStreams(limit int64, first bool) int64 {
	if first {
		return max(limit-max(limit/4, 8), 0)
	}
	return max(limit-1, 1)
}
