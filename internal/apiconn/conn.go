// Package apiconn is one cluster's connection to its API server: a transport
// that outlives credentials and sockets, and the lists, watches and tunnels
// that run over it.
package apiconn

import (
	"context"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Config binds a Conn to its cluster. No function may block for long.
type Config struct {
	keeper.Settings
	keeper.Hooks
	Cluster     string
	CallTimeout time.Duration
	// QPS is negative for no limit.
	QPS       float32
	Burst     int
	UserAgent string
	// Dialer returns the function that opens sockets, or nil for the default.
	Dialer        func() func(ctx context.Context, network, address string) (net.Conn, error)
	WrapTransport func(http.RoundTripper) http.RoundTripper
	// OnLink is called before a new connection serves anyone.
	OnLink func(Change)
	// OnRestore is called when the cluster has gone back to an earlier state.
	OnRestore func()
}

// Change is how a new connection differs from the one before it.
type Change struct {
	// Moved is set if the server or the proxy is another.
	Moved bool
	// Replaced is set if the cluster is another.
	Replaced bool
}

// Credentials say where the API server is and how to authenticate to it.
type Credentials struct {
	Kubeconfig *kubeconfig.API
	// Server, if set, is dialled directly in place of the kubeconfig's.
	Server string
}

// Origin names where the credentials came from.
func (c Credentials) Origin() string { return c.Kubeconfig.Origin() }

type (
	held = keeper.Held[*session]
	call = keeper.Call[Credentials, *session]
)

// Conn keeps a connection to one API server until its context ends.
type Conn struct {
	*keeper.Keeper[Credentials, *session]
	keeper.Subject
	cfg     Config
	ctx     context.Context
	limiter *rate.Limiter
	streams atomic.Int64 // callers' open watches, logs and tunnels

	mu sync.Mutex
	// grant lasts until the credentials are withdrawn. It holds callers' tunnels open.
	grant  context.Context
	revoke context.CancelCauseFunc
	// era lasts until the cluster is found to have been restored.
	era    context.Context
	endEra context.CancelFunc

	// The keeper's loop owns these. They describe the latest session.
	path     string
	identity types.UID
}

// New returns a Conn that dials once it is offered credentials.
func New(ctx context.Context, cfg Config) *Conn {
	c := &Conn{cfg: cfg, ctx: ctx, Subject: keeper.Subject{Cluster: cfg.Cluster, Target: remoteerr.APIServer}}
	c.grant, c.revoke = context.WithCancelCause(ctx)
	c.era, c.endEra = context.WithCancel(ctx)
	c.limiter = rate.NewLimiter(rate.Inf, 0)
	if cfg.QPS > 0 {
		c.limiter = rate.NewLimiter(rate.Limit(cfg.QPS), cfg.Burst)
	}
	c.Keeper = keeper.New(ctx, keeper.Config[Credentials, *session]{
		Settings: cfg.Settings,
		Subject:  c.Subject,
		Hooks:    cfg.Hooks,
		Open:     c.open,
		OnLink:   c.onLink,
		Absorb:   (*session).absorb,
		Strict:   true,
	})
	return c
}

func (c *Conn) onLink(s *session) {
	change := Change{Moved: c.path != "" && c.path != s.path, Replaced: differ(c.identity, s.identity)}
	c.path = s.path
	if s.identity != "" {
		c.identity = s.identity
	}
	c.cfg.OnLink(change)
}

// Withdraw takes the credentials away, and closes all that was opened with them.
func (c *Conn) Withdraw(cause *keeper.Error) {
	c.Keeper.Withdraw(cause)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.revoke(cause)
	c.grant, c.revoke = context.WithCancelCause(c.ctx)
}

func (c *Conn) currentEra() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.era
}

// restored ends an era. One follower's position may show a restore that
// another's does not, and all of them must list afresh.
func (c *Conn) restored(era context.Context) {
	c.cfg.OnRestore()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.era == era {
		c.endEra()
		c.era, c.endEra = context.WithCancel(c.ctx)
	}
}

// differ reports whether two identities are both known and not the same.
func differ(a, b types.UID) bool { return a != "" && b != "" && a != b }

// Busy reports whether a caller has a stream open.
func (c *Conn) Busy() bool { return c.streams.Load() > 0 }

// RESTConfig returns a copy of the credentials that work now.
func (c *Conn) RESTConfig(ctx context.Context) (*rest.Config, error) {
	h, err := c.Ready(ctx)
	if err != nil {
		return nil, err
	}
	return c.restConfig(h.Link.login.Load().credentials), nil
}

func (c *Conn) restConfig(credentials Credentials) *rest.Config {
	config := credentials.Kubeconfig.RESTConfig()
	if credentials.Server != "" {
		config.Host, config.ServerName = credentials.Server, ""
		config.Proxy = http.ProxyURL(nil)
	}
	config.UserAgent, config.QPS, config.Burst = c.cfg.UserAgent, c.cfg.QPS, c.cfg.Burst
	config.Dial = c.cfg.Dialer()
	if c.cfg.WrapTransport != nil {
		config.Wrap(c.cfg.WrapTransport)
	}
	return config
}

// pause waits for wake, but no longer than the keeper needs to reach a verdict.
func (c *Conn) pause(ctx context.Context, wake <-chan struct{}) {
	task.Pause(ctx, c.cfg.Patience(), wake)
}
