package cluster

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
	clienttransport "k8s.io/client-go/transport"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// dial opens a connection that lasts until life ends. previous is the connection that last served the link, or nil.
// dial calls progress when a server has answered.
func (c *Cluster) dial(life context.Context, job state.Dial, previous *Connection, progress func()) {
	var before *etcdconn.Conn
	var revision int64
	if previous != nil && previous.Etcd != nil {
		before, revision = previous.Etcd, previous.Etcd.Revision()
	}
	var began time.Time
	run := func(search searcher[opened]) (opened, error) {
		return twiceIfLate(life, c.Clock(), func() (opened, error) {
			ctx, cancel := c.Clock().WithTimeout(life, c.settings.DialTimeout)
			defer cancel()
			began = time.Now()
			return search.run(ctx, job.Search)
		})
	}

	var o opened
	var err error
	target := remoteerr.APIServer
	if credentials, isMember := job.Credentials.(state.EtcdCredentials); isMember {
		target = remoteerr.Etcd
		o, err = memberDial{cluster: c, credentials: credentials, previous: before, progress: progress}.open(life, run)
	} else {
		o, err = run(c.apiSearch(life, job, progress))
	}
	conn, result := o.conn, o.result
	result.ID, result.Err, result.RevisionBefore = job.ID, err, revision

	if life.Err() == nil {
		c.meter.Dialled(target, time.Since(began), result.Err)
	}
	if result.Err != nil {
		c.finish(job.ID, result)
		return
	}
	c.settings.dials.note(time.Since(began))
	wanted := c.adopt(job.Link, conn, result)
	if !wanted {
		conn.transport.Close()
	}
}

// opened is the result of a successful attempt: the connection, and what its greeting found.
type opened struct {
	conn   *Connection
	result state.Dialled
}

func (o opened) close() { o.conn.transport.Close() }

func (c *Cluster) probe(ctx context.Context, job state.Probe, conn *Connection) {
	began, result := time.Now(), state.Probed{ID: job.ID}
	ctx, cancel := c.Clock().WithTimeout(ctx, c.settings.ProbeTimeout)
	defer cancel()
	if conn.API != nil {
		result.Evidence = conn.API.Examine(ctx, job.First, c.settings.OverdueAfter())
		result.Err = result.Evidence.Err
	} else {
		result.Member, result.Err = conn.Etcd.Probe(ctx)
	}
	result.TimedOut = result.Err != nil && expired(ctx)
	result.Receiving = conn.transport.LastRead().After(began)
	c.finish(job.ID, result)
}

// apiSearch returns the searcher for a dial to the API server. It calls progress whenever a server has answered.
func (c *Cluster) apiSearch(life context.Context, job state.Dial, progress func()) searcher[opened] {
	var answered atomic.Bool
	return searcher[opened]{slots: c.settings.Slots, discard: opened.close, answered: answered.Load, try: func(ctx context.Context, attempt int) (opened, error) {
		api, err := c.newAPIConn(ctx, job.Credentials.(state.APICredentials))
		if err != nil {
			return opened{}, err
		}
		conn := &Connection{API: api, transport: api}
		if job.HeadStart && attempt == 0 {
			conn.headStart.Store(&headStart{})
			c.running.Go(func() { c.runHeadStart(life, job.ID, conn) })
		}
		server, err := api.Greet(ctx, c.settings.OverdueAfter(), func() {
			answered.Store(true)
			progress()
		})
		return opened{conn: conn, result: state.Dialled{Server: server}}, err
	}}
}

func (c *Cluster) newAPIConn(ctx context.Context, credentials state.APICredentials) (*apiconn.Conn, error) {
	config := c.restConfig(credentials)
	plugin, err := c.plugins.Take(credentials, config, c.settings.DialTimeout, &c.running)
	if err != nil {
		return nil, apiconn.Unusable(credentials.Origin(), err)
	}
	return apiconn.New(ctx, config, plugin, credentials.Origin(), c.settings.Timings, c.Clock())
}

// RESTConfig returns a copy of the API credentials that work now.
func (c *Cluster) RESTConfig(ctx context.Context) (*rest.Config, error) {
	l, err := c.API(ctx)
	if err != nil {
		return nil, err
	}
	return c.restConfig(l.Use.Credentials.(state.APICredentials)), nil
}

