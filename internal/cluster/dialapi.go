package cluster

import (
	"context"
	"net/http"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// apiSearch calls progress whenever a server has answered.
func (c *Cluster) apiSearch(life context.Context, job state.Dial, progress func()) searcher[opened] {
	var answered atomic.Bool
	return searcher[opened]{slots: c.Slots, discard: opened.close, answered: answered.Load, try: func(ctx context.Context, attempt int) (opened, error) {
		api, err := c.newAPIConn(ctx, job.Credentials.(state.APICredentials))
		if err != nil {
			return opened{}, err
		}
		conn := &Connection{API: api, wire: api}
		if job.HeadStart && attempt == 0 {
			conn.headStart.Store(&headStart{})
			c.running.Go(func() { c.runHeadStart(life, job.ID, conn) })
		}
		server, err := api.Prove(ctx, c.OverdueAfter(), func() {
			answered.Store(true)
			progress()
		})
		return opened{conn: conn, result: state.Dialled{Server: server}}, err
	}}
}

func (c *Cluster) newAPIConn(ctx context.Context, credentials state.APICredentials) (*apiconn.Conn, error) {
	config := c.restConfig(credentials)
	plugin, err := c.plugins.Take(credentials, config, c.DialTimeout, &c.running)
	if err != nil {
		return nil, apiconn.Unusable(credentials.Origin(), err)
	}
	return apiconn.New(ctx, config, plugin, credentials.Origin(), c.Timings)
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
	config.UserAgent, config.QPS, config.Burst = c.UserAgent, c.QPS, c.Burst
	config.Dial = c.latestProfile().APIDial
	if c.WrapTransport != nil {
		config.Wrap(c.WrapTransport)
	}
	return config
}
