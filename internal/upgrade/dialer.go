// Package upgrade asks an API server to turn an HTTP request for a pod's
// subresource into a stream, on a socket of its own. Port-forwards and commands
// are built on it.
package upgrade

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
)

// Dialer is the way to one API server. It is safe for concurrent use, and holds
// nothing that needs closing.
type Dialer struct {
	server    *url.URL
	connector *connector
	// transport is the config's wrappers around the connector.
	transport  http.RoundTripper
	execPlugin bool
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
	if config.UserAgent == "" {
		named := *config
		named.UserAgent = rest.DefaultKubernetesUserAgent()
		config = &named
	}
	settings, err := kubehttp.NewSettings(config, &net.Dialer{KeepAlive: 30 * time.Second})
	if err != nil {
		return nil, fmt.Errorf("unusable rest.Config: %w", err)
	}
	d, err := NewFrom(server, settings)
	if err != nil {
		return nil, fmt.Errorf("unusable rest.Config: %w", err)
	}
	d.execPlugin = config.ExecProvider != nil
	return d, nil
}

// NewFrom is New for a config that has been read already. It does not change settings.
func NewFrom(server *url.URL, settings *kubehttp.Settings) (*Dialer, error) {
	c := &connector{dial: settings.Dial, proxy: settings.Proxy, tls: settings.TLS.Clone()}
	if c.tls == nil {
		c.tls = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	c.tls.NextProtos = []string{"http/1.1"} // HTTP/2 has no Upgrade.
	c.tls.DynamicRecordSizingDisabled = true
	transport, err := settings.Wrap(c)
	return &Dialer{server: server, connector: c, transport: transport}, err
}

// Target is a pod's subresource.
type Target struct {
	Pod         types.NamespacedName
	Subresource string
	// What begins an error's message, as "port-forward to default/web:80".
	What string
}

// CheckPod returns an error if a pod's name or namespace is not fit for a URL.
func CheckPod(pod types.NamespacedName) error {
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
