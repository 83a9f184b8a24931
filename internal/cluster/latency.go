package cluster

import (
	"sync/atomic"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// latency is how long something has been taking. The zero value is ready.
type latency struct {
	average atomic.Int64
	latest  task.Stamp
}

func (l *latency) recent() time.Duration {
	return rules.RecentLatency(time.Duration(l.average.Load()), time.Since(l.latest.Time()))
}

// note takes no lock, so if two do it at once, one may be left out.
func (l *latency) note(took time.Duration) {
	l.average.Store(int64(rules.NextLatency(l.recent(), took)))
	l.latest.Touch()
}

// Took notes how long a caller's API request was under way.
func (conn *Connection) Took(d time.Duration) { conn.latency.note(d) }
