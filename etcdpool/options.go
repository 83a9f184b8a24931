package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/events"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Options configure a pool. Only Credentials is required: every other zero
// value is a production default.
//
// The timeouts do not count time that this process loses while it is stopped or short of CPU. A caller's deadline and
// Cache.MaxStaleness do count that time. If a hook such as ProfileFor or a Dial panics, the panic and its stack become
// the error of the cluster that the hook was called for. That covers every hook that can fail, a transform and a gRPC
// interceptor. A panic in an event handler, an index function or a gRPC stats handler ends the process.
type Options struct {
	// Credentials reads the Secrets, usually as a [kubeconfig.Secrets]. It may be nil if Profile has a RESTConfig, and
	// etcd needs no Secret.
	Credentials kubeconfig.Source

	// Profile says where each cluster keeps its credentials and how its etcd is
	// reached. The default is [Kubeadm].
	Profile Profile
	// ProfileFor, if set, chooses each cluster's profile in place of Profile.
	// It runs before every read of the cluster's Secrets, concurrently for
	// different clusters, and must return when ctx ends.
	//
	// To keep the pool from dialling, return an error from [remoteerr.New] with the reason NotReady or NotManaged. To
	// make the pool forget the cluster, use the reason Closed. Any other error leaves working connections alone, unless
	// their Secrets are deleted. Call [Pool.Refresh] when ProfileFor's answer has changed.
	ProfileFor func(ctx context.Context, cluster types.NamespacedName) (Profile, error)

	// Scheme serves the controller-runtime clients. Default: client-go's.
	Scheme *runtime.Scheme
	// Cache shapes the informers.
	Cache CacheOptions
	// Logger gets a line for each change of state. Default: none.
	Logger logr.Logger
	// Metrics, if set, holds the pool's metrics until it is closed.
	Metrics prometheus.Registerer
	// MetricsName is the value of the metrics' label "pool". Default: "default", and "default-2" and so on for further
	// pools on the same registry.
	MetricsName string
	// WrapTransport, if set, wraps the transport of each API connection and tunnel, for tracing. It sees the requests
	// as they are sent, credentials included. It also sees the pool's own probes.
	WrapTransport func(http.RoundTripper) http.RoundTripper
	// EtcdDialOptions are added to each etcd connection, for interceptors and
	// stats handlers. They see the requests as they are sent, a login's password included. The pool's own dialer
	// and TLS settings prevail, and a retry policy is ignored.
	EtcdDialOptions []grpc.DialOption
	// UserAgent defaults to client-go's, which names the program.
	UserAgent string
	// QPS and Burst limit the API requests to one cluster, over all its
	// clients. Default: 20 and 30. A negative QPS is no limit.
	QPS   float32
	Burst int
	// MaxQueueWait is the longest that an API call waits for the QPS limit. A call that would be admitted later than
	// that, or too near its deadline, fails at once with a [remoteerr.OverloadError]. Default: 30 s for a call with no
	// deadline, and otherwise what the deadline allows. A negative value is no limit.
	//
	// A call with no deadline ends within max(MaxQueueWait, 2×DialTimeout + 2 s) +
	// max(APITimeout, EtcdTimeout), however it spends the time. By default that is 45 s.
	MaxQueueWait time.Duration

	// DialTimeout bounds making one connection. It also bounds ProfileFor, and
	// each read of a cluster's kubeconfig or etcd Secrets. Default: 10 s.
	DialTimeout time.Duration
	// APITimeout bounds one attempt at an API call, other than a watch or a log. It also bounds how long a call with no
	// deadline goes on retrying when the server answers with Retry-After. Default: 10 s.
	APITimeout time.Duration
	// EtcdTimeout bounds the time that members have to answer an etcd call, and each chunk of a snapshot. Time spent
	// waiting for a connection does not count towards it. A defragmentation has until its context's deadline, or else
	// 10 min. Default: 15 s.
	EtcdTimeout time.Duration
	// ProbeInterval is how often the pool probes the API connection, and each connection to a member that has had no
	// recent traffic. Default: 10 s.
	ProbeInterval time.Duration
	// ProbeTimeout is how long a connection may be silent before it is given up. Raise it for networks that stall now
	// and then. Default: 5 s.
	ProbeTimeout time.Duration
	// RefreshInterval is how often the pool reads the Secrets again, and tries a new connection beside each working
	// connection, even if nothing is wrong. A tunnel to a member is tried every third interval. The first wait is up
	// to half shorter, so that clusters spread out. Default: 5 min.
	RefreshInterval time.Duration
	// RefreshQPS limits, over the whole pool, the refreshes that failures set
	// off. Clusters that have just begun to fail go first. Default: 10.
	RefreshQPS float32
	// IdleTimeout is how long a cluster keeps its sockets and informers with no call, no watch and no [Pool.Connect]. A
	// cluster whose Secrets have been gone for this long loses them too, even if it is in use. Clients that callers
	// have kept reconnect on their next use. Default: 30 min.
	//
	// A cluster that is evicted for its Secrets also loses its watches and handlers. If it has an owner in kcpadapter, it
	// reconnects when they return.
	IdleTimeout time.Duration
	// ConcurrentDials limits how many dials and reads of Secrets are under way at start-up or after a common outage. A
	// dial or read that waits for a silent server soon stops counting towards the limit. Routine checks, and retries of
	// failing servers, use only spare capacity and delay no other work. Default: 64.
	ConcurrentDials int
	// Breaker tunes the breakers: one for each API server and etcd member.
	Breaker breaker.Options
	// Limits bound what one cluster can make the pool hold.
	Limits Limits
}

