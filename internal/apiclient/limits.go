package apiclient

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file limits how much a cluster can make the pool hold. Bytes are counted after decompression.

// A Limit is a number of bytes, and the name of the option that sets it.
type Limit struct {
	Bytes  int
	Option string
}

// quota is a limit that one or more responses use up.
type quota struct {
	Limit
	what string // what is limited, for the error message: "the response", say
	used atomic.Int64
}

// on returns a body that fails once the quota is used up. A nil quota is no limit.
func (q *quota) on(body io.ReadCloser) io.ReadCloser {
	if q == nil {
		return body
	}
	return limitedBody{body, q}
}

type limitedBody struct {
	io.ReadCloser
	quota *quota
}

func (b limitedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if q := b.quota; q.used.Add(int64(n)) > int64(q.Bytes) {
		// Return no bytes with the error. If the bytes completed a value, a JSON decoder would return that value and
		// ignore the error.
		return 0, tooLarge("%s is over the limit of %d bytes: select fewer objects, or raise Options.%s", q.what, q.Bytes, q.Option)
	}
	return n, err
}

func tooLarge(format string, args ...any) error {
	return remoteerr.New(remoteerr.APIServer, remoteerr.TooLarge, fmt.Errorf(format, args...))
}

// maxEvent bounds the bytes of one event of a watch. No option raises it, because client-go decodes no larger event.
// The pool checks the size itself because client-go checks a JSON event only after reading all of it, and a server
// could send an event that never ends.
const maxEvent = 16 << 20

// eventStream is the body of a watch. It fails if an event is too large.
type eventStream struct {
	io.ReadCloser
	framing framing
	size    int // bytes so far of the event that is arriving
	// passed, if it is set, gets the bytes of the events, piece by piece. whole is set for an event's last piece.
	passed func(piece []byte, whole bool)
}

// eventsOf wraps the body of a watch in an eventStream for its encoding. It returns nil for a response in CBOR, where
// only a full decoder could find the end of an event.
func eventsOf(resp *http.Response) *eventStream {
	switch contentType := resp.Header.Get("Content-Type"); {
	case strings.HasPrefix(contentType, runtime.ContentTypeCBOR):
		return nil
	case isProtobuf(resp):
		return &eventStream{ReadCloser: resp.Body, framing: &lengthFraming{}}
	default:
		return &eventStream{ReadCloser: resp.Body, framing: &jsonFraming{}}
	}
}

func isProtobuf(resp *http.Response) bool {
	return strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeProtobuf)
}

func (s *eventStream) Read(p []byte) (int, error) {
	n, err := s.ReadCloser.Read(p)
	for rest := p[:n]; len(rest) > 0; {
		length, whole := s.framing.scan(rest)
		if s.size += length; s.size > maxEvent {
			return n - len(rest), tooLarge("an event of the watch is over the limit of %d bytes", maxEvent)
		}
		if s.passed != nil {
			s.passed(rest[:length], whole)
		}
		if rest = rest[length:]; whole {
			s.size = 0
		}
	}
	return n, err
}

// A framing finds where events end.
type framing interface {
	// scan returns how many of the next bytes belong to the event that is arriving, and whether they complete it.
	scan(p []byte) (length int, whole bool)
}

// lengthPrefix is the size of the length that comes before each event in protobuf.
const lengthPrefix = 4

type lengthFraming struct {
	prefix [lengthPrefix]byte
	seen   int64 // bytes so far of the present event, including its prefix
}

func (f *lengthFraming) scan(p []byte) (int, bool) {
	copy(f.prefix[min(f.seen, lengthPrefix):], p)
	if f.seen+int64(len(p)) >= lengthPrefix {
		if left := lengthPrefix + int64(binary.BigEndian.Uint32(f.prefix[:])) - f.seen; left <= int64(len(p)) {
			f.seen = 0
			return int(left), true
		}
	}
	f.seen += int64(len(p))
	return len(p), false
}

// jsonFraming finds the end of a JSON event by counting brackets. Looking for a newline would not do, because one JSON
// value can span any number of lines.
type jsonFraming struct {
	depth             int
	inString, escaped bool
}

func (f *jsonFraming) scan(p []byte) (int, bool) {
	for i, b := range p {
		switch {
		case f.escaped:
			f.escaped = false
		case b == '"':
			f.inString = !f.inString
		case f.inString:
			f.escaped = b == '\\'
		case b == '{', b == '[':
			f.depth++
		case b == '}', b == ']':
			if f.depth--; f.depth == 0 {
				return i + 1, true
			}
		}
	}
	return len(p), false
}
