package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// tokenProvider is an auth provider that sends the token in its configuration.
type tokenProvider string

func (p tokenProvider) Login() error { return nil }

func (p tokenProvider) WrapTransport(next http.RoundTripper) http.RoundTripper {
	return transport.NewBearerAuthRoundTripper(string(p), next)
}

// errTokenProvider is the result of registering the provider, which client-go allows once in a process.
var errTokenProvider = rest.RegisterAuthProviderPlugin("token", func(_ string, config map[string]string, _ rest.AuthProviderConfigPersister) (rest.AuthProvider, error) {
	token := config["token"]
	delete(config, "token") // A provider owns the map that it is given.
	return tokenProvider(token), nil
})

// configured is a fixture whose pool has a RESTConfig, and no kubeconfig Secret.
type configured struct {
	*fixture
	dir string
}

// configure returns a fixture with no pool yet. Several may share a cluster.
func configure(t *testing.T, c *testutil.Cluster) *configured {
	f := &configured{fixture: &fixture{Cluster: c, t: t, secrets: testutil.NewSecretStore(), logs: &testutil.Logs{}}, dir: t.TempDir()}
	if c.Etcd != nil {
		f.secrets.Set(c.EtcdSecret())
	}
	return f
}

// use makes a pool in which only a change or a call sets anything off. It takes its configs from next.
func (f *configured) use(next func() *rest.Config, options ...option) {
	f.pool = newPool(f.t, f.secrets, f.logs.Logger(10), append(options, noTrials, noPoolTimeouts, func(o *etcdpool.Options) {
		o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			return etcdpool.Profile{RESTConfig: next(), Route: etcdpool.PortForward{Selector: f.Selector()}}, nil
		}
	})...)
}

// anonymous returns a config with the cluster's address and CA, and no credentials.
func (f *configured) anonymous() *rest.Config {
	return &rest.Config{Host: f.Relay().URL(), TLSClientConfig: rest.TLSClientConfig{CAData: f.API.CA.CertPEM}}
}

func (f *configured) tokenOf(user string) string {
	return f.API.IssueToken(user, testutil.MastersGroup)
}

// file writes a file in place, and returns its path.
func (f *configured) file(name string, content []byte) string {
	path := filepath.Join(f.dir, name)
	testutil.NoError(f.t, os.WriteFile(path, content, 0o600))
	return path
}

// user returns who the API server takes the pool for, or else the error's text.
func (f *configured) user() string {
	clientset, err := f.pool.Clientset(f.t.Context(), f.Key)
	if err != nil {
		return err.Error()
	}
	review, err := clientset.AuthenticationV1().SelfSubjectReviews().Create(f.t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return err.Error()
	}
	return review.Status.UserInfo.Username
}

func (f *configured) awaitRefreshErr(part string) {
	f.t.Helper()
	testutil.Eventually(f.t, "the bad update is reported", func() error {
		if err := f.status().RefreshErr; err == nil || !strings.Contains(err.Error(), part) {
			return fmt.Errorf("want %q in: %w", part, err)
		}
		return nil
	})
}

