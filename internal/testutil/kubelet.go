package testutil

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

// A Kubelet serves port-forwards and commands to the API server with the code that container
// runtimes use. That code logs failed forwards through klog, in this process.
type Kubelet struct {
	// Relay is in front of the kubelet; a Node must name its port.
	Relay *Relay

	server          *httpServer
	refuseWebSocket atomic.Bool
	rejectAPIServer atomic.Bool

	mu      sync.Mutex
	routes  map[podPort]string
	tunnels Tunnels
	shell   Shell
}

const (
	streamIdle = 4 * time.Hour // the kubelet's default
	// streamCreation is half of the kubelet's, because a runtime waits it out for a
	// client that has gone, and [Main] would find its goroutine.
	streamCreation = 15 * time.Second
)

type podPort struct {
	pod  string
	port int32
}

// Tunnels counts a kubelet's port-forward requests.
type Tunnels struct {
	WebSocket int // ever served with the WebSocket channel protocol
	SPDY      int // ever served with SPDY, also if tunnelled to the API server
	Refused   int // ever turned away by RefuseWebSocket
	Open      int // being served now
}

// NewKubelet starts a kubelet that knows no pods.
func NewKubelet() (*Kubelet, error) {
	// Self-signed, as kubeadm's kubelets are: the API server does not verify it.
	pair, err := sign(nil, CertOptions{CommonName: "kubelet", Names: []string{loopback}}, new(x509.Certificate))
	if err != nil {
		return nil, err
	}
	k := &Kubelet{routes: map[podPort]string{}}
	mux := http.NewServeMux()
	mux.HandleFunc("/portForward/{namespace}/{pod}", k.serve)
	mux.HandleFunc("/exec/{namespace}/{pod}/{container}", k.exec)
	if k.server, err = serveHTTP(mux, &tls.Config{Certificates: []tls.Certificate{pair.TLS()}}); err != nil {
		return nil, err
	}
	if k.Relay, err = NewRelay(k.server.port.addr()); err != nil {
		k.server.close()
		return nil, err
	}
	return k, nil
}

// Port returns the port for a Node's status.daemonEndpoints.kubeletEndpoint.
func (k *Kubelet) Port() int32 { return int32(k.Relay.port.number) }

// Route forwards a port of the named pod, in any namespace, to addr. A port with
// no route refuses connections.
func (k *Kubelet) Route(pod string, port int32, addr string) {
	k.set(func() { k.routes[podPort{pod, port}] = addr })
}

// RefuseWebSocket makes WebSocket upgrades fail with 400, leaving only SPDY.
func (k *Kubelet) RefuseWebSocket(refuse bool) { k.refuseWebSocket.Store(refuse) }

// RejectAPIServer makes all requests fail with 401, as they do if the kubelet
// does not trust the API server's client certificate.
func (k *Kubelet) RejectAPIServer(reject bool) { k.rejectAPIServer.Store(reject) }

// Tunnels returns the counts so far.
func (k *Kubelet) Tunnels() Tunnels {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.tunnels
}

// Stop cuts all tunnels and refuses connections until Start.
func (k *Kubelet) Stop() { k.Relay.SetDown(true) }

// Start undoes Stop.
func (k *Kubelet) Start() { k.Relay.SetDown(false) }

// Close stops the kubelet for good.
func (k *Kubelet) Close() {
	k.Relay.Close()
	k.server.close()
}

func (k *Kubelet) set(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change()
}

func (k *Kubelet) serve(w http.ResponseWriter, r *http.Request) {
	if k.rejectAPIServer.Load() {
		http.Error(w, "Unauthorized", http.StatusUnauthorized)
		return
	}
	count := &k.tunnels.SPDY
	if wsstream.IsWebSocketRequest(r) {
		if k.refuseWebSocket.Load() {
			k.set(func() { k.tunnels.Refused++ })
			http.Error(w, "unable to upgrade: this runtime speaks SPDY only", http.StatusBadRequest)
			return
		}
		count = &k.tunnels.WebSocket
	}
	opts, err := portforward.NewV4Options(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	k.set(func() { *count++; k.tunnels.Open++ })
	defer k.set(func() { k.tunnels.Open-- })

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	portforward.ServePortForward(w, r, forwarder{k, ctx}, r.PathValue("pod"), "", opts, streamIdle, streamCreation, portforward.SupportedProtocols)
}

// forwarder carries its request's context, which the library does not pass on.
type forwarder struct {
	kubelet *Kubelet
	ctx     context.Context
}

func (f forwarder) PortForward(_ context.Context, pod, _ string, port int32, stream io.ReadWriteCloser) error {
	var addr string
	f.kubelet.set(func() { addr = f.kubelet.routes[podPort{pod, port}] })
	server, err := net.Conn(nil), fmt.Errorf("dial tcp4 %s:%d: connect: connection refused", loopback, port)
	if addr != "" {
		server, err = new(net.Dialer).DialContext(f.ctx, "tcp4", addr)
	}
	if err != nil {
		// Clients can tell a dead process from a dead path only by this wording.
		return fmt.Errorf("failed to execute portforward in network namespace %q: failed to connect to localhost:%d inside namespace %q, IPv4: %w", "host", port, pod, err)
	}
	splice(f.ctx, stream, server)
	return nil
}
