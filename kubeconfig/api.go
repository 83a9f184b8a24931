package kubeconfig

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// API is the validated credentials for an API server. Only [Loader.API] makes
// one. Its credentials never change, and printed or marshalled it shows only its origin.
type API struct {
	origin       string
	expiries     []Expiry
	all, noToken digest
	// config is a closure so that the credentials cannot be printed: reflection, and so fmt, cannot look into a
	// closure.
	config func() *rest.Config
	// takeHooks sets the functions that config puts in its results. It is only for credentials from a rest.Config.
	takeHooks func(*hooks)
}

type digest = [sha256.Size]byte

// API reads and validates the kubeconfig, and no other Secret. It returns
// previous, which may be nil, if the effective content is the same.
//
// If the Loader has a RESTConfig, API reads that and its files instead. If it then returns previous, previous takes
// over the config's Dial and WrapTransport.
func (l Loader) API(ctx context.Context, previous *API) (*API, error) {
	ld, item := l.start(remoteerr.APIServer), l.Layout.Kubeconfig
	if l.RESTConfig != nil {
		return ld.restConfigAPI(previous)
	}
	if item.zero() {
		return nil, ld.fail(remoteerr.NotManaged, errors.New("the layout has no kubeconfig; set Layout.Kubeconfig to use the API server"))
	}
	text, err := ld.read(ctx, item)
	if err != nil {
		return nil, err
	}
	s, err := parseSettings(text, l.Policy)
	if err != nil {
		return nil, ld.invalid(item, err)
	}
	api, err := s.api(item.String(), previous)
	if err != nil {
		return nil, ld.invalid(item, err)
	}
	return api, nil
}

// api returns previous, which may be nil, if it has the same settings, and otherwise new credentials.
func (s *settings) api(origin string, previous *API) (*API, error) {
	masked := *s
	if masked.Token != "" {
		masked.Token = "set"
	}
	encoded, err := json.Marshal(masked) //nolint:gosec // It is only hashed.
	if err != nil {
		return nil, errors.New("the exec extension is not JSON; correct or remove it")
	}
	all := sha256.Sum256(slices.Concat(encoded, []byte(s.Token)))
	if previous != nil && previous.all == all {
		return previous, nil
	}
	latest := new(atomic.Pointer[hooks])
	config := func() *rest.Config { return s.restConfig(latest.Load()) }
	return &API{origin: origin, expiries: s.expiries, all: all, noToken: sha256.Sum256(encoded), config: config, takeHooks: latest.Store}, nil
}

// RESTConfig returns a new config, which the caller owns. Its Host has a scheme
// and no trailing slash, and it names no file. Its Proxy is nil unless the kubeconfig has a proxy-url, or the Loader's
// RESTConfig has a Proxy.
func (a *API) RESTConfig() *rest.Config { return a.config() }

// SameButToken reports whether a and other are the same, or differ only in the value of their bearer
// token, so that the token can be swapped on open connections. It is false if only one of them has a
// token, or if either of them is nil.
func (a *API) SameButToken(other *API) bool {
	return a != nil && other != nil && a.noToken == other.noToken
}

// Origin says where the kubeconfig was first read: `Secret ns/name, key "value"`.
func (a *API) Origin() string { return a.origin }

// Expiries lists when the CA, the client certificate and the token expire, for each that has an expiry. It
// leaves out a client certificate that had already expired when it was loaded, if there was a token or a
// password to use in its place.
func (a *API) Expiries() []Expiry { return slices.Clone(a.expiries) }

// String names the origin.
func (a API) String() string { return "API credentials from " + a.origin }

// Format prints [API.String], whatever the verb.
func (a API) Format(f fmt.State, verb rune) { format(f, verb, a.String()) }

// MarshalJSON gives [API.String].
func (a API) MarshalJSON() ([]byte, error) { return json.Marshal(a.String()) }

// restConfig builds a config that shares nothing mutable with s. rest.CopyConfig would not copy deeply enough.
// functions may be nil.
func (s *settings) restConfig(functions *hooks) *rest.Config {
	config := &rest.Config{
		Host:               s.Server,
		BearerToken:        s.Token,
		Username:           s.Username,
		Password:           s.Password,
		DisableCompression: s.DisableCompression,
		TLSClientConfig: rest.TLSClientConfig{
			Insecure:   s.Insecure,
			ServerName: s.ServerName,
			CAData:     bytesOrNil(s.CA),
			CertData:   bytesOrNil(s.Cert),
			KeyData:    bytesOrNil(s.Key),
		},
		Impersonate: rest.ImpersonationConfig{
			UserName: s.Impersonate,
			UID:      s.ImpersonateUID,
			Groups:   slices.Clone(s.ImpersonateGroups),
		},
		ExecProvider: s.Exec.DeepCopy(),
	}
	if len(s.ImpersonateExtra) > 0 {
		config.Impersonate.Extra = make(map[string][]string, len(s.ImpersonateExtra))
		for key, values := range s.ImpersonateExtra {
			config.Impersonate.Extra[key] = slices.Clone(values)
		}
	}
	if s.ExecConfig != nil {
		config.ExecProvider.Config = s.ExecConfig.DeepCopyObject()
	}
	if proxy := s.Proxy; proxy != "" {
		config.Proxy = func(*http.Request) (*url.URL, error) { return url.Parse(proxy) }
	}
	if s.Trusted != nil {
		s.Trusted.applyTo(config)
	}
	if functions != nil {
		functions.applyTo(config)
	}
	return config
}