// Limits bound what one cluster can make the pool hold. Past a limit, that cluster's call or cached read fails with the
// reason TooLarge, and the error names the field to raise. Decoded objects take several times their bytes in memory.
type Limits struct {
	// ResponseBytes bounds one response of the API server, other than a watch or a log, after decompression. It also
	// bounds one message from etcd, for which the error is gRPC's ResourceExhausted. Default: 256 MiB.
	ResponseBytes int
	// ListBytes bounds all the pages of an informer's list together. An informer also lists again once the watch events
	// since its last list add up to that many bytes. Default: 1 GiB.
	ListBytes int
	// Members bounds the number of members that a cluster's [Route] may lead to. It also bounds the size of the list of
	// etcd's pods, to Members times 128 KiB. Default: 32.
	Members int
}

var errNoCredentials = errors.New("Options.Credentials is nil: set it to kubeconfig.Secrets{Reader: ...}")

func (o Options) complete() (Options, error) {
	if o.Credentials == nil {
		if o.Profile.RESTConfig == nil {
			return o, errNoCredentials
		}
		o.Credentials = kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) { return nil, errNoCredentials })
	}
	if secrets, ok := o.Credentials.(kubeconfig.Secrets); ok && secrets.Reader == nil {
		return o, errors.New("Options.Credentials has no Reader: give it a client of the management cluster")
	}
	if err := o.Profile.validate(); err != nil {
		return o, fmt.Errorf("Options.Profile: %w", err)
	}
	if o.Scheme == nil {
		o.Scheme = scheme.Scheme
	}
	o.UserAgent = cmp.Or(o.UserAgent, rest.DefaultKubernetesUserAgent())
	o.QPS = cmp.Or(o.QPS, 20)
	err := errors.Join(
		positive("Burst", &o.Burst, 30),
		positive("DialTimeout", &o.DialTimeout, 10*time.Second),
		positive("APITimeout", &o.APITimeout, 10*time.Second),
		positive("EtcdTimeout", &o.EtcdTimeout, 15*time.Second),
		positive("ProbeInterval", &o.ProbeInterval, 10*time.Second),
		positive("ProbeTimeout", &o.ProbeTimeout, 5*time.Second),
		positive("RefreshInterval", &o.RefreshInterval, 5*time.Minute),
		positive("IdleTimeout", &o.IdleTimeout, 30*time.Minute),
		positive("Cache.ListTimeout", &o.Cache.ListTimeout, 5*time.Minute),
		positive("Cache.SyncPeriod", &o.Cache.SyncPeriod, 0),
		positive("ConcurrentDials", &o.ConcurrentDials, 64),
		positive("RefreshQPS", &o.RefreshQPS, 10),
		positive("Limits.ResponseBytes", &o.Limits.ResponseBytes, 256<<20),
		positive("Limits.ListBytes", &o.Limits.ListBytes, 1<<30),
		positive("Limits.Members", &o.Limits.Members, 32),
	)
	// Each part is capped, so that the sum cannot overflow.
	staleness := 2*min(max(o.ProbeInterval, time.Second), task.Never/2) + min(o.ProbeTimeout, task.Never)
	err = errors.Join(err, positive("Cache.MaxStaleness", &o.Cache.MaxStaleness, staleness))
	return o, err
}

// positive fails if an option is negative, and gives the option its default if it is zero.
func positive[T int | float32 | time.Duration](name string, option *T, fallback T) error {
	if *option < 0 {
		return fmt.Errorf("the option %s is %v: it must be positive, or zero for the default", name, *option)
	}
	*option = cmp.Or(*option, fallback)
	return nil
}

func (o *Options) settings() *cluster.Settings {
	clock := new(task.Clock)
	s := &cluster.Settings{
		Timings: rules.Timings{
			DialTimeout: o.DialTimeout, ProbeTimeout: o.ProbeTimeout, ProbeInterval: o.ProbeInterval,
			RefreshInterval: min(o.RefreshInterval, task.Never/2), IdleTimeout: o.IdleTimeout,
			Jitter: task.Jitter, Spread: task.Spread,
		},
		Breaker: o.Breaker, MaxMembers: o.Limits.Members, MaxResponseBytes: o.Limits.ResponseBytes,
		UserAgent: o.UserAgent, QPS: o.QPS, Burst: o.Burst, WrapTransport: o.WrapTransport, EtcdDialOptions: o.EtcdDialOptions,
		Clock: clock, Slots: admission.NewSlots(o.ConcurrentDials, clock.Late), Rereads: admission.NewRate(o.RefreshQPS, max(1, int(2*o.RefreshQPS))),
		Hub: events.NewHub(), Logger: o.Logger,
	}
	s.QueueLimit, s.QueueLimitWithDeadline = cmp.Or(o.MaxQueueWait, 30*time.Second), cmp.Or(o.MaxQueueWait, task.Never)
	if o.MaxQueueWait < 0 {
		s.QueueLimit, s.QueueLimitWithDeadline = task.Never, task.Never
	}
	// Each part is capped, so that the sum cannot overflow.
	s.Budget = cluster.Budget{Clock: clock, Limit: min(max(s.QueueLimit, s.MaxConnectWait()), task.Never) + min(max(o.APITimeout, o.EtcdTimeout), task.Never)}
	return s
}