func (c *Cluster) restConfig(credentials state.APICredentials) *rest.Config {
	config := credentials.Kubeconfig.RESTConfig()
	if credentials.Server != "" {
		config.Host, config.ServerName = credentials.Server, ""
		config.Proxy = http.ProxyURL(nil)
	}
	config.UserAgent, config.QPS, config.Burst = c.settings.UserAgent, c.settings.QPS, c.settings.Burst
	if config.Dial == nil {
		config.Dial = c.latestProfile().APIDial
	}
	// The pool's wrapper is the innermost, so that it sees the requests as they are sent.
	if c.settings.WrapTransport != nil {
		config.WrapTransport = clienttransport.Wrappers(c.settings.WrapTransport, config.WrapTransport)
	}
	return config
}

// memberDial is a dial to an etcd member.
type memberDial struct {
	cluster     *Cluster
	credentials state.EtcdCredentials
	previous    *etcdconn.Conn // may be nil
	progress    func()
}

// open dials the member by calling run, which gives each search its own DialTimeout. A tunnel needs the API server,
// whose own dial may still be waiting for admission. So the first search fails at once if the API server is not
// connected. open then waits for the API server's dial and starts a second search. This way the wait does not count
// against DialTimeout.
func (d memberDial) open(life context.Context, run func(searcher[opened]) (opened, error)) (opened, error) {
	o, err := run(d.search(d.cluster.apiIfAtHand))
	if !errors.Is(err, errAPIAway) {
		return o, err
	}
	d.cluster.awaitAPIsOutcome(life)
	return run(d.search(d.cluster.API))
}

// search returns the searcher for the member. A tunnel gets the API server's link from api.
func (d memberDial) search(api linkSource) searcher[opened] {
	c := d.cluster
	if d.credentials.Endpoint.Fallback.Address != "" {
		api = c.API // The tunnel may wait for the API server, since the fallback is tried meanwhile.
	}
	return searcher[opened]{slots: c.settings.Slots, discard: opened.close, try: func(ctx context.Context, attempt int) (opened, error) {
		credentials, byFallback := d.credentials, attempt > 0 && d.credentials.Endpoint.Tunnelled()
		credentials.Endpoint = credentials.Endpoint.ForAttempt(attempt)
		conn, status, err := d.connect(ctx, credentials, api)
		if err != nil {
			return opened{}, err
		}
		conn.DialAgain = c.dialAgain(credentials)
		return opened{conn: &Connection{Etcd: conn, transport: conn}, result: state.Dialled{Member: status, ByFallback: byFallback}}, nil
	}}
}

// connect makes one attempt, at the endpoint in credentials.
func (d memberDial) connect(ctx context.Context, credentials state.EtcdCredentials, api linkSource) (*etcdconn.Conn, *state.MemberStatus, error) {
	socket, err := d.reach(ctx, credentials.Endpoint, api)
	if err != nil {
		return nil, nil, etcdconn.AttributeToMember(err, credentials.Endpoint)
	}
	return etcdconn.Open(ctx, socket, credentials, &d.cluster.etcd, d.previous, d.progress)
}

// dialAgain returns the function with which a member's connection opens further sockets for streams.
func (c *Cluster) dialAgain(credentials state.EtcdCredentials) func(context.Context) (*etcdconn.Conn, error) {
	return func(ctx context.Context) (*etcdconn.Conn, error) {
		ctx, cancel := c.Clock().WithTimeout(ctx, c.settings.DialTimeout)
		defer cancel()
		conn, _, err := memberDial{cluster: c, progress: func() {}}.connect(ctx, credentials, c.API)
		return conn, err
	}
}

func (d memberDial) reach(ctx context.Context, to state.Endpoint, api linkSource) (net.Conn, error) {
	if to.Tunnelled() {
		return d.cluster.tunnel(ctx, podPort{to.Pod, to.Port}, api, d.progress)
	}
	dial := d.cluster.latestProfile().DirectDial
	if dial == nil {
		dial = etcdconn.Dialer(to).DialContext
	}
	return task.DialWithin(d.cluster.settings.DialTimeout, dial)(ctx, "tcp", to.Address)
}

var errAPIAway = errors.New("the API server is not connected")

// apiIfAtHand is a linkSource that does not wait.
func (c *Cluster) apiIfAtHand(context.Context) (*Link, error) {
	if l := c.Snapshot().APILink(); l != nil {
		return l, nil
	}
	return nil, errAPIAway
}

// awaitAPIsOutcome waits until the API server either takes calls or refuses them.
func (c *Cluster) awaitAPIsOutcome(ctx context.Context) {
	c.WaitUntil(ctx, func(s *Snapshot) bool {
		c.endPause(&s.API)
		return s.APILink() != nil || s.Refusal(&s.API, time.Now()) != nil
	})
}
