package kubeconfig_test

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"
)

// outcome is where a config leads, whom it trusts and who it is there. It is
// worked out with no socket, so that generated addresses are never dialled.
type outcome struct {
	URL, Proxy, ServerName string
	Insecure               bool
	Roots                  *x509.CertPool
	// Holder is the user of the client certificate at each of the test's servers,
	// or "" if that server does not accept it.
	Holder []string
	Header http.Header
	Plugin *clientcmdapi.ExecConfig
}

// identified reports whether some server could tell who the user is.
func (o outcome) identified() bool {
	return strings.Join(o.Holder, "") != "" || o.Header.Get("Authorization") != "" || o.Plugin != nil
}

type headerRecorder struct{ header http.Header }

func (r *headerRecorder) RoundTrip(req *http.Request) (*http.Response, error) {
	r.header = req.Header
	return &http.Response{Body: http.NoBody}, nil
}

// outcomeOf uses config as client-go does. Each of servers is the CAs that one
// server takes clients from.
func outcomeOf(config *rest.Config, servers []*x509.CertPool) (outcome, error) {
	u, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return outcome{}, err
	}
	if u.Scheme != "https" && u.Scheme != "http" {
		return outcome{}, errors.New("net/http does not know the scheme")
	}
	o := outcome{URL: u.Scheme + "://" + strings.ToLower(u.Host) + path.Join("/", u.Path)}
	if config.Proxy != nil {
		proxy := must(config.Proxy(nil))
		o.Proxy = fmt.Sprint(proxy.Scheme, proxy.User, strings.ToLower(proxy.Host))
	}
	if config.BearerToken+config.Username+string(config.CertData) == "" && config.ExecProvider != nil {
		o.Plugin = &clientcmdapi.ExecConfig{Command: config.ExecProvider.Command, Args: config.ExecProvider.Args, Env: config.ExecProvider.Env}
	}
	config.ExecProvider = nil
	parsed, err := config.TransportConfig()
	if err != nil {
		return outcome{}, err
	}
	tlsConfig, err := transport.TLSConfigFor(parsed)
	if err != nil {
		return outcome{}, err
	}
	cert := &tls.Certificate{}
	if tlsConfig != nil {
		o.ServerName, o.Insecure, o.Roots = strings.TrimSpace(tlsConfig.ServerName), tlsConfig.InsecureSkipVerify, tlsConfig.RootCAs
		if tlsConfig.GetClientCertificate != nil {
			cert = must(tlsConfig.GetClientCertificate(nil))
		}
	}
	if o.Holder, err = holders(cert, servers); err != nil {
		return outcome{}, err
	}
	recorder := &headerRecorder{}
	wrapped, err := transport.HTTPWrappersForConfig(parsed, recorder)
	if err != nil {
		return outcome{}, err
	}
	must(wrapped.RoundTrip(must(http.NewRequestWithContext(context.Background(), http.MethodGet, "/", nil))))
	o.Header = recorder.header
	if value := o.Header.Get("Authorization"); value != "" {
		o.Header.Set("Authorization", strings.Join(strings.Fields(value), " "))
	}
	return o, nil
}

// holders authenticates cert as kube-apiserver and etcd do.
func holders(cert *tls.Certificate, servers []*x509.CertPool) ([]string, error) {
	users := make([]string, len(servers))
	if len(cert.Certificate) == 0 {
		return users, nil
	}
	chain, intermediates := make([]*x509.Certificate, len(cert.Certificate)), x509.NewCertPool()
	for i, der := range cert.Certificate {
		var err error
		if chain[i], err = x509.ParseCertificate(der); err != nil {
			return nil, fmt.Errorf("the server ends the handshake: %w", err)
		}
		intermediates.AddCert(chain[i])
	}
	public := cert.PrivateKey.(crypto.Signer).Public().(interface{ Equal(crypto.PublicKey) bool })
	if !public.Equal(chain[0].PublicKey) {
		return nil, errors.New("the server ends the handshake: the key is another certificate's")
	}
	for i, roots := range servers {
		options := x509.VerifyOptions{Roots: roots, Intermediates: intermediates, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
		if _, err := chain[0].Verify(options); err == nil {
			users[i] = "subject " + chain[0].Subject.String()
		}
	}
	return users, nil
}

// clientGoOutcome reports false if client-go cannot use text to be anybody.
func clientGoOutcome(text string, servers []*x509.CertPool) (outcome, bool) {
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(text))
	if err != nil {
		return outcome{}, false
	}
	o, err := outcomeOf(config, servers)
	return o, err == nil && o.identified()
}

func ourOutcome(t *testing.T, text string, servers []*x509.CertPool) (outcome, error) {
	l := apiLoader(text)
	l.Policy.AllowExec = []string{"login"}
	api, err := l.API(t.Context(), nil)
	if err != nil {
		return outcome{}, err
	}
	return outcomeOf(api.RESTConfig(), servers)
}

func wantWhatClientGoGives(t *testing.T, text string, servers ...*x509.CertPool) {
	t.Helper()
	want, usable := clientGoOutcome(text, servers)
	if !usable {
		t.Fatalf("client-go cannot use:\n%s", text)
	}
	wantOutcome(t, text, servers, want)
}

func wantOutcome(t *testing.T, text string, servers []*x509.CertPool, want outcome) {
	t.Helper()
	got, err := ourOutcome(t, text, servers)
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("-client-go +ours:\n%s\n%s", diff, text)
	}
}
