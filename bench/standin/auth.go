package standin

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// authenticates verifies the client's certificate. Like kube-apiserver, a
// stand-in does so after the handshake, and answers a wrong one with a 401.
func (c *Cluster) authenticates(conn *tls.Conn) bool {
	chain := conn.ConnectionState().PeerCertificates
	if len(chain) == 0 {
		return false
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: c.tls.Load().api.ClientCAs, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	return err == nil
}

type verdictKey struct{}

// withVerdict has a connection's certificate verified once, on its first request.
func (c *Cluster) withVerdict(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, verdictKey{}, sync.OnceValue(func() bool {
		secured, ok := conn.(*tls.Conn)
		return ok && c.authenticates(secured)
	}))
}

func (c *Cluster) authenticated(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if accepted, ok := r.Context().Value(verdictKey{}).(func() bool); ok && accepted() {
			next(w, r)
			return
		}
		c.refuse(w, r, http.StatusUnauthorized, metav1.StatusReasonUnauthorized)
	}
}
