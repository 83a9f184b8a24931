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
	moved   task.Stamp
	reading atomic.Bool
}

func newFlow() *flow {
	f := &flow{}
	f.moved.Touch()
	return f
}

// drySince reports whether the reader has waited for a byte from t until now.
func (f *flow) drySince(t time.Time) bool { return f.reading.Load() && !f.moved.Time().After(t) }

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
	b.flow.reading.Store(true)
	n, err := b.ReadCloser.Read(p)
	b.flow.moved.Touch()
	b.flow.reading.Store(false)
	return n, err
}
