package etcdpool_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	execv1 "k8s.io/client-go/pkg/apis/clientauthentication/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// pluginScript notes its process, and prints the file "answer". While the file
// "hang" exists it waits, and so does a child that holds its output open.
// The file "spare" lets later runs through.
const pluginScript = `cd "$1" || exit
echo $$ >>runs
if [ -e hang ] && [ ! -e spare ]; then
	while [ -e hang ]; do sleep 0.1; done &
	echo $$ $! >>hung
	wait
fi
cat answer`

// execPlugin is an exec plugin that a test controls. The pool needs allowPlugins.
type execPlugin struct {
	f   *fixture
	dir string
	// token is what it answers with at first, with no expiry.
	token string
}

func allowPlugins(o *etcdpool.Options) { o.Profile.Policy.AllowExec = []string{"/bin/sh"} }

// noPoolTimeouts leaves only the test to end a wait, and to set off a probe.
func noPoolTimeouts(o *etcdpool.Options) {
	o.DialTimeout, o.APITimeout, o.ProbeTimeout, o.ProbeInterval = time.Hour, time.Hour, time.Hour, time.Hour
}

func (f *fixture) newPlugin() *execPlugin {
	p := &execPlugin{f: f, dir: f.t.TempDir(), token: f.TokenKubeconfig().Token}
	p.answer(execv1.ExecCredentialStatus{Token: p.token})
	return p
}

// secret returns the cluster's kubeconfig, with the plugin as its only credential.
func (p *execPlugin) secret() *corev1.Secret { return p.secretWith(clientcmdapi.AuthInfo{}) }

func (p *execPlugin) secretWith(user clientcmdapi.AuthInfo) *corev1.Secret {
	user.Exec = &clientcmdapi.ExecConfig{
		APIVersion: execv1.SchemeGroupVersion.String(), InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
		Command: "/bin/sh", Args: []string{"-c", pluginScript, "plugin", p.dir},
	}
	secret := p.f.KubeconfigSecret()
	config := testutil.Must(clientcmd.Load(secret.Data["value"]))
	config.AuthInfos["user"] = &user
	secret.Data["value"] = testutil.Must(clientcmd.Write(*config))
	return secret
}

func (p *execPlugin) answer(status execv1.ExecCredentialStatus) {
	kind := metav1.TypeMeta{APIVersion: execv1.SchemeGroupVersion.String(), Kind: "ExecCredential"}
	p.write("answer", testutil.Must(json.Marshal(execv1.ExecCredential{TypeMeta: kind, Status: &status})))
}

// longAgo is an expiry that has each request run the plugin.
var longAgo = &metav1.Time{Time: time.Unix(1, 0)}

// answerExpired has each request run the plugin, so that hang takes effect at once.
func (p *execPlugin) answerExpired() {
	p.answer(execv1.ExecCredentialStatus{Token: p.token, ExpirationTimestamp: longAgo})
}

// hang makes later runs wait until resume, or the end of the test.
func (p *execPlugin) hang()   { p.write("hang", nil) }
func (p *execPlugin) resume() { testutil.NoError(p.f.t, os.Remove(filepath.Join(p.dir, "hang"))) }

func (p *execPlugin) runs() int { return len(p.processes("runs")) }

func (p *execPlugin) awaitHung() {
	p.f.t.Helper()
	testutil.EventuallyEqual(p.f.t, "whether the plugin hangs", func() bool { return slices.ContainsFunc(p.processes("hung"), processAlive) }, true)
}

// alive reports whether the process of any run is still there.
func (p *execPlugin) alive() bool { return slices.ContainsFunc(p.processes("runs"), processAlive) }

// awaitGone waits until no run is left, and no child of one.
func (p *execPlugin) awaitGone() {
	p.f.t.Helper()
	testutil.EventuallyEqual(p.f.t, "whether the plugin or its child lives", func() bool {
		return p.alive() || slices.ContainsFunc(p.processes("hung"), processAlive)
	}, false)
}

func (p *execPlugin) write(name string, content []byte) {
	draft := filepath.Join(p.dir, "draft")
	testutil.NoError(p.f.t, errors.Join(os.WriteFile(draft, content, 0o600), os.Rename(draft, filepath.Join(p.dir, name))))
}

func (p *execPlugin) processes(file string) []string {
	text, _ := os.ReadFile(filepath.Join(p.dir, file)) // The first run makes it.
	return strings.Fields(string(text))
}

// processAlive takes a zombie for dead: a container may have nothing that reaps orphans.
func processAlive(pid string) bool {
	process := testutil.Must(os.FindProcess(testutil.Must(strconv.Atoi(pid))))
	defer func() { _ = process.Release() }()
	stat, _ := os.ReadFile("/proc/" + pid + "/stat") // Only Linux has it.
	return !strings.Contains(string(stat), ") Z ") && process.Signal(syscall.Signal(0)) == nil
}

// pluginWait is a way to wait for a plugin.
type pluginWait struct {
	members   int
	connected bool
	call      func(context.Context, *fixture) error
}

var pluginWaits = map[string]pluginWait{
	"dial":    {0, false, callAPI},
	"request": {0, true, callAPI},
	"tunnel":  {1, true, openTunnel},
}

