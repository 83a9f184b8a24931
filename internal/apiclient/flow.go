package apiclient

import (
	"io"
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// flow shows whether the bytes of a response are arriving. On a slow link that
// is known long before a whole page or event is.
type flow struct {
	// moved is when a read of the body last began or ended.
	moved task.Stamp
	// afterRead is nil between reads. During one it is what follows, or &nothing.
	afterRead atomic.Pointer[func()]
	// began has a value if a read has begun since it was last emptied.
	began chan struct{}
}

var nothing func()

func newFlow() *flow {
	f := &flow{began: make(chan struct{}, 1)}
	f.moved.Touch()
	return f
}

// drySince reports whether the reader has waited for a byte from t until now.
func (f *flow) drySince(t time.Time) bool {
	return f.afterRead.Load() != nil && !f.moved.Time().After(t)
}

// wakeAfterRead has a new goroutine call wake when the read under way has ended.
// It reports false if there is no such read.
func (f *flow) wakeAfterRead(wake func()) bool { return f.afterRead.CompareAndSwap(&nothing, &wake) }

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
	b.flow.afterRead.Store(&nothing)
	select {
	case b.flow.began <- struct{}{}:
	default:
	}
	n, err := b.ReadCloser.Read(p)
	b.flow.moved.Touch()
	if wake := b.flow.afterRead.Swap(nil); wake != &nothing {
		go (*wake)()
	}
	return n, err
}
