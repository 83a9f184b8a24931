// Package stream opens streams to pods through an API server: port-forwards, which it calls
// tunnels, and commands.
//
// Each stream is one HTTP/1.1 upgrade, to WebSocket or SPDY, on a socket of its own. net/http does the connecting, the
// proxies and the upgrade, and gorilla/websocket and spdystream do the framing. This package implements only
// Kubernetes' channels within those frames. It does not use client-go's own upgraders, because they ignore the config's
// Dial and cannot be cancelled.
package stream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Dialer opens streams through one API server. It is safe for concurrent use, and holds nothing that needs closing.
type Dialer struct {
	// Plugin is the command of the exec plugin that gives the credentials, if there is one.
	Plugin string

	server   *url.URL
	settings *kubehttp.Settings
	tls      *tls.Config
	// preferSPDY is set if the latest tunnel that worked was not a WebSocket.
	preferSPDY *atomic.Bool
}

// New returns a Dialer for the API server that config describes. It does not
// change config and makes no connection.
func New(config *rest.Config) (*Dialer, error) {
	switch {
	case config == nil:
		return nil, errors.New("the rest.Config is nil")
	case config.Host == "":
		return nil, errors.New("the rest.Config has no Host: set it to the API server's URL")
	case config.Transport != nil:
		return nil, errors.New("a tunnel cannot use the rest.Config's Transport: set Dial or WrapTransport instead")
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil || server.User != nil || server.Scheme != "https" && server.Scheme != "http" {
		// Neither Host nor the parser's error is shown: they may hold a password.
		return nil, errors.New("the rest.Config's Host must be host:port, or an http or https URL with no user name")
	}
	config = new(*config)
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	settings, err := kubehttp.NewSettings(config, &net.Dialer{KeepAlive: 30 * time.Second})
	if err == nil {
		// Wrap is called here only for its error, which reports credentials that contradict each other.
		_, err = settings.Wrap(&attempt{})
	}
	if err != nil {
		return nil, fmt.Errorf("unusable rest.Config: %w", err)
	}
	d := NewFrom(server, settings)
	if config.ExecProvider != nil {
		d.Plugin = config.ExecProvider.Command
	}
	return d, nil
}

// NewFrom is New for a config that has been read already. It does not change settings.
func NewFrom(server *url.URL, settings *kubehttp.Settings) *Dialer {
	config := cmp.Or(settings.TLS.Clone(), &tls.Config{MinVersion: tls.VersionTLS12})
	config.NextProtos = []string{"http/1.1"} // HTTP/2 has no Upgrade.
	config.DynamicRecordSizingDisabled = true
	return &Dialer{server: server, settings: settings, tls: config, preferSPDY: new(atomic.Bool)}
}

// With returns a Dialer for other credentials to the same server. The two share what
// they learn about its protocols.
func (d *Dialer) With(config *rest.Config) (*Dialer, error) {
	other, err := New(config)
	if err == nil {
		other.preferSPDY = d.preferSPDY
	}
	return other, err
}

// target is a pod's subresource.
type target struct {
	pod         types.NamespacedName
	subresource string
	// what is the start of an error's message, such as "port-forward to default/web:80".
	what string
}

// checkPod returns an error if a pod's name or namespace is not fit for a URL.
func checkPod(pod types.NamespacedName) error {
	if pod.Namespace == "" || pod.Name == "" {
		return fmt.Errorf("pod %q needs both a namespace and a name", pod)
	}
	if problems := validation.IsDNS1123Label(pod.Namespace); len(problems) > 0 {
		return fmt.Errorf("invalid namespace %q: %s", pod.Namespace, strings.Join(problems, "; "))
	}
	if problems := validation.IsDNS1123Subdomain(pod.Name); len(problems) > 0 {
		return fmt.Errorf("invalid pod name %q: %s", pod.Name, strings.Join(problems, "; "))
	}
	return nil
}

// explain turns the error of a failed dial into a connection error with a reason. That may take one more request.
func (d *Dialer) explain(ctx context.Context, to target, err error) error {
	if d.isKubelets401(ctx, to, err) {
		err = remoteerr.New(remoteerr.APIServer, remoteerr.TunnelFailed, fmt.Errorf("%s: the kubelet rejects the API server: "+
			"check the API server's kubelet client certificate and the kubelet's client CA: %w", to.what, err))
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	if classified, ok := remoteerr.Find(err); ok {
		return classified // The config's Dial or a wrapper may have chosen the reason.
	}
	return to.failure(err)
}

// isKubelets401 reports whether err is a kubelet's 401 to the API server. The API server
// passes that on as it is, and a gateway's own 401 can look the same. So this repeats the request
// without the upgrade, which never reaches a kubelet. If our credentials are at fault, the
// repeated request gets a 401 too.
func (d *Dialer) isKubelets401(ctx context.Context, to target, err error) bool {
	if r, ok := errors.AsType[*refusal](err); !ok || r.code != http.StatusUnauthorized || r.text != "Unauthorized" {
		return false
	}
	_, err = try(ctx, d.attempt(to, "HTTP"), func(a *attempt) (net.Conn, error) {
		conn, _, err := a.upgrade(http.MethodGet, "", http.Header{})
		return conn, err
	})
	r, refused := errors.AsType[*refusal](err)
	return refused && r.code != http.StatusUnauthorized && r.code/100 == 4
}

// failure returns the connection error for a stream that failed or could not be opened.
func (to target) failure(cause error) *remoteerr.RemoteClusterConnectionError {
	reason := remoteerr.Classify(cause)
	if r, ok := errors.AsType[*refusal](cause); ok {
		reason = r.reason()
	} else if _, ok := errors.AsType[farEndError](cause); ok {
		reason = remoteerr.TunnelFailed
	}
	return remoteerr.New(remoteerr.APIServer, reason, fmt.Errorf("%s: %w", to.what, cause))
}

// Socket is an open socket to an API server, with the proxy and TLS handshakes done. It carries one request.
type Socket struct {
	server *url.URL
	http   *http.ClientConn
	raw    *rawConn
}

// Connect opens a Socket before the pod is known. A tunnel that later uses the socket saves the two round trips of TCP
// and TLS. The caller must close the socket, or pass it to [Dialer.Tunnel].
func (d *Dialer) Connect(ctx context.Context) (*Socket, error) {
	return d.connect(ctx, &http.Request{URL: d.server}, func(string) {})
}

// connect opens a socket for a request. It calls enter with the name of each stage.
func (d *Dialer) connect(ctx context.Context, req *http.Request, enter func(stage string)) (*Socket, error) {
	enter("choosing a proxy")
	proxy, err := d.settings.Proxy(req)
	if err != nil {
		return nil, err
	}
	s, server := &Socket{server: req.URL}, req.URL.Host
	transport := &http.Transport{
		Proxy: http.ProxyURL(proxy), TLSClientConfig: d.tls,
		DisableCompression: true, MaxResponseHeaderBytes: 256 << 10, ReadBufferSize: readBufferSize,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			enter("connecting to " + address)
			conn, err := d.settings.Dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			if proxy != nil {
				enter("asking the proxy " + address + " for " + server)
			}
			s.raw = &rawConn{Conn: conn, close: sync.OnceValue(conn.Close)}
			return s.raw, nil
		},
	}
	proxyHandshake := proxy != nil && proxy.Scheme == "https" // The first handshake is then the proxy's.
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{TLSHandshakeStart: func() {
		if !proxyHandshake {
			enter("TLS handshake with " + server)
		}
		proxyHandshake = false
	}})
	s.http, err = kubehttp.Connect(ctx, transport, req.URL)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Close closes the socket underneath TLS. It sends no TLS alert, because a stuck peer could block that write.
func (s *Socket) Close() error { return s.raw.Close() }

// rawConn is a socket underneath TLS. It may be closed more than once.
type rawConn struct {
	net.Conn
	close    func() error
	upgraded atomic.Bool
}

func (c *rawConn) Close() error { return c.close() }

// Write hides errors until the upgrade is done, so that the next Read reports the failure. A TLS 1.3 server rejects a
// client certificate after the handshake, and the server's alert says more than a broken pipe.
func (c *rawConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if err != nil && !c.upgraded.Load() {
		return len(p), nil
	}
	return n, err
}