func callAPI(ctx context.Context, f *fixture) error {
	live, err := f.pool.LiveClient(ctx, f.Key)
	if err != nil {
		return err
	}
	return readAPI(ctx, live)
}

func openTunnel(ctx context.Context, f *fixture) error {
	conn, err := f.pool.DialPod(ctx, f.Key, f.pod(0), testutil.EtcdPort)
	if err != nil {
		return err
	}
	return conn.Close()
}

// prepare returns a cluster whose next call runs the plugin.
func (w pluginWait) prepare(t *testing.T, options ...option) (*fixture, *execPlugin) {
	t.Helper()
	f := newFixture(t, members(w.members), append([]option{allowPlugins, noPoolTimeouts}, options...)...)
	p := f.newPlugin()
	p.answerExpired()
	f.secrets.Set(p.secret())
	if w.connected {
		testutil.Eventually(t, "the cluster answers", func() error { return callAPI(t.Context(), f) })
	}
	return f, p
}

func TestADeadlineHoldsWhileAPluginHangsAndTheRunGoesOn(t *testing.T) {
	t.Parallel()
	for name, w := range pluginWaits {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, p := w.prepare(t)
			p.hang()
			before := p.runs()
			for range 3 {
				ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
				err := inBackground(t, func() error { return w.call(ctx, f) })()
				cancel()
				wantEqual(t, "MaybeSent", wantReason(t, err, remoteerr.Timeout).MaybeSent, false)
				p.awaitHung()
			}

			p.answer(execv1.ExecCredentialStatus{Token: p.token})
			p.resume()
			testutil.NoError(t, w.call(t.Context(), f))
			wantEqual(t, "runs", p.runs()-before, 1)
		})
	}
}

func TestAPITimeoutBoundsTheWaitForAPlugin(t *testing.T) {
	t.Parallel()
	f, p := pluginWaits["request"].prepare(t, func(o *etcdpool.Options) { o.APITimeout = short })
	live := f.live()
	p.hang()
	err := inBackground(t, func() error { return readAPI(t.Context(), live) })()
	wantEqual(t, "MaybeSent", wantReason(t, err, remoteerr.Timeout, "exec plugin").MaybeSent, false)
}

func TestAPluginThatRunsOutOfTimeIsNamedAndKilled(t *testing.T) {
	t.Parallel()
	for name, w := range pluginWaits {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, p := w.prepare(t, func(o *etcdpool.Options) { o.DialTimeout = short })
			p.hang()
			err := inBackground(t, func() error { return w.call(t.Context(), f) })()
			wantEqual(t, "MaybeSent", wantReason(t, err, remoteerr.Timeout, `the exec plugin "/bin/sh" did not answer`).MaybeSent, false)
			firstRun := p.processes("hung")[:2] // The pool goes on to make others.
			testutil.EventuallyEqual(t, "whether the run lives", func() bool { return slices.ContainsFunc(firstRun, processAlive) }, false)

			p.resume()
			testutil.Eventually(t, "the cluster answers", func() error { return w.call(t.Context(), f) })
		})
	}
}

func TestForgetAndCloseKillAPlugin(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		wait string
		end  func(*fixture)
	}{
		"Forget during a dial":   {"dial", func(f *fixture) { f.pool.Forget(f.Key) }},
		"Forget during a tunnel": {"tunnel", func(f *fixture) { f.pool.Forget(f.Key) }},
		"Close during a request": {"request", func(f *fixture) { f.pool.Close() }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := pluginWaits[tc.wait]
			f, p := w.prepare(t)
			p.hang()
			result := inBackground(t, func() error { return w.call(t.Context(), f) })
			p.awaitHung()
			tc.end(f)
			wantEqual(t, "whether the plugin lives", p.alive(), false)
			wantReason(t, result(), remoteerr.Closed)
			p.awaitGone()
		})
	}
}

func TestANewKubeconfigIsPromotedWhileAPluginHangs(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		wait string
		next func(*fixture) *corev1.Secret
	}{
		"a certificate during a dial":     {"dial", (*fixture).KubeconfigSecret},
		"a certificate during a tunnel":   {"tunnel", (*fixture).KubeconfigSecret},
		"another plugin during a request": {"request", func(f *fixture) *corev1.Secret { return f.newPlugin().secret() }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := pluginWaits[tc.wait]
			f, p := w.prepare(t)
			p.hang()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			result := inBackground(t, func() error { return w.call(ctx, f) })
			p.awaitHung()
			cancel()
			if err := result(); !errors.Is(err, context.Canceled) {
				t.Fatalf("got %v, want the cancellation", err)
			}

			f.publish(tc.next(f))
			p.awaitGone()
			testutil.NoError(t, w.call(t.Context(), f))
		})
	}
}