func bytesOrNil(s string) []byte {
	if s == "" {
		return nil
	}
	return []byte(s)
}

// Expiry says when one credential stops working.
type Expiry struct {
	// Credential is "api-ca", "api-client-certificate", "api-token", "etcd-ca"
	// or "etcd-client-certificate", so it can serve as a metric label. An etcd
	// client certificate that was supplied, and so is not renewed, is listed once
	// more as "etcd-supplied-certificate".
	Credential string
	// NotAfter is, for a client certificate, the first expiry in its chain that was still to come
	// when it was loaded. For a token it is the exp claim. For a CA bundle it is the last expiry
	// in the bundle or, if a client certificate is minted with a CA's key, the expiry of the CA
	// that signs that certificate.
	NotAfter time.Time
}

const (
	credentialAPICA           = "api-ca"
	credentialAPICertificate  = "api-client-certificate" //nolint:gosec // A label.
	credentialAPIToken        = "api-token"
	credentialEtcdCA          = "etcd-ca"
	credentialEtcdCertificate = "etcd-client-certificate"   //nolint:gosec // A label.
	credentialEtcdSupplied    = "etcd-supplied-certificate" //nolint:gosec // A label.
)

// maxUnixTime is the end of the year 9999, past which a time cannot be marshalled.
const maxUnixTime = 253402300799

// tokenExpiry reads a JWT's exp claim, unverified. Whether the token still
// works is for the server to say.
func tokenExpiry(token string) (time.Time, bool) {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 {
		return time.Time{}, false
	}
	payload, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[1], "="))
	var claims struct {
		Exp float64 `json:"exp"`
	}
	if err != nil || json.Unmarshal(payload, &claims) != nil || claims.Exp <= 0 || claims.Exp > maxUnixTime {
		return time.Time{}, false
	}
	return time.Unix(int64(claims.Exp), 0).UTC(), true
}

// Policy lists the risks that a cluster's credentials may take. The zero Policy
// allows none. A kubeconfig's file paths and auth-provider are always refused.
//
// A rest.Config is trusted with files, plugins and auth providers. It needs AllowInsecure only for an http:// Host or
// for Insecure, and its credentials are then sent as client-go sends them.
type Policy struct {
	// AllowExec lists the exec plugins that may run, each spelled exactly as
	// the kubeconfig's command. Whoever can write the Secret chooses the
	// plugin's arguments and environment, and the server that gets its token,
	// so allow only what is safe in their hands. PATH and the dynamic linker's
	// variables cannot be set.
	//
	// The pool runs the plugin itself, with no standard input, and kills it after its DialTimeout. A probe waits for the
	// plugin too, so keep ProbeTimeout above the time that it takes.
	AllowExec []string
	// AllowInsecure permits insecure-skip-tls-verify, a user with no
	// credentials, and http:// servers. As with kubectl, no credential is sent
	// to an http:// server.
	AllowInsecure bool
	// AllowInsecureEtcd permits plain HTTP to etcd, and TLS with neither a client certificate nor a password. Over
	// plain HTTP anyone on the way can read and change all data, and read the password.
	//
	// It only permits: plain HTTP is used for an http:// endpoint, and through a port-forward if the layout has no
	// EtcdCA. A certificate that the layout names is always needed.
	AllowInsecureEtcd bool
}

func (p Policy) check(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) error {
	for _, file := range []struct{ field, path, instead string }{
		{"certificate-authority", cluster.CertificateAuthority, "certificate-authority-data"},
		{"client-certificate", user.ClientCertificate, "client-certificate-data"},
		{"client-key", user.ClientKey, "client-key-data"},
		{"tokenFile", user.TokenFile, "token"},
	} {
		if file.path != "" {
			return fmt.Errorf("%s names a local file, which is not allowed; embed the content as %s", file.field, file.instead)
		}
	}
	switch {
	case user.AuthProvider != nil:
		return errors.New("auth-provider is not allowed; use a token or a client certificate")
	case cluster.InsecureSkipTLSVerify && !p.AllowInsecure:
		return errors.New("insecure-skip-tls-verify is not allowed; give certificate-authority-data instead, or set Policy.AllowInsecure")
	case user.Exec != nil:
		return p.checkExec(user.Exec)
	default:
		return nil
	}
}

func (p Policy) checkExec(exec *clientcmdapi.ExecConfig) error {
	if exec.Command == "" || !slices.Contains(p.AllowExec, exec.Command) {
		// Quote the command only up to its first space: the rest may be arguments, and those may be secret.
		command, _, _ := strings.Cut(exec.Command, " ")
		return fmt.Errorf("the exec command %.128q is not allowed; use a token or a client certificate, or add it to Policy.AllowExec", command)
	}
	if exec.APIVersion == "" {
		return errors.New("exec has no apiVersion; set it to client.authentication.k8s.io/v1")
	}
	if exec.InteractiveMode == clientcmdapi.AlwaysExecInteractiveMode {
		return errors.New("exec asks for a terminal, and there is none; set interactiveMode to Never")
	}
	for _, env := range exec.Env {
		name := strings.ToUpper(env.Name)
		if name == "" || strings.Contains(name, "=") {
			return errors.New("exec has a malformed env entry; give each a name and a value")
		}
		if name == "PATH" || strings.HasPrefix(name, "LD_") || strings.HasPrefix(name, "DYLD_") {
			return fmt.Errorf("exec sets %.64q, which could run other code than the allowed command; remove it from env", env.Name)
		}
	}
	return nil
}
