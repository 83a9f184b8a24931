//go:build e2e

package e2e

import (
	"net/http"
	"path"
	"strings"
	"sync"
)

// traffic is what a pool has asked of the API servers about ServiceAccounts.
type traffic struct {
	mu   sync.Mutex
	seen requests
}

type requests struct {
	// lists counts the lists that were sent, answered or not.
	lists int
	// watchNode and callNode are the nodes whose API servers last accepted a
	// watch, and last answered any other request with success.
	watchNode, callNode string
}

func (r *traffic) snapshot() requests {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.seen
}

// wrap serves as Options.WrapTransport.
func (r *traffic) wrap(next http.RoundTripper) http.RoundTripper {
	return roundTripper(func(req *http.Request) (*http.Response, error) {
		if !strings.Contains(req.URL.Path, "/serviceaccounts") {
			return next.RoundTrip(req)
		}
		r.sent(req)
		resp, err := next.RoundTrip(req)
		if err == nil && resp.StatusCode < http.StatusMultipleChoices {
			r.answered(req, resp)
		}
		return resp, err
	})
}

func (r *traffic) sent(req *http.Request) {
	isMark := req.URL.Query().Has("fieldSelector")
	if req.Method != http.MethodGet || path.Base(req.URL.Path) != "serviceaccounts" || isMark {
		return
	}
	// A watch that begins with every object is a list too.
	if !isWatch(req) || req.URL.Query().Get("sendInitialEvents") == "true" {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.seen.lists++
	}
}

func (r *traffic) answered(req *http.Request, resp *http.Response) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if isWatch(req) {
		r.seen.watchNode = servingNode(resp)
	} else {
		r.seen.callNode = servingNode(resp)
	}
}

func isWatch(req *http.Request) bool { return req.URL.Query().Get("watch") == "true" }

// servingNode tells which API server answered. The balancer passes TLS through,
// and kubeadm puts the node's name in each server's certificate.
func servingNode(resp *http.Response) string {
	for _, name := range resp.TLS.PeerCertificates[0].DNSNames {
		if strings.HasPrefix(name, "cp-") {
			return name
		}
	}
	return ""
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