func TestAHungPluginDelaysNoOtherCluster(t *testing.T) {
	t.Parallel()
	f, p := pluginWaits["dial"].prepare(t)
	p.hang()
	testutil.NoError(t, f.pool.Connect(f.Key))
	p.awaitHung()

	// The other cluster has the very same kubeconfig, and its run finds no reason to hang.
	other, secret := f.Key, p.secret()
	other.Name += "-other"
	secret.Name = other.Name + "-kubeconfig"
	f.secrets.Set(secret)
	p.write("spare", nil)
	testutil.NoError(t, inBackground(t, func() error { return errOf(f.pool.LiveClient(t.Context(), other)) })())
	wantEqual(t, "whether the first run lives", processAlive(p.processes("hung")[0]), true)
}

func TestAPluginsAnswerIsKeptUntilItIsRefused(t *testing.T) {
	t.Parallel()
	cluster := members(1)
	cluster.Front = true
	f := newFixture(t, cluster, allowPlugins, func(o *etcdpool.Options) { o.RefreshInterval = 200 * time.Millisecond })
	p := f.newPlugin()
	p.answer(execv1.ExecCredentialStatus{Token: p.token, ExpirationTimestamp: &metav1.Time{Time: time.Now().Add(time.Hour)}})
	f.secrets.Set(p.secret())
	read := func() error { return callAPI(t.Context(), f) }

	testutil.NoError(t, errors.Join(read(), openTunnel(t.Context(), f)))
	sockets := f.Relay().Accepted()
	testutil.EventuallyEqual(t, "whether trials were made", func() bool { return f.Relay().Accepted() > sockets+1 }, true)
	f.cutOff()
	f.awaitState(etcdpool.StateDown)
	f.Relay().Heal()
	testutil.Eventually(t, "the cluster answers", read)
	wantEqual(t, "runs", p.runs(), 1)
	wantEqual(t, "RESTConfig's plugin", testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).ExecProvider.Command, "/bin/sh")

	p.answer(execv1.ExecCredentialStatus{Token: f.TokenKubeconfig().Token})
	f.API.RevokeToken(p.token)
	testutil.Eventually(t, "the cluster answers", read)
	wantEqual(t, "runs", p.runs(), 2)
}

func TestAPluginsNewCertificateComesIntoUse(t *testing.T) {
	t.Parallel()
	for _, first := range []string{"request", "tunnel"} {
		t.Run("found by a "+first, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1), allowPlugins, noPoolTimeouts)
			p := f.newPlugin()
			f.secrets.Set(p.secret())
			for _, user := range []string{f.User + "-first", f.User + "-second"} {
				pair := testutil.Must(f.API.CA.Client(user, testutil.MastersGroup))
				p.answer(execv1.ExecCredentialStatus{ClientCertificateData: string(pair.CertPEM), ClientKeyData: string(pair.KeyPEM), ExpirationTimestamp: longAgo})
				if first == "tunnel" {
					testutil.NoError(t, openTunnel(t.Context(), f))
					wantEqual(t, "the user's tunnels", f.API.Count(testutil.Request{User: user, Resource: "pods/portforward"}), 1)
				}
				clientset := testutil.Must(f.pool.Clientset(t.Context(), f.Key))
				review, err := clientset.AuthenticationV1().SelfSubjectReviews().Create(t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
				testutil.NoError(t, err)
				wantEqual(t, "user", review.Status.UserInfo.Username, user)
			}
		})
	}
}

func TestOtherCredentialsComeBeforeAPlugin(t *testing.T) {
	t.Parallel()
	for name, user := range map[string]func(*fixture) clientcmdapi.AuthInfo{
		"token": func(f *fixture) clientcmdapi.AuthInfo { return clientcmdapi.AuthInfo{Token: f.TokenKubeconfig().Token} },
		"certificate": func(f *fixture) clientcmdapi.AuthInfo {
			pair := f.Kubeconfig().Client
			return clientcmdapi.AuthInfo{ClientCertificateData: pair.CertPEM, ClientKeyData: pair.KeyPEM}
		},
		"password": func(f *fixture) clientcmdapi.AuthInfo {
			token := f.TokenKubeconfig().Token
			f.Front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if _, password, _ := r.BasicAuth(); password == "right" {
					r.Header.Set("Authorization", "Bearer "+token)
				}
				next.ServeHTTP(w, r)
			})
			return clientcmdapi.AuthInfo{Username: "user", Password: "right"}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, testutil.ClusterOptions{NoEtcd: true, Front: true}, allowPlugins)
			p := f.newPlugin()
			f.secrets.Set(p.secretWith(user(f)))
			testutil.NoError(t, callAPI(t.Context(), f))
			wantEqual(t, "runs", p.runs(), 0)
		})
	}
}

func TestAFailedPluginIsAConnectionError(t *testing.T) {
	t.Parallel()
	for name, w := range pluginWaits {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, p := w.prepare(t)
			p.write("answer", fmt.Appendf(nil, `{"apiVersion": %q, "kind": %[1]q}`, p.token))
			err := w.call(t.Context(), f)
			wantEqual(t, "MaybeSent", wantReason(t, err, remoteerr.Unreachable, `the exec plugin "/bin/sh" printed no ExecCredential`).MaybeSent, false)
			if said := err.Error() + f.logs.String() + libraryLogs.String(); strings.Contains(said, p.token) {
				t.Errorf("the plugin's output is in the error or a log: %v", err)
			}
		})
	}
}
