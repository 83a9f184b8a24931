// Package apiclient is what callers do with a cluster's API server: calls that
// outlive credentials and sockets, lists and watches that resume, and tunnels.
package apiclient

import (
	"net/http"

	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Client makes the API calls of one cluster.
type Client struct {
	*cluster.Cluster
	// Scope is what its failures are about.
	Scope rules.Scope

	writes writeLog
	stops  stops
}

// New returns the client of a cluster.
func New(c *cluster.Cluster) *Client {
	return &Client{Cluster: c, Scope: c.Scope(remoteerr.APIServer), stops: stops{at: map[position]stop{}}}
}

// Ended returns the error for a caller whose cluster has ended.
func (c *Client) Ended() error { return cluster.Ended(c.Context(), c.Scope) }

// Resolver finds a cluster's current Client. Callers' clients hold one, so they
// outlive an eviction. It is their http.RoundTripper.
type Resolver func() (*Client, error)

// RoundTrip implements http.RoundTripper.
func (resolve Resolver) RoundTrip(req *http.Request) (*http.Response, error) {
	c, err := resolve()
	if err != nil {
		return nil, reject(req, err)
	}
	return c.RoundTrip(req)
}

// Configure returns what client-go needs to build clients on a Client or a Resolver.
func Configure(transport http.RoundTripper, userAgent string) (*rest.Config, *http.Client) {
	// One made-up host serves all clusters, because client-go's metrics keep a
	// series per host for ever. The transport does the rate limiting.
	config := &rest.Config{Host: "https://remote-cluster.invalid", QPS: -1, UserAgent: userAgent}
	return config, &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}
