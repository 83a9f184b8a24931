package execplugin

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestMain(m *testing.M) { testutil.Main(m) }

const (
	group  = "client.authentication.k8s.io/"
	secret = "s3cret"
)

func prints(version, status string) string {
	return fmt.Sprintf(`printf %%s '{"apiVersion": %q, "kind": "ExecCredential", "status": %s}'`, group+version, status)
}

var printsToken = prints("v1", `{"token": "s3cret"}`)

// shell returns a config whose plugin is a script, which runs in dir.
func shell(dir, script string) *rest.Config {
	return &rest.Config{Host: "https://127.0.0.1:1", ExecProvider: &clientcmdapi.ExecConfig{
		APIVersion: group + "v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
		Command: "/bin/sh", Args: []string{"-c", `cd "$0"; ` + script, dir},
	}}
}

// server stands in for a transport. No test here opens a socket.
type server func(*http.Request) (*http.Response, error)

func (s server) RoundTrip(req *http.Request) (*http.Response, error) { return s(req) }

func answers(code int) server {
	return func(req *http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: code, Body: http.NoBody, Request: req}, nil
	}
}

// send returns the Authorization header that got to s.
func send(ctx context.Context, config *rest.Config, s server) (string, error) {
	transport := testutil.Must(rest.HTTPWrappersForConfig(config, s))
	resp, err := transport.RoundTrip(testutil.Must(http.NewRequestWithContext(ctx, http.MethodGet, config.Host, nil)))
	if err != nil {
		return "", err
	}
	return resp.Request.Header.Get("Authorization"), nil
}

func take(t *testing.T, cache *Cache[int], key int, config *rest.Config) *Plugin {
	running := new(sync.WaitGroup)
	t.Cleanup(running.Wait)
	return testutil.Must(cache.Take(key, config, time.Hour, running))
}

func open(t *testing.T, config *rest.Config) (*Session, error) {
	s, err := take(t, new(Cache[int]), 0, config).Open(t.Context(), config, func() {})
	if err == nil {
		s.Greeted()
		t.Cleanup(s.Close)
	}
	return s, err
}

func read(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name)) // The plugin may not have written it yet.
	return string(text)
}

func TestAPluginIsRunAsByClientGo(t *testing.T) {
	t.Parallel()
	ca := testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	for name, edit := range map[string]func(*rest.Config){
		"plain":        func(*rest.Config) {},
		"cluster info": func(c *rest.Config) { c.ExecProvider.ProvideClusterInfo, c.Insecure = true, true },
		"all cluster info": func(c *rest.Config) {
			c.ExecProvider.ProvideClusterInfo, c.CAData, c.ServerName, c.DisableCompression = true, ca.CertPEM, "name", true
			c.Proxy = http.ProxyURL(&url.URL{Scheme: "socks5", Host: "127.0.0.1:2"})
			c.ExecProvider.Config = &runtime.Unknown{Raw: []byte(`{"audience":"<a>"}`), ContentType: runtime.ContentTypeJSON}
		},
		"arguments and environment": func(c *rest.Config) {
			c.ExecProvider.Args = append(c.ExecProvider.Args, "two words", "", "$HOME")
			c.ExecProvider.Env = []clientcmdapi.ExecEnvVar{{Name: "HOME", Value: "a=b"}, {Name: "KUBERNETES_EXEC_INFO", Value: "forged"}}
		},
	} {
		for _, version := range []string{"v1", "v1beta1"} {
			t.Run(name+" "+version, func(t *testing.T) {
				t.Parallel()
				dir := t.TempDir()
				config := shell(dir, `printf '[%s]' "$KUBERNETES_EXEC_INFO" "$HOME" "$PATH" "$@" >given; `+prints(version, `{"token": "s3cret"}`))
				config.ExecProvider.APIVersion = group + version
				edit(config)
				observe := func() string {
					header := testutil.Must(send(t.Context(), config, answers(http.StatusOK)))
					defer func() { testutil.NoError(t, os.Remove(filepath.Join(dir, "given"))) }()
					return header + read(dir, "given")
				}
				want := observe()
				testutil.Must(open(t, config))
				if got := observe(); got != want || !strings.Contains(got, "ExecCredential") || config.ExecProvider != nil {
					t.Errorf("got  %s\nwant %s", got, want)
				}
			})
		}
	}
}

func TestWhatAPluginMayPrint(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ script, failure string }{
		"JSON":                        {printsToken, ""},
		"YAML":                        {`printf 'apiVersion: ` + group + `v1\nkind: ExecCredential\nstatus: {token: s3cret}'`, ""},
		"much on standard error":      {"head -c 2000000 /dev/zero >&2; " + printsToken, ""},
		"a child that holds it open":  {"sleep 3600 & " + printsToken, ""},
		"an exit code":                {printsToken + "; exit 3", "exit status 3"},
		"nothing":                     {"", "no ExecCredential"},
		"a bare token":                {"echo s3cret", "no ExecCredential"},
		"another version":             {prints("v1beta1", `{"token": "s3cret"}`), "no ExecCredential"},
		"a bad time":                  {prints("v1", `{"token": "t", "expirationTimestamp": "s3cret"}`), "no ExecCredential"},
		"no status":                   {prints("v1", "null"), "neither a token"},
		"an empty status":             {prints("v1", "{}"), "neither a token"},
		"a token with a line break":   {prints("v1", `{"token": "s3cret\n"}`), "line break"},
		"a key with no certificate":   {prints("v1", `{"token": "t", "clientKeyData": "s3cret"}`), "not a pair"},
		"too much, and then it waits": {"head -c 2000000 /dev/zero; sleep 3600", "more than 1048576 bytes"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, err := open(t, shell(t.TempDir(), tc.script))
			if tc.failure == "" {
				testutil.NoError(t, err)
				if s.first.token != secret {
					t.Errorf("got the token %q", s.first.token)
				}
			} else if err == nil || !strings.Contains(err.Error(), tc.failure) || strings.Contains(err.Error(), secret) {
				t.Errorf("got %v, want %q and none of the output", err, tc.failure)
			}
		})
	}
}

