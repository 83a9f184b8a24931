package testutil

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"

	authnv1 "k8s.io/api/authentication/v1"
)

// tokens answers the API server's token reviews.
type tokens struct {
	server *httpServer

	mu    sync.Mutex
	users map[string]authnv1.UserInfo
}

// IssueToken returns a new bearer token for a user and its groups.
func (s *APIServer) IssueToken(user string, groups ...string) string {
	token := rand.Text()
	s.AcceptToken(token, user, groups...)
	return token
}

// AcceptToken makes a token of the caller's choice valid, at once.
func (s *APIServer) AcceptToken(token, user string, groups ...string) {
	s.tokens.mu.Lock()
	defer s.tokens.mu.Unlock()
	s.tokens.users[token] = authnv1.UserInfo{Username: user, Groups: groups}
}

// RevokeToken makes new requests with token fail with 401; open watches and
// tunnels live on. It takes effect at once through a [Front], so test tokens with
// [ClusterOptions.Front]. The server itself remembers a good token for up to ten
// seconds, which no flag changes: see [APIServer.AwaitRevoked].
func (s *APIServer) RevokeToken(token string) {
	s.tokens.mu.Lock()
	defer s.tokens.mu.Unlock()
	delete(s.tokens.users, token)
}

// AwaitRevoked waits until the server itself rejects a revoked token.
func (s *APIServer) AwaitRevoked(ctx context.Context, token string) error {
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.CA.Pool()}}
	defer transport.CloseIdleConnections()
	return poll(ctx, func(ctx context.Context) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodHead, s.URL()+"/livez/ping", nil)
		if err != nil {
			return err
		}
		req.Header.Set("Authorization", "Bearer "+token)
		resp, err := transport.RoundTrip(req)
		if err != nil {
			return err
		}
		_ = resp.Body.Close()
		if resp.StatusCode != http.StatusUnauthorized {
			return fmt.Errorf("the token still gets %s", resp.Status)
		}
		return nil
	})
}

func (t *tokens) serve(ca *CA) error {
	t.users = map[string]authnv1.UserInfo{}
	pair, err := ca.Server()
	if err != nil {
		return err
	}
	t.server, err = serveHTTP(http.HandlerFunc(t.review), &tls.Config{Certificates: []tls.Certificate{pair.TLS()}})
	return err
}

func (t *tokens) lookup(token string) (authnv1.UserInfo, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	user, ok := t.users[token]
	return user, ok
}

func (t *tokens) review(w http.ResponseWriter, r *http.Request) {
	var review authnv1.TokenReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	review.Status.User, review.Status.Authenticated = t.lookup(review.Spec.Token)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review)
}