func TestARESTConfigServesCallsWatchesTunnelsAndCommands(t *testing.T) {
	t.Parallel()
	testutil.NoError(t, errTokenProvider)
	cluster := testutil.NewTestCluster(t, members(1))
	for name, change := range map[string]func(f *configured, c *rest.Config){
		"as in a pod": func(f *configured, c *rest.Config) {
			c.BearerTokenFile, c.BearerToken = f.file("token", []byte(c.BearerToken+"\n")), "stale"
			c.CAFile, c.CAData = f.file("ca", c.CAData), nil
		},
		"a token whose file is missing": func(f *configured, c *rest.Config) { c.BearerTokenFile = filepath.Join(f.dir, "none") },
		"certificate files": func(f *configured, c *rest.Config) {
			pair := testutil.Must(f.API.CA.Client("operator", testutil.MastersGroup))
			c.BearerToken, c.CertFile, c.KeyFile = "", f.file("cert", pair.CertPEM), f.file("key", pair.KeyPEM)
		},
		"a plugin, as from a ClusterProfile": func(f *configured, c *rest.Config) {
			c.BearerToken, c.ExecProvider = "", &clientcmdapi.ExecConfig{
				APIVersion: "client.authentication.k8s.io/v1", Command: "/bin/sh", Env: []clientcmdapi.ExecEnvVar{{Name: "TOKEN", Value: c.BearerToken}},
				ProvideClusterInfo: true, Config: &runtime.Unknown{Raw: []byte(`{"name":"spoke"}`)},
				Args: []string{"-c", `case $KUBERNETES_EXEC_INFO in *spoke*)
					printf '{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{"token":"%s"}}' "$TOKEN"; esac`},
			}
		},
		"an auth provider": func(_ *configured, c *rest.Config) {
			c.BearerToken, c.AuthProvider = "", &clientcmdapi.AuthProviderConfig{Name: "token", Config: map[string]string{"token": c.BearerToken}}
		},
		"a wrapper": func(_ *configured, c *rest.Config) {
			c.BearerToken, c.WrapTransport = "", tokenProvider(c.BearerToken).WrapTransport
		},
		"a proxy": func(f *configured, c *rest.Config) {
			proxy, closed := testutil.NewTestProxy(f.t), testutil.ClosedAddr(f.t)
			proxy.Route(closed, f.Relay().Addr())
			c.Host, c.Proxy = closed, http.ProxyURL(testutil.Must(url.Parse(proxy.URL())))
		},
		"a dialer": func(f *configured, c *rest.Config) {
			c.Host, c.Dial = testutil.ClosedAddr(f.t), func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, f.Relay().Addr())
			}
		},
		"impersonation over HTTP/1": func(f *configured, c *rest.Config) {
			c.BearerToken, c.Impersonate = f.tokenOf("another"), rest.ImpersonationConfig{UserName: "operator", Groups: []string{testutil.MastersGroup}}
			c.NextProtos, c.WrapTransport = []string{"http/1.1"}, observing(func(_ *http.Request, resp *http.Response) {
				if resp.ProtoMajor != 1 {
					f.t.Error("HTTP/2 was used")
				}
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := configure(t, cluster)
			config := f.anonymous()
			config.BearerToken = f.tokenOf("operator")
			change(f, config)
			describe := func() string {
				return fmt.Sprintf("%v %q %q %q %v", config, config.BearerToken, config.CertData, config.KeyData, config.ExecProvider.DeepCopy())
			}
			before, provider := describe(), config.AuthProvider.DeepCopy()
			f.use(func() *rest.Config { return config }, func(o *etcdpool.Options) {
				o.WrapTransport = observing(func(req *http.Request, _ *http.Response) {
					if req.Header.Get("Authorization") == "" && config.CertFile == "" {
						t.Error("the pool's wrapper has not seen the credentials")
					}
				})
			})

			wantEqual(t, "the user", f.user(), "operator")
			clientset := testutil.Must(f.pool.Clientset(t.Context(), f.Key))
			watch := testutil.Must(clientset.CoreV1().Nodes().Watch(t.Context(), metav1.ListOptions{LabelSelector: f.NodeSelector()}))
			defer watch.Stop()
			wantEqual(t, "the first event", (<-watch.ResultChan()).Type, "ADDED")
			testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
			testutil.NoError(t, f.pool.Exec(t.Context(), f.Key, f.pod(0), etcdpool.ExecOptions{Command: []string{"true"}}))

			wantEqual(t, "reads of the kubeconfig", f.secrets.Reads(f.KubeconfigSecret().Name), 0)
			wantEqual(t, "the config", describe(), before)
			wantEqual(t, "the change to its provider", cmp.Diff(provider, config.AuthProvider), "")
		})
	}
}

// observing returns a wrapper that shows each request and its response to see.
func observing(see func(*http.Request, *http.Response)) func(http.RoundTripper) http.RoundTripper {
	return func(next http.RoundTripper) http.RoundTripper { return observer{next, see} }
}

