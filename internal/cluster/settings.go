package cluster

import (
	"context"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/events"
	"github.com/goetcdpool/go-etcdpool/internal/metrics"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Settings are what all clusters of a pool share. etcdpool.Options explains
// those that users set.
type Settings struct {
	rules.Timings
	// Budget bounds a whole call that has no deadline, and QueueLimit that call's wait
	// for the rate limit. QueueLimitWithDeadline bounds the wait of a call that has a deadline.
	Budget                             Budget
	QueueLimit, QueueLimitWithDeadline time.Duration
	Breaker                            breaker.Options

	UserAgent       string
	QPS             float32
	Burst           int
	WrapTransport   func(http.RoundTripper) http.RoundTripper
	EtcdDialOptions []grpc.DialOption

	Slots   *admission.Slots
	Rereads *admission.Rate
	Hub     *events.Hub
	Metrics *metrics.Collector // nil if there are none
	Logger  logr.Logger

	// dials is how long those take that work, over all clusters.
	dials latency
}

// Owner does the two jobs that need the packages above this one. Each runs on a
// goroutine of its own, under no lock, and must end when ctx does.
type Owner interface {
	// ReadProfile returns the cluster's profile, or a connection error.
	ReadProfile(ctx context.Context) (*Profile, error)
	// WatchPods sends the cluster the job's results.
	WatchPods(ctx context.Context, job state.WatchPods)
}

// Profile is how a cluster's credentials are read and its servers are reached.
type Profile struct {
	state.Profile
	Loader kubeconfig.Loader
	// APIDial opens the sockets to the API server, and DirectDial those of a
	// DirectRoute or a fallback. Either may be nil.
	APIDial, DirectDial apiconn.DialFunc
}
