package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file asks members over HTTP for what their gRPC does not tell. It goes only where the pool has gone.

// maxPage bounds an answer. etcd's metrics take a few hundred KiB.
const maxPage = 4 << 20

// get reads a page from the member on a node, or at an address. A failure gives the status 0.
func (e *examination) get(ctx context.Context, node string, secure bool, path string) (status int, page []byte) {
	ctx, cancel := context.WithTimeout(ctx, e.dialTimeout)
	defer cancel()
	dial, serverName, err := e.wayTo(ctx, node)
	if err != nil {
		return 0, nil
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() }}
	scheme := "http"
	if secure {
		scheme, transport.TLSClientConfig = "https", &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: e.etcd.RootCAs(), ServerName: serverName}
		if certificate := e.etcd.ClientCertificate(); certificate != nil {
			transport.TLSClientConfig.Certificates = []tls.Certificate{*certificate}
		}
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, scheme+"://localhost"+path, nil)
	if err != nil {
		return 0, nil
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, nil
	}
	defer func() { _ = response.Body.Close() }()
	page, _ = io.ReadAll(io.LimitReader(response.Body, maxPage)) // A part may do.
	return response.StatusCode, page
}

// wayTo returns how the pool's route dials a node, and a name that its member's certificate should have.
func (e *examination) wayTo(ctx context.Context, node string) (dial func() (net.Conn, error), serverName string, _ error) {
	if pod := e.console.pods[node]; pod != nil {
		return func() (net.Conn, error) { return e.DialPod(ctx, e.key, client.ObjectKeyFromObject(pod), 2379) }, "localhost", nil
	}
	profile, err := e.profile(ctx, e.key)
	route, direct := profile.Route.(etcdpool.Direct)
	if err != nil || !direct {
		return nil, "", errors.Join(err, errors.New("the node has no pod"))
	}
	address := node
	if i := slices.IndexFunc(route.Endpoints, func(endpoint etcdpool.Endpoint) bool { return endpoint.Node == node }); i >= 0 {
		address = route.Endpoints[i].Address
	}
	if route.Dial == nil {
		route.Dial = (&net.Dialer{}).DialContext
	}
	if route.ServerName == "" {
		route.ServerName, _, _ = net.SplitHostPort(address)
	}
	return func() (net.Conn, error) { return route.Dial(ctx, "tcp", address) }, route.ServerName, nil
}

// identifyPort returns a wrongPort if an address that has failed is a member's peer or metrics port, and otherwise the failure.
func (e *examination) identifyPort(ctx context.Context, address string, failure error) error {
	if !failedWith(failure, remoteerr.Unreachable) || errors.As(failure, new(*net.DNSError)) {
		return failure
	}
	for _, secure := range slices.Compact([]bool{!e.console.plain(), false}) {
		var members []struct{ PeerURLs, ClientURLs []string }
		status, page := e.get(ctx, address, secure, "/members")
		if status == http.StatusOK && json.Unmarshal(page, &members) == nil && len(members) > 0 && len(members[0].PeerURLs) > 0 {
			port := wrongPort{address: address, peer: true}
			for _, m := range members {
				port.clientURLs = append(port.clientURLs, m.ClientURLs...)
			}
			return port
		}
		if status != http.StatusNotFound {
			continue
		}
		// The client port has the same metrics, and /version too.
		if status, _ := e.get(ctx, address, secure, "/version"); status == http.StatusNotFound && e.askQuota(ctx, address, secure) != 0 {
			return wrongPort{address: address}
		}
	}
	return failure
}

var quotaMetric = regexp.MustCompile(`(?m)^etcd_server_quota_backend_bytes (\S+)$`)

// askQuota returns the quota in a member's metrics, or 0. Before etcd 3.6 that is the only place that has it.
func (e *examination) askQuota(ctx context.Context, node string, secure bool) int64 {
	_, page := e.get(ctx, node, secure, "/metrics")
	match := quotaMetric.FindSubmatch(page)
	if match == nil {
		return 0
	}
	quota, _ := strconv.ParseFloat(string(match[1]), 64)
	return int64(quota)
}
