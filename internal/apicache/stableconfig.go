package apicache

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
)

// This file builds a cluster's rest.Config for tools that make their own clients. kcpadapter gets the cluster's cache
// back out of that Config with PartsOf, so the public API needs no method for the purpose.

// Parts are the pool's clients, mapper and cache for one cluster. Getting them needs no connection.
type Parts struct {
	API                apiclient.Resolver
	Scheme             *runtime.Scheme
	Mapper             meta.RESTMapper
	Cache              *Cache
	Client, LiveClient func() (client.Client, error)
}

// StableConfig returns a configuration whose requests go to parts.API.
func StableConfig(key types.NamespacedName, userAgent string, parts Parts) *rest.Config {
	t := &stableTransport{Parts: parts, prefix: prefixOf(key)}
	config, _ := apiclient.Configure(t, userAgent)
	config.Host += t.prefix
	config.Transport = t
	// A tool that ignores Transport calls Proxy or Dial to connect, and so fails with a clear error.
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, errOwnConnection }
	config.Dial = func(context.Context, string, string) (net.Conn, error) { return nil, errOwnConnection }
	return config
}

// PartsOf returns the parts behind a result of [StableConfig].
func PartsOf(config *rest.Config) Parts { return config.Transport.(*stableTransport).Parts }

var errOwnConnection = errors.New("etcdpool: StableConfig cannot serve a tool that opens a connection of its own: " +
	"use Pool.Exec to run a command, Pool.DialPod to forward a port, or else Pool.RESTConfig")

// prefixOf returns a URL path that is unique to key, and that client-go's cleaning and unescaping leave unchanged.
// Tools key their caches by the configuration's Host, so each cluster needs a different Host. The difference must be in
// the path, because client-go's metrics keep a series for each host name for ever.
func prefixOf(key types.NamespacedName) string {
	escape := func(name string) string { return strings.ReplaceAll(url.QueryEscape(name), "%", ":") }
	return "/namespace=" + escape(key.Namespace) + "/cluster=" + escape(key.Name)
}

type stableTransport struct {
	Parts
	prefix string
}

func (t *stableTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resolve := t.API
	if req.Header.Get("Upgrade") != "" {
		resolve = func() (*apiclient.Client, error) { return nil, errOwnConnection }
	}
	// Remove the cluster's prefix from the path, if it is there. A URL that came from the server, such as that of an
	// OpenAPI document, has no prefix.
	req, target := req.WithContext(req.Context()), *req.URL
	target.Path, target.RawPath = strings.TrimPrefix(target.Path, t.prefix), strings.TrimPrefix(target.RawPath, t.prefix)
	req.URL = &target

	resp, err := resolve.RoundTrip(req)
	if err == nil && resp.StatusCode/100 == 3 {
		resp.Header.Del("Location") // Otherwise the tool's http.Client would follow it, and could repeat a mutation.
	}
	return resp, err
}
