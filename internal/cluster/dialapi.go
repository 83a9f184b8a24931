package cluster

import (
	"context"
	"net/http"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

func (c *Cluster) dialAPI(ctx context.Context, credentials state.APICredentials, answered func()) (opened, error) {
	config := c.restConfig(credentials)
	plugin, err := c.plugins.Take(credentials, config, c.DialTimeout, &c.running)
	if err != nil {
		return opened{}, apiconn.Unusable(credentials.Origin(), err)
	}
	conn, server, err := apiconn.Dial(ctx, config, plugin, credentials.Origin(), c.Timings, answered)
	return opened{conn: &Connection{API: conn, wire: conn}, result: state.Dialled{Server: server}}, err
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
