//go:build soak

package soak

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

type gatewayMode int

const (
	passing gatewayMode = iota
	// refusing answers 502. So does losingReplies, after it has passed on a change.
	refusing
	losingReplies
)

// gateway is the faults of a site's fronts.
type gateway struct {
	mu       sync.Mutex
	mode     gatewayMode
	frozenAt time.Time // watches from before it pass on nothing
}

func newGateway(fronts ...*testutil.Front) *gateway {
	g := &gateway{}
	for _, front := range fronts {
		front.Intercept(g.serve)
	}
	return g
}

func (g *gateway) set(mode gatewayMode) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.mode = mode
}

// freezeWatches silences the watches that are open for good, as if their sockets
// behind the gateway had died with no reset. Other requests work.
func (g *gateway) freezeWatches() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.frozenAt = time.Now()
}

func (g *gateway) serve(reply http.ResponseWriter, r *http.Request, next http.Handler) {
	isWatch, now := r.URL.Query().Get("watch") == "true", time.Now()
	g.mu.Lock()
	mode := g.mode
	g.mu.Unlock()

	switch {
	case mode == passing && isWatch:
		next.ServeHTTP(freezable{ResponseWriter: reply, gateway: g, request: r, began: now}, r)
	case mode == passing:
		next.ServeHTTP(reply, r)
	default:
		if mode == losingReplies && r.Method != http.MethodGet && r.Header.Get("Upgrade") == "" {
			next.ServeHTTP(httptest.NewRecorder(), r)
		}
		http.Error(reply, "no answer from upstream", http.StatusBadGateway)
	}
}

// freezable is the reply to a watch.
type freezable struct {
	http.ResponseWriter
	gateway *gateway
	request *http.Request
	began   time.Time
}

func (f freezable) Write(p []byte) (int, error) {
	f.gateway.mu.Lock()
	frozen := f.began.Before(f.gateway.frozenAt)
	f.gateway.mu.Unlock()
	if frozen {
		<-f.request.Context().Done()
		return 0, f.request.Context().Err()
	}
	return f.ResponseWriter.Write(p)
}

// Unwrap lets the proxy flush.
func (f freezable) Unwrap() http.ResponseWriter { return f.ResponseWriter }
