package apiclient

import (
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// flow shows whether the bytes of a response are arriving. On a slow link that
// is known long before a whole page or event is.
type flow struct {
	// unanswered is the request that waits for its response's headers, if one does.
	unanswered atomic.Pointer[http.Request]
	// moved is when a read of the body last began or ended.
	moved task.Stamp
	// read is the read under way, or nil.
	read atomic.Pointer[read]
	// began has a value if a read has begun since it was last emptied.
	began chan struct{}
}

// read is a read of the body. If wake is set, a new goroutine calls it afterwards.
type read struct{ wake func() }

var plainRead = &read{}

func newFlow() *flow {
	f := &flow{began: make(chan struct{}, 1)}
	f.moved.Touch()
	return f
}

// drySince reports whether the reader has waited for a byte from t until now.
func (f *flow) drySince(t time.Time) bool {
	return f.read.Load() != nil && !f.moved.Time().After(t)
}

// wakeAfterRead has a new goroutine call wake when the read under way has ended.
// It reports false if there is no such read.
func (f *flow) wakeAfterRead(wake func()) bool { return f.read.CompareAndSwap(plainRead, &read{wake}) }

// measure returns body, with its reads shown by f. A nil flow shows nothing.
func (f *flow) measure(body io.ReadCloser) io.ReadCloser {
	if f == nil {
		return body
	}
	return measuredBody{ReadCloser: body, flow: f}
}

type measuredBody struct {
	io.ReadCloser
	flow *flow
}

func (b measuredBody) Read(p []byte) (int, error) {
	b.flow.moved.Touch()
	b.flow.read.Store(plainRead)
	select {
	case b.flow.began <- struct{}{}:
	default:
	}
	n, err := b.ReadCloser.Read(p)
	b.flow.moved.Touch()
	ended := b.flow.read.Swap(nil)
	if ended.wake != nil {
		go ended.wake()
	}
	return n, err
}