type observer struct {
	next http.RoundTripper
	see  func(*http.Request, *http.Response)
}

func (o observer) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := o.next.RoundTrip(req)
	if err == nil {
		o.see(req, resp)
	}
	return resp, err
}

func TestARESTConfigsFilesAreFollowed(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(t *testing.T, f *configured, c *rest.Config, start func()){
		"the token": func(t *testing.T, f *configured, c *rest.Config, start func()) {
			c.BearerTokenFile = f.file("token", []byte(c.BearerToken))
			start()
			next := f.tokenOf("new")
			f.file("token", []byte(next[:len(next)/2]))
			f.awaitRefreshErr("Unauthorized")
			f.Relay().Cut()
			testutil.EventuallyEqual(t, "the user on a new socket", f.user, "old")
			f.file("token", []byte(next))
		},
		"a token that the kubelet projects": func(t *testing.T, f *configured, c *rest.Config, start func()) {
			link := filepath.Join(f.dir, "token")
			testutil.NoError(t, os.Symlink(f.file("first", []byte(c.BearerToken)), link))
			c.BearerTokenFile = link
			start()
			testutil.NoError(t, os.Remove(link))
			f.awaitRefreshErr("no such file")
			wantEqual(t, "the user", f.user(), "old")
			testutil.NoError(t, os.Symlink(f.file("second", []byte(f.tokenOf("new"))), link))
		},
		"the certificate and its key": func(t *testing.T, f *configured, c *rest.Config, start func()) {
			old, next := testutil.Must(f.API.CA.Client("old", testutil.MastersGroup)), testutil.Must(f.API.CA.Client("new", testutil.MastersGroup))
			c.BearerToken, c.CertFile, c.KeyFile = "", f.file("cert", old.CertPEM), f.file("key", old.KeyPEM)
			start()
			f.file("cert", next.CertPEM)
			f.awaitRefreshErr("the client certificate and the client key")
			f.Relay().Cut()
			testutil.EventuallyEqual(t, "the user on a new socket", f.user, "old")
			f.file("key", next.KeyPEM)
		},
		"the CA": func(t *testing.T, f *configured, c *rest.Config, start func()) {
			c.CAFile, c.CAData = f.file("ca", c.CAData), nil
			start()
			next := testutil.Must(testutil.NewCA(testutil.CertOptions{CommonName: "next"}))
			f.file("ca", next.CertPEM[:len(next.CertPEM)/2])
			f.awaitRefreshErr("the CA")
			wantEqual(t, "the user", f.user(), "old")
			testutil.NoError(t, f.Front.SetCAs(next, f.API.CA))
			f.file("ca", next.CertPEM)
			testutil.EventuallyEqual(t, "the CA in use", func() string { return string(testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).CAData) }, string(next.CertPEM))
			f.API.AcceptToken(c.BearerToken, "new", testutil.MastersGroup)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := configure(t, testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true, Front: true}))
			config := f.anonymous()
			config.BearerToken = f.tokenOf("old")
			test(t, f, config, func() {
				f.use(func() *rest.Config { return config })
				// The file's watch outlives another cluster that shares it.
				other := types.NamespacedName{Name: "other"}
				testutil.NoError(t, errOf(f.pool.Clientset(t.Context(), other)))
				wantEqual(t, "the user", f.user(), "old")
				f.pool.Forget(other)
			})
			testutil.EventuallyEqual(t, "the user", f.user, "new")
			testutil.EventuallyEqual(t, "the refresh's error", func() error { return f.status().RefreshErr }, nil)
			testutil.NoError(t, f.pool.Shutdown(t.Context()))
		})
	}
}

