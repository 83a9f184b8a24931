package portforward

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
)

// Dialer opens tunnels to the pods of one cluster. It is safe for concurrent
// use, and holds nothing that needs closing.
type Dialer struct {
	server *url.URL
	// transport is the config's wrappers around a connector.
	transport  http.RoundTripper
	execPlugin bool
	preferSPDY atomic.Bool
}

// New returns a Dialer for the API server that config describes. It honours
// the config's Dial, Proxy, TLS settings, path prefix, credentials, user agent,
// impersonation and WrapTransport. Timeout and rate limits do not apply.
//
// New does not change config and makes no connection. It reads only the
// certificate and token files that config names.
func New(config *rest.Config) (*Dialer, error) {
	switch {
	case config == nil:
		return nil, errors.New("portforward: the rest.Config is nil")
	case config.Host == "":
		return nil, errors.New("portforward: the rest.Config has no Host: set it to the API server's URL")
	case config.Transport != nil:
		return nil, errors.New("portforward: a tunnel cannot use the rest.Config's Transport: set Dial or WrapTransport instead")
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil || server.User != nil || server.Scheme != "https" && server.Scheme != "http" {
		// Neither Host nor the parser's error is shown: they may hold a password.
		return nil, errors.New("portforward: the rest.Config's Host must be host:port, or an http or https URL with no user name")
	}
	roundTripper, err := newTransport(config)
	if err != nil {
		return nil, fmt.Errorf("portforward: unusable rest.Config: %w", err)
	}
	return &Dialer{server: server, transport: roundTripper, execPlugin: config.ExecProvider != nil}, nil
}

func newTransport(config *rest.Config) (http.RoundTripper, error) {
	if config.UserAgent == "" {
		named := *config
		named.UserAgent = rest.DefaultKubernetesUserAgent()
		config = &named
	}
	settings, err := kubehttp.NewSettings(config, &net.Dialer{KeepAlive: 30 * time.Second})
	if err != nil {
		return nil, err
	}
	c := &connector{dial: settings.Dial, proxy: settings.Proxy, tls: settings.TLS}
	if c.tls == nil {
		c.tls = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	c.tls.NextProtos = []string{"http/1.1"} // HTTP/2 has no Upgrade.
	c.tls.DynamicRecordSizingDisabled = true
	return settings.Wrap(c)
}

// Dial opens a tunnel to a TCP port of a pod. The caller must close it.
//
// ctx bounds the dial, and has no effect on the connection once Dial has
// returned. If ctx is cancelled the error is ctx.Err(). If its deadline passes,
// the error has the reason Timeout and names the stage that stalled.
//
// The connection outlives a read or write deadline that passes. When the far
// end reports an error, Read and Write return it.
func (d *Dialer) Dial(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	to := podAddr{pod: pod, port: port}
	if err := to.validate(); err != nil {
		return nil, err
	}

	var first, second protocol = webSocketProtocol{}, spdyProtocol{}
	spdyFirst := d.preferSPDY.Load()
	if spdyFirst {
		first, second = second, first
	}
	conn, err := d.try(ctx, first, to)
	if declined(err) {
		firstErr := err
		conn, err = d.try(ctx, second, to)
		if err == nil {
			d.preferSPDY.Store(!spdyFirst)
		} else if declined(err) {
			err = bothDeclined(firstErr, err)
		}
	}
	if err != nil {
		return nil, dialError(ctx, to, d.blameKubelet(ctx, to, err))
	}
	return conn, nil
}

// podAddr is the far end of a tunnel.
type podAddr struct {
	pod  types.NamespacedName
	port int
}

const network = "portforward"

func (podAddr) Network() string  { return network }
func (a podAddr) String() string { return a.pod.String() + ":" + strconv.Itoa(a.port) }

func (a podAddr) validate() error {
	if a.pod.Namespace == "" || a.pod.Name == "" {
		return fmt.Errorf("portforward: pod %q needs both a namespace and a name", a.pod)
	}
	if problems := validation.IsDNS1123Label(a.pod.Namespace); len(problems) > 0 {
		return fmt.Errorf("portforward: invalid namespace %q: %s", a.pod.Namespace, strings.Join(problems, "; "))
	}
	if problems := validation.IsDNS1123Subdomain(a.pod.Name); len(problems) > 0 {
		return fmt.Errorf("portforward: invalid pod name %q: %s", a.pod.Name, strings.Join(problems, "; "))
	}
	if a.port < 1 || a.port > math.MaxUint16 {
		return fmt.Errorf("portforward: invalid port %d: it must be from 1 to 65535", a.port)
	}
	return nil
}
