//go:build linux

package etcdproc

import (
	"context"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// Mute holds back all that the member sends to its peers. It still hears them.
func (m *Member) Mute() { m.cluster.network.set(link{from: m.PeerURL()}, cut) }

// Deafen holds back all that its peers send to the member. They still hear it.
func (m *Member) Deafen() { m.cluster.network.set(link{to: m.PeerURL()}, cut) }

// Isolate is Mute and Deafen. The client port stays open.
func (m *Member) Isolate() {
	m.Mute()
	m.Deafen()
}

// CutFrom holds back all between two members, and leaves their other links alone.
func (m *Member) CutFrom(other *Member) {
	m.cluster.network.set(link{from: m.PeerURL(), to: other.PeerURL()}, cut)
	m.cluster.network.set(link{from: other.PeerURL(), to: m.PeerURL()}, cut)
}

// Throttle limits each stream from the member's peers. Heartbeats have a stream of
// their own, so it keeps its leader while it falls behind.
func (m *Member) Throttle(bytesPerSecond int) {
	m.cluster.network.set(link{to: m.PeerURL()}, bytesPerSecond)
}

// host is an address, which one member after another may have.
type host struct {
	// etcd listens at these two.
	clientAddr, peerAddr string
	// relay and the proxy at peerURL are in front of them.
	relay   *testutil.Relay
	peerURL string
}

// link is the way from one peer URL to another. An empty one stands for all.
type link struct{ from, to string }

// cut is the rate of a link that passes nothing.
const cut = 0

// network carries the members' messages to each other. etcd names the sender in
// each request, so a fault can strike one direction, whoever has dialled.
type network struct {
	mu    sync.Mutex
	rates map[link]int // in bytes a second
}

func (n *network) newHost(t testing.TB) *host {
	h := &host{clientAddr: testutil.ClosedAddr(t), peerAddr: testutil.ClosedAddr(t)}
	h.relay = testutil.NewTestRelay(t, h.clientAddr)
	h.relay.SetDown(true)
	listener := testutil.Listen(t)
	h.peerURL = "http://" + listener.Addr().String()

	transport, silent := &http.Transport{MaxIdleConnsPerHost: 8}, log.New(io.Discard, "", 0)
	proxy := &httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1, ErrorLog: silent,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: h.peerAddr})
			if r.Out.Body != nil {
				r.Out.Body = &carried{r.Out.Body, r.In.Context(), n, link{sender(r.In), h.peerURL}}
			}
		},
		ModifyResponse: func(r *http.Response) error {
			r.Body = &carried{r.Body, r.Request.Context(), n, link{h.peerURL, sender(r.Request)}}
			return nil
		},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	}
	server := &http.Server{ErrorLog: silent, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Across a whole partition not even a stream opens.
		if n.isCut(link{sender(r), h.peerURL}) && n.isCut(link{h.peerURL, sender(r)}) {
			panic(http.ErrAbortHandler)
		}
		proxy.ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		_ = server.Close()
		transport.CloseIdleConnections()
	})
	return h
}

// sender is empty for a request that is not raft's.
func sender(r *http.Request) string { return r.Header.Get("X-PeerURLs") }

func (n *network) set(l link, rate int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.rates == nil {
		n.rates = map[link]int{}
	}
	n.rates[l] = rate
}

func (n *network) heal(h *host) {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.rates, func(l link, _ int) bool { return l.from == h.peerURL || l.to == h.peerURL })
}

// rate returns the lowest that applies to a link.
func (n *network) rate(l link) (rate int, limited bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, covering := range []link{l, {from: l.from}, {to: l.to}} {
		if r, ok := n.rates[covering]; ok && (!limited || r < rate) {
			rate, limited = r, true
		}
	}
	return rate, limited
}

func (n *network) isCut(l link) bool {
	rate, limited := n.rate(l)
	return limited && rate == cut
}

// carried is a body on its way along a link.
type carried struct {
	io.ReadCloser
	ctx     context.Context
	network *network
	link    link
}

func (c *carried) Read(p []byte) (int, error) {
	const tick = 10 * time.Millisecond
	n, err := c.ReadCloser.Read(p)
	for left := time.Duration(n) * time.Second; left > 0; {
		rate, limited := c.network.rate(c.link)
		if !limited {
			break
		}
		pause := tick
		if rate != cut {
			pause = min(tick, left/time.Duration(rate)+1)
		}
		select {
		case <-time.After(pause):
			left -= pause * time.Duration(rate)
		case <-c.ctx.Done():
			return 0, c.ctx.Err()
		}
	}
	return n, err
}