func TestOnlyAChangedRESTConfigReconnects(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(f *configured, c *rest.Config){
		"the address":   func(f *configured, c *rest.Config) { c.Host = testutil.Must(f.MoveEndpoint()).URL() },
		"the token":     func(f *configured, c *rest.Config) { c.BearerToken = f.tokenOf("operator") },
		"impersonation": func(_ *configured, c *rest.Config) { c.Impersonate.UserName = "operator" },
		"the dialer":    func(_ *configured, c *rest.Config) { c.Dial = nil },
		"the wrapper":   func(_ *configured, c *rest.Config) { c.WrapTransport = tokenProvider("").WrapTransport },
		"the proxy": func(f *configured, c *rest.Config) {
			c.Proxy = http.ProxyURL(testutil.Must(url.Parse(testutil.NewTestProxy(f.t).URL())))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := configure(t, testutil.NewTestCluster(t, members(0)))
			base := f.anonymous()
			base.BearerToken = f.tokenOf("operator")
			var changed atomic.Pointer[rest.Config]
			var configs, dialledWith, dials atomic.Int32
			fresh := func() *rest.Config {
				c, number := rest.CopyConfig(base), configs.Add(1)
				c.Proxy, c.WrapTransport = http.ProxyURL(nil), observing(func(*http.Request, *http.Response) {})
				c.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
					dials.Add(1)
					dialledWith.Store(number)
					return new(net.Dialer).DialContext(ctx, network, address)
				}
				return c
			}
			f.use(func() *rest.Config {
				if c := changed.Load(); c != nil {
					return c
				}
				return fresh()
			})
			wantEqual(t, "the user", f.user(), "operator")
			events := f.pool.Subscribe(t.Context())
			sockets := dials.Load()
			// A refresh begins only when the one before it has been dealt with.
			for range 3 {
				before := configs.Load()
				f.pool.Refresh(f.Key)
				testutil.EventuallyEqual(t, "ProfileFor has run", func() bool { return configs.Load() > before }, true)
			}
			wantEqual(t, "the user", f.user(), "operator")
			wantEqual(t, "dials", dials.Load(), sockets)
			f.Relay().Cut()
			testutil.EventuallyEqual(t, "a later closure has dialled", func() bool { return f.user() == "operator" && dialledWith.Load() > 2 }, true)

			next := fresh()
			change(f, next)
			changed.Store(next)
			f.pool.Refresh(f.Key)
			testutil.Eventually(t, "the new config is in use", func() error {
				select {
				case e := <-events:
					if e.Type == etcdpool.EventCredentialsChanged {
						return nil
					}
				default:
				}
				return errors.New("no event says so")
			})
		})
	}
}

func TestAProfileWhoseRESTConfigCannotWorkIsRefused(t *testing.T) {
	t.Parallel()
	host, dial := "https://"+testutil.ClosedAddr(t), new(net.Dialer).DialContext
	for want, profile := range map[string]etcdpool.Profile{
		"has a Transport":                 {RESTConfig: &rest.Config{Host: host, Transport: http.DefaultTransport}},
		"has no Host":                     {RESTConfig: &rest.Config{}},
		"both InCluster and a RESTConfig": {RESTConfig: &rest.Config{Host: host}, InCluster: true},
		"have a Dial":                     {RESTConfig: &rest.Config{Host: host, Dial: dial}, Dial: dial},
	} {
		if _, err := etcdpool.New(etcdpool.Options{Profile: profile}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q in: %v", want, err)
		}
	}
}

func TestARESTConfigNeedsCredentialsOnlyForEtcdsSecrets(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, members(0))
	config := testutil.Must(clientcmd.RESTConfigFromKubeConfig(c.Kubeconfig().Bytes()))
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Profile: etcdpool.Profile{RESTConfig: config, Route: etcdpool.PortForward{Selector: c.Selector()}}}))
	defer pool.Close()
	testutil.NoError(t, readAPI(t.Context(), testutil.Must(pool.Client(t.Context(), c.Key))))
	wantReason(t, errOf(pool.Etcd(t.Context(), c.Key)), remoteerr.CredentialsMissing, "Options.Credentials is nil")
}

