package cluster

import (
	"context"
	"net"
	"net/http"
	"time"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// dial opens a connection that lasts until life ends. previous is the one that
// last served the link, or nil.
func (c *Cluster) dial(life context.Context, job state.Dial, previous *Connection) {
	ctx, done := c.admit(life, job.Urgent)
	began, conn, result := time.Now(), &Connection{}, state.Dialled{ID: job.ID}
	target := remoteerr.APIServer
	switch credentials := job.Credentials.(type) {
	case state.APICredentials:
		conn.API, result.Server, result.Err = apiconn.Dial(ctx, c.restConfig(credentials), credentials.Origin(), c.Timings)
		conn.wire = conn.API
	case state.EtcdCredentials:
		target = remoteerr.Etcd
		var before *etcdconn.Conn
		if previous != nil {
			before, result.RevisionBefore = previous.Etcd, previous.Etcd.Revision()
		}
		conn.Etcd, result.Member, result.Err = c.dialMember(ctx, credentials, before)
		conn.wire = conn.Etcd
	}
	done()

	if life.Err() == nil {
		c.meter.Dialled(target, time.Since(began), result.Err)
	}
	if result.Err != nil {
		c.finish(job.ID, result)
	} else if wanted := c.adopt(conn, result); !wanted {
		conn.wire.Close()
	}
}

func (c *Cluster) dialMember(ctx context.Context, credentials state.EtcdCredentials, previous *etcdconn.Conn) (*etcdconn.Conn, *state.MemberStatus, error) {
	var socket net.Conn
	var err error
	switch to, dial := credentials.Endpoint, c.latestProfile().DirectDial; {
	case to.Tunnelled():
		socket, err = c.Tunnel(ctx, to.Pod, to.Port)
	case dial != nil:
		socket, err = dial(ctx, "tcp", to.Address)
	default:
		socket, err = new(net.Dialer).DialContext(ctx, "tcp", to.Address)
	}
	if err != nil {
		return nil, nil, etcdconn.AttributeToMember(err, credentials.Endpoint)
	}
	return etcdconn.Open(ctx, socket, credentials, c.EtcdDialOptions, previous)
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

func (c *Cluster) probe(ctx context.Context, id state.ID, conn *Connection) {
	began, result := time.Now(), state.Probed{ID: id}
	ctx, cancel := context.WithTimeout(ctx, c.ProbeTimeout)
	defer cancel()
	if conn.API != nil {
		reply, err := conn.API.Probe(ctx)
		result.Reply, result.Err = &reply, err
	} else {
		result.Member, result.Err = conn.Etcd.Probe(ctx, c.OverdueAfter())
	}
	result.TimedOut = result.Err != nil && expired(ctx)
	result.Receiving = conn.wire.LastRead().After(began)
	c.finish(id, result)
}
