package testutil

import (
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
)

// A Proxy is an HTTP CONNECT proxy, for a kubeconfig's proxy-url. It connects to
// loopback addresses only, and answers with the statuses that squid uses.
type Proxy struct {
	// Relay is in front of the proxy. It counts open connections and breaks them.
	Relay *Relay

	server   *httpServer
	connects atomic.Int64

	mu     sync.Mutex
	routes map[string]string
}

// NewProxy starts a proxy.
func NewProxy() (*Proxy, error) {
	p := &Proxy{routes: map[string]string{}}
	var err error
	if p.server, err = serveHTTP(http.HandlerFunc(p.connect), nil); err != nil {
		return nil, err
	}
	if p.Relay, err = NewRelay(p.server.port.addr()); err != nil {
		p.server.close()
		return nil, err
	}
	return p, nil
}

// URL returns the proxy's http URL.
func (p *Proxy) URL() string { return "http://" + p.Relay.Addr() }

// Connects returns how many tunnels the proxy has ever established.
func (p *Proxy) Connects() int { return int(p.connects.Load()) }

// Route sends requests for the host and port from to the address to. With a
// closed port as from, only a client that uses the proxy gets through.
func (p *Proxy) Route(from, to string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.routes[from] = to
}

// Close stops the proxy and cuts its tunnels.
func (p *Proxy) Close() {
	p.Relay.Close()
	p.server.close()
}

func (p *Proxy) connect(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	target, routed := p.routes[r.Host]
	p.mu.Unlock()
	if !routed {
		target = r.Host
	}
	host, _, _ := net.SplitHostPort(target)
	if r.Method != http.MethodConnect || (host != "localhost" && !net.ParseIP(host).IsLoopback()) {
		http.Error(w, "only CONNECT to a loopback address is allowed", http.StatusForbidden)
		return
	}
	server, err := new(net.Dialer).DialContext(r.Context(), "tcp", target)
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		_ = server.Close()
		return
	}
	defer func() { _ = client.Close() }()
	p.connects.Add(1)
	_, _ = io.WriteString(client, "HTTP/1.1 200 Connection established\r\n\r\n")
	splice(r.Context(), struct {
		io.Reader
		io.Writer
	}{buffered.Reader, client}, server)
}