func TestAnUnusableCommand(t *testing.T) {
	t.Parallel()
	config := shell("", "")
	config.ExecProvider.APIVersion = group + "v1alpha1"
	if _, err := new(Cache[int]).Take(0, config, time.Hour, nil); err == nil || !strings.Contains(err.Error(), "v1alpha1") {
		t.Errorf("an unknown version: got %v", err)
	}
	config = shell("", "")
	config.ExecProvider.Command = filepath.Join(t.TempDir(), "absent")
	if _, err := open(t, config); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a missing program: got %v", err)
	}
}

func TestStandardErrorIsBoundedText(t *testing.T) {
	t.Parallel()
	c := testutil.Must(newCommand(shell(t.TempDir(), `printf 'one\033[2J\ntwo, and more' >&2; exit 1`)))
	stderr := &boundedBuffer{limit: 11}
	if _, err := c.run(t.Context(), stderr); err == nil || strings.Contains(err.Error(), "two") {
		t.Errorf("got %v", err)
	}
	var got strings.Builder
	c.relay(&got, stderr.kept.String())
	if want := "the exec plugin \"/bin/sh\": one\uFFFD[2J\nthe exec plugin \"/bin/sh\": two\n"; got.String() != want {
		t.Errorf("got %q, want %q", &got, want)
	}
}

func TestWhatMakesAPluginRunAgain(t *testing.T) {
	t.Parallel()
	fails := func(err error) server { return func(*http.Request) (*http.Response, error) { return nil, err } }
	for name, tc := range map[string]struct {
		expires string
		server  server
		runs    int
	}{
		"nothing":               {"null", answers(http.StatusOK), 1},
		"an expiry to come":     {`"2999-01-01T00:00:00Z"`, answers(http.StatusOK), 1},
		"an expiry in the past": {`"2001-01-01T00:00:00Z"`, answers(http.StatusOK), 3},
		"401":                   {"null", answers(http.StatusUnauthorized), 2},
		"403":                   {"null", answers(http.StatusForbidden), 1},
		"a TLS alert":           {"null", fails(&net.OpError{Op: "remote error", Err: tls.AlertError(42)}), 2},
		"a lost socket":         {"null", fails(net.ErrClosed), 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			config := shell(dir, "echo >>runs; "+prints("v1", `{"token": "t", "expirationTimestamp": `+tc.expires+`}`))
			testutil.Must(open(t, config))
			_, _ = send(t.Context(), config, tc.server) // Some servers fail.
			testutil.Must(send(t.Context(), config, answers(http.StatusOK)))
			if got := len(read(dir, "runs")); got != tc.runs {
				t.Errorf("%d runs, want %d", got, tc.runs)
			}
		})
	}
}

func TestARunOutlivesAllButTheLastSession(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	config := shell(dir, "echo >>runs; while [ -e hang ]; do sleep 0.05; done; "+printsToken)
	p := take(t, new(Cache[int]), 0, config)
	closing := testutil.Must(p.Open(t.Context(), rest.CopyConfig(config), nil))
	staying := testutil.Must(p.Open(t.Context(), config, nil))
	defer staying.Close()
	closing.Greeted()
	staying.Greeted()
	testutil.NoError(t, os.WriteFile(filepath.Join(dir, "hang"), nil, 0o600))
	testutil.Must(send(t.Context(), config, answers(http.StatusUnauthorized)))

	result := make(chan error)
	go func() {
		_, err := closing.answer(t.Context())
		result <- err
	}()
	testutil.EventuallyEqual(t, "runs", func() int { return len(read(dir, "runs")) }, 2)
	closing.Close()
	if err := <-result; !errors.Is(err, errClosed) {
		t.Errorf("the closed session's wait: got %v", err)
	}
	testutil.NoError(t, os.Remove(filepath.Join(dir, "hang")))
	testutil.Must(send(t.Context(), config, answers(http.StatusOK)))
	if got := len(read(dir, "runs")); got != 2 {
		t.Errorf("%d runs, want 2", got)
	}
}

func TestACacheKeepsPluginsInUseAndTheLatest(t *testing.T) {
	t.Parallel()
	var cache Cache[int]
	get := func(key int) *Plugin { return take(t, &cache, key, shell("/", printsToken)) }
	plugins := []*Plugin{get(0)}
	defer testutil.Must(plugins[0].Open(t.Context(), &rest.Config{}, nil)).Close()
	for key := 1; key <= remembered+1; key++ {
		plugins = append(plugins, get(key))
	}
	for _, key := range []int{2, 0} {
		if get(key) != plugins[key] {
			t.Errorf("plugin %d was dropped", key)
		}
	}
	if get(1) == plugins[1] {
		t.Error("the oldest unused plugin was kept")
	}
}