func TestABadRESTConfigIsExplainedWithoutItsCredentials(t *testing.T) {
	t.Parallel()
	const secret = "hunter2hunter2"
	cluster := testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true, Front: true})
	cluster.Front.Intercept(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		http.Error(w, "no entry for "+r.Header.Get("Authorization"), http.StatusForbidden)
	})
	plugin := func(change func(*clientcmdapi.ExecConfig)) func(*configured, *rest.Config) {
		return func(_ *configured, c *rest.Config) {
			c.ExecProvider = &clientcmdapi.ExecConfig{APIVersion: "client.authentication.k8s.io/v1", Command: "/bin/echo", Args: []string{secret}}
			change(c.ExecProvider)
		}
	}
	const invalid, missing = remoteerr.CredentialsInvalid, remoteerr.CredentialsMissing
	for want, tc := range map[string]struct {
		change func(*configured, *rest.Config)
		reason remoteerr.Reason
	}{
		"no entry for Bearer":    {func(_ *configured, c *rest.Config) { c.WrapTransport = tokenProvider(secret).WrapTransport }, remoteerr.Unauthorized},
		"Bearer [redacted]":      {func(f *configured, c *rest.Config) { c.BearerTokenFile = f.file("token", []byte(secret)) }, remoteerr.Unauthorized},
		"BearerTokenFile: open":  {func(f *configured, c *rest.Config) { c.BearerTokenFile = filepath.Join(f.dir, "none") }, missing},
		"token is empty":         {func(f *configured, c *rest.Config) { c.BearerTokenFile = f.file("token", nil) }, invalid},
		"is not a regular file":  {func(f *configured, c *rest.Config) { c.KeyFile = f.dir }, invalid},
		"over the limit":         {func(f *configured, c *rest.Config) { c.KeyFile = f.file("key", make([]byte, 2<<20)) }, invalid},
		"the bearer token has":   {func(_ *configured, c *rest.Config) { c.BearerToken = secret + "\n" + secret }, invalid},
		"the client key":         {func(f *configured, c *rest.Config) { c.CertData, c.KeyData = f.API.CA.CertPEM, []byte(secret) }, invalid},
		"Host has a user name":   {func(f *configured, c *rest.Config) { c.Host = "https://me:" + secret + "@" + f.Relay().Addr() }, invalid},
		"an http:// Host":        {func(f *configured, c *rest.Config) { c.Host = "http://" + f.Relay().Addr() }, invalid},
		"it has Insecure set":    {func(_ *configured, c *rest.Config) { c.CAData, c.Insecure = nil, true }, invalid},
		"no Auth Provider found": {func(_ *configured, c *rest.Config) { c.AuthProvider = &clientcmdapi.AuthProviderConfig{Name: "none"} }, invalid},
		"asks for a terminal":    {plugin(func(e *clientcmdapi.ExecConfig) { e.InteractiveMode = clientcmdapi.AlwaysExecInteractiveMode }), invalid},
		"PluginPolicy does not": {plugin(func(e *clientcmdapi.ExecConfig) {
			e.PluginPolicy = clientcmdapi.PluginPolicy{PolicyType: clientcmdapi.PluginPolicyAllowlist, Allowlist: []clientcmdapi.AllowlistEntry{{Command: "sh"}}}
		}), invalid},
		"its Proxy has failed": {func(f *configured, c *rest.Config) {
			c.Proxy = func(*http.Request) (*url.URL, error) {
				return url.Parse("http://me:" + secret + "/@" + f.Relay().Addr())
			}
		}, invalid},
		"it panicked": {func(_ *configured, c *rest.Config) { c.Proxy = func(*http.Request) (*url.URL, error) { panic("oops") } }, invalid},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			f := configure(t, cluster)
			config := f.anonymous()
			tc.change(f, config)
			f.use(func() *rest.Config { return config })
			err := errOf(f.pool.Clientset(t.Context(), f.Key))
			wantReason(t, err, tc.reason, want)
			f.pool.Close()
			wantEqual(t, "the secret shows", strings.Contains(fmt.Sprintf("%+v %s", err, f.logs), secret), false)
		})
	}
}
