package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/go-logr/logr"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcdversion "go.etcd.io/etcd/api/v3/version"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "etcdpool" { // A remedy has run this program by a link.
		main()
	}
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	testutil.Main(m)
}

// site is a workload cluster whose Secrets are in a namespace of their own.
type site struct {
	*testutil.Cluster
	t          *testing.T
	management string // the path of its kubeconfig
}

func newSite(t *testing.T, etcd testutil.EtcdOptions) *site {
	t.Helper()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: etcd})
	c.Key = types.NamespacedName{Namespace: c.ID, Name: "prod"}
	testutil.Must(c.API.Client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.ID}}, metav1.CreateOptions{}))
	s := &site{Cluster: c, t: t, management: filepath.Join(t.TempDir(), "config")}
	direct := c.Kubeconfig()
	direct.Server = c.API.URL()
	testutil.NoError(t, os.WriteFile(s.management, direct.Bytes(), 0o600))
	s.store(c.Secrets()...)
	return s
}

func (s *site) store(secrets ...*corev1.Secret) {
	for _, secret := range secrets {
		api := s.API.Client.CoreV1().Secrets(secret.Namespace)
		_ = api.Delete(s.t.Context(), secret.Name, metav1.DeleteOptions{}) // It may not exist.
		testutil.Must(api.Create(s.t.Context(), secret, metav1.CreateOptions{}))
	}
}

func (s *site) editKubeconfig(edit func(*testutil.Kubeconfig)) {
	k := s.Kubeconfig()
	edit(&k)
	s.store(testutil.KubeconfigSecret(s.Key, k))
}

// front returns the URL of a gateway to the API server.
func (s *site) front(hook testutil.Hook) string {
	front := testutil.Must(s.API.NewFront(s.API.CA))
	s.t.Cleanup(front.Close)
	front.Intercept(hook)
	return front.URL()
}

// run checks the exit code, and that the output has all of parts and nothing
// that a terminal would act on.
func (s *site) run(want exitCode, args string, parts ...string) []byte {
	s.t.Helper()
	sh := s.shell()
	if strings.Contains(args, "--etcd-endpoints") {
		sh.common = slices.DeleteFunc(sh.common, func(arg string) bool { return strings.HasPrefix(arg, "--etcd-selector") })
	}
	stdout, stderr := sh.run(want, args, parts...)
	return []byte(stdout + stderr)
}

func (s *site) shell() *shell {
	sh := newShell(s.t)
	sh.common = []string{"--kubeconfig", s.management, "-n", s.Key.Namespace, "--etcd-selector=" + s.Selector(), "--dial-timeout", "3s"}
	return sh
}

// shell runs the command on a machine that has no variables, certificates or
// etcd but those that a test gives it.
type shell struct {
	t       *testing.T
	machine machine
	env     map[string]string
	common  []string
}

func newShell(t *testing.T) *shell {
	sh := &shell{t: t, env: map[string]string{}}
	sh.machine = machine{getenv: func(name string) string { return sh.env[name] }, pkiDirs: []string{t.TempDir()}, etcd: testutil.ClosedAddr(t)}
	return sh
}

func (sh *shell) call(ctx context.Context, args string, stdout, stderr io.Writer) exitCode {
	return run(ctx, sh.machine, slices.Concat([]string{"etcdpool"}, sh.common, strings.Fields(args)), stdout, stderr)
}

func (sh *shell) run(want exitCode, args string, parts ...string) (stdout, stderr string) {
	sh.t.Helper()
	var out, messages strings.Builder
	got := sh.call(sh.t.Context(), args, &out, &messages)
	all := out.String() + messages.String()
	if got != want {
		sh.t.Errorf("%s: %v, want %v:\n%s", args, got, want, all)
	}
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(all), " "), part) {
			sh.t.Errorf("%s: want %q in:\n%s", args, part, all)
		}
	}
	if strings.ContainsFunc(all, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		sh.t.Errorf("%s: control characters in %q", args, all)
	}
	if strings.Contains(all, secretWord) {
		sh.t.Errorf("%s: a password is in:\n%s", args, all)
	}
	return out.String(), messages.String()
}

// refuses checks that the command says one line, and on standard error.
func (sh *shell) refuses(want exitCode, args string, parts ...string) {
	sh.t.Helper()
	if stdout, stderr := sh.run(want, args, parts...); stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.HasPrefix(stderr, "error: ") {
		sh.t.Errorf("%s: want one line of error, got %q and %q", args, stdout, stderr)
	}
}

// writeFile returns the path.
func writeFile(t *testing.T, dir, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	testutil.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	testutil.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func newCA() *testutil.CA { return testutil.Must(testutil.NewCA(testutil.CertOptions{})) }

func TestStatus(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{Members: 3, NameSuffix: "\x1b[2J\u009b\u202e"})
	revision := func() int64 { return testutil.Must(s.Etcd.Admin().Get(t.Context(), "key")).Header.Revision }
	before := revision()
	s.run(exitHealthy, "status prod", "leader Healthy", s.Node(2).Name, "quorum: 1", "0% of 2.0 GiB", "Nearest expiry: the ", "(in 364 days)")
	s.run(exitHealthy, "status prod -o json", `"alarms": []`, `"dbSizeQuota": 2147483648`, `"lag": `, `"fragmentation": `, `"nextExpiry": {`)
	for _, command := range []string{"status", "doctor"} {
		s.run(exitHealthy, command+" prod -o json", `"revision": `, `"clusterVersion": "`+etcdversion.Cluster(etcdversion.Version)+`"`, `"issuer": "CN=etcd-ca"`)
	}
	s.run(exitHealthy, "status", s.Key.Namespace+" prod Healthy 3/3")

	var fromJSON, fromYAML struct{ Clusters []clusterSummary }
	testutil.NoError(t, json.Unmarshal(s.run(exitHealthy, "status -o json "+s.Key.String()), &fromJSON))
	testutil.NoError(t, yaml.Unmarshal(s.run(exitHealthy, "status -o yaml"), &fromYAML))
	for _, got := range [][]clusterSummary{fromJSON.Clusters, fromYAML.Clusters} {
		if len(got) != 1 || !got[0].Quorum || len(got[0].Members) != 3 || got[0].Members[0].ID != hex(s.Node(0).Member.ID()) {
			t.Errorf("got %+v", got)
		}
	}

	s.Node(1).Member.Stop()
	testutil.Must(s.Etcd.Leader(t.Context()))
	s.run(exitUnhealthy, "status prod", "prod is Unhealthy", "losing the quorum: 0")

	away := s.Kubeconfig()
	away.Server = "https://" + testutil.ClosedAddr(t)
	extra := testutil.KubeconfigSecret(types.NamespacedName{Namespace: s.Key.Namespace, Name: "prod-user"}, away)
	extra.Labels = map[string]string{"cluster.x-k8s.io/cluster-name": "prod"}
	s.store(extra, testutil.KubeconfigSecret(types.NamespacedName{Namespace: "default", Name: s.ID}, away))
	if out := s.run(exitUnhealthy, "status", "prod Unhealthy 2/3"); bytes.Contains(out, []byte("prod-user")) {
		t.Errorf("a user's kubeconfig was taken for a cluster:\n%s", out)
	}
	s.run(exitUnreachable, "status -A", "prod Unhealthy", "default "+s.ID+" Unreachable")

	s.run(exitHealthy, "snapshot prod "+filepath.Join(t.TempDir(), "db"))
	s.run(exitUnhealthy, "doctor prod", "BROKEN tunnel", "ok quorum 2 of 3", "BROKEN member "+s.Node(1).Name, "ok member "+s.Node(0).Name, "ok member "+s.Node(2).Name)
	for _, request := range s.API.Requests(testutil.Request{User: s.User}) {
		if !slices.Contains([]string{"get", "list", "watch"}, request.Verb) && request.Resource != "pods/portforward" && request.Resource != "selfsubjectaccessreviews" {
			t.Errorf("a change: %+v", request)
		}
	}
	if revision() != before {
		t.Error("etcd was written to")
	}

	s.Node(0).Member.Stop()
	first, _, _ := strings.Cut(string(s.run(exitUnhealthy, "doctor prod")), "Answering: ")
	if strings.Contains(first, "\n") || !strings.Contains(first, "quorum") || !strings.Contains(first, s.Node(0).Name) || !strings.Contains(first, s.Node(1).Name) {
		t.Errorf("the quorum and the dead members do not come first:\n%s", first)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	for args, says := range map[string]string{
		"status -o wide":                            "json or yaml",
		"status prod -A":                            "either a cluster",
		"status a/b/c":                              "NAME or NAMESPACE/NAME",
		"status other/prod":                         "leave out --namespace",
		"status -n kube-public":                     "found no Secret",
		"status --distribution talos":               "kubeadm, rke2 or k3s",
		"status --etcd-selector a=b=c":              "invalid selector",
		"status --kubeconfig /no/such":              "/no/such",
		"status --etcd-endpoints a:1":               "for one cluster",
		"status prod --etcd-endpoints a:":           `--etcd-endpoints: endpoint 0: "a:" is not host:port`,
		"status --no-etcd [":                        "--no-etcd: \"[\" can match no cluster",
		"status --profiles /no/such":                "--profiles: open /no/such",
		"status --profiles " + s.management:         "unknown field",
		"status --dial-timeout -1s":                 "--dial-timeout is -1s",
		"status --dial-timeout soon":                "--dial-timeout",
		"status --interval 1s":                      "needs --watch",
		"status -w --interval 0":                    "must be positive",
		"status --wide":                             "unknown flag: --wide",
		"statsu":                                    "unknown command",
		"version now":                               "unknown command",
		"doctor prod -o wide":                       "json or yaml",
		"snapshot prod":                             "snapshot CLUSTER FILE",
		"doctor":                                    "accepts 1 arg",
		"snapshot prod " + t.TempDir():              "not a regular file",
		"snapshot prod " + strings.Repeat("n", 250): "no file can be made in .: file name too long",
		"snapshot prod /no/such/dir/db":             "no such file",
	} {
		s.shell().refuses(exitError, args, says)
	}
	for _, command := range []string{"status", "status prod", "doctor prod", "snapshot prod " + filepath.Join(t.TempDir(), "db")} {
		s.run(exitError, command+" --server https://"+testutil.ClosedAddr(t), "management cluster")
	}
	var help bytes.Buffer
	if code := run(t.Context(), machine{}, []string{"/bin/kubectl-etcdpool", "status", "--help"}, &help, io.Discard); code != exitHealthy || !strings.Contains(help.String(), "kubectl etcdpool status") {
		t.Errorf("as a plugin:\n%s", &help)
	}
}

func TestTheDoctorNamesTheFirstBrokenStep(t *testing.T) {
	t.Parallel()
	kubeconfig := func(edit func(*site, *testutil.Kubeconfig)) func(*site) {
		return func(s *site) { s.editKubeconfig(func(k *testutil.Kubeconfig) { edit(s, k) }) }
	}
	for name, tc := range map[string]struct {
		fault func(*site)
		says  string
		code  exitCode
	}{
		"nothing": {func(*site) {}, "ok quorum", exitHealthy},
		"an API server with no etcd": {kubeconfig(func(s *site, k *testutil.Kubeconfig) {
			k.Server = s.front(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
				http.Error(w, "[-]etcd failed: reason withheld", http.StatusInternalServerError)
			})
		}), "BROKEN storage", exitUnreachable},
		"an API server that is shutting down": {kubeconfig(func(s *site, k *testutil.Kubeconfig) {
			k.Server = s.front(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if r.URL.Path != "/readyz" {
					next.ServeHTTP(w, r)
					return
				}
				http.Error(w, "[+]etcd ok\n[-]shutdown failed: reason withheld", http.StatusInternalServerError)
			})
		}), "BROKEN readiness the API server fails these checks: shutdown ok RBAC", exitUnhealthy},
		"silent etcd": {func(s *site) { s.Node(0).Member.Relay.Freeze() }, "BROKEN etcd TLS", exitUnreachable},
		"a Secret that only speaks of an expiry": {func(s *site) {
			secret := s.KubeconfigSecret()
			secret.Data["value"] = bytes.Replace(secret.Data["value"], []byte("current-context: "), []byte("current-context: it expired at "), 1)
			s.store(secret)
		}, "BROKEN parsing", exitUnreachable},
		"no Secret": {func(s *site) {
			testutil.NoError(s.t, s.API.Client.CoreV1().Secrets(s.Key.Namespace).Delete(s.t.Context(), "prod-etcd", metav1.DeleteOptions{}))
		}, "BROKEN Secret", exitUnreachable},
		"bad PEM": {func(s *site) { s.store(testutil.TLSSecret(s.Key, "etcd", []byte("bad"), nil)) }, "BROKEN parsing", exitUnreachable},
		"expired certificate": {kubeconfig(func(s *site, k *testutil.Kubeconfig) {
			k.Client = testutil.Must(s.API.CA.Issue(testutil.CertOptions{Lifetime: -time.Minute}))
		}), "BROKEN expiry", exitUnreachable},
		"closed port": {func(s *site) { s.Relay().Refuse() }, "BROKEN TCP", exitUnreachable},
		"wrong CA":    {kubeconfig(func(_ *site, k *testutil.Kubeconfig) { k.CA = newCA().CertPEM }), "BROKEN TLS", exitUnreachable},
		"unknown token": {
			kubeconfig(func(_ *site, k *testutil.Kubeconfig) { k.Client, k.Token = nil, "unknown" }), "BROKEN authentication", exitUnreachable,
		},
		"no permissions": {
			kubeconfig(func(s *site, k *testutil.Kubeconfig) { k.Client = testutil.Must(s.API.CA.Client("powerless")) }), "BROKEN RBAC", exitUnreachable,
		},
		"a server that talks to the terminal": {func(s *site) {
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusInternalServerError)
				_, _ = io.WriteString(w, `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": "\u001b]0;owned\u0007"}`)
			}))
			server.TLS = testutil.Must(s.API.CA.ClientTLS())
			server.TLS.Certificates[0] = testutil.Must(s.API.CA.Server()).TLS()
			server.StartTLS()
			s.t.Cleanup(server.Close)
			s.Relay().Retarget(server.Listener.Addr().String())
		}, "owned", exitUnreachable},
		"no pod":       {func(s *site) { testutil.NoError(s.t, s.Node(0).DeletePod(s.t.Context(), s.Node(0).Pod)) }, "BROKEN pods", exitUnreachable},
		"dead kubelet": {func(s *site) { s.Node(0).Kubelet.Stop() }, "kubelet and container runtime", exitUnreachable},
		"etcd down":    {func(s *site) { s.Node(0).Member.Stop() }, "etcd is not running", exitUnreachable},
		"wrong etcd CA": {func(s *site) {
			ca := newCA()
			s.store(testutil.TLSSecret(s.Key, "etcd", ca.CertPEM, ca.KeyPEM))
		}, "BROKEN etcd TLS", exitUnreachable},
		"a member that never started": {func(s *site) {
			testutil.Must(s.Etcd.Admin().MemberAddAsLearner(s.t.Context(), []string{testutil.Must(s.Etcd.Prepare()).PeerURL()}))
		}, "has never started: start it or remove it", exitUnhealthy},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, testutil.EtcdOptions{})
			tc.fault(s)
			if out := s.run(tc.code, "doctor prod", tc.says); bytes.Contains(out, []byte("Remedy: ")) == (tc.code == exitHealthy) {
				t.Errorf("a remedy belongs with a broken step:\n%s", out)
			}
		})
	}
}

func TestASnapshotIsPrivateAndAppearsOnlyWhole(t *testing.T) {
	t.Parallel()
	s, dir := newSite(t, testutil.EtcdOptions{}), t.TempDir()
	file := filepath.Join(dir, "db")
	revision := testutil.Must(s.Etcd.Admin().Put(t.Context(), "key", string(make([]byte, 1<<20)))).Header.Revision
	check := func() {
		t.Helper()
		entries := testutil.Must(os.ReadDir(dir))
		if mode := testutil.Must(os.Stat(file)).Mode(); len(entries) != 1 || mode != 0o600 {
			t.Errorf("found %v, with the mode %v", entries, mode)
		}
		if got := testutil.Must(snapshot.NewV3(zap.NewNop()).Status(file)).Revision; got != revision {
			t.Errorf("the snapshot is at revision %d, want %d", got, revision)
		}
	}
	s.run(exitHealthy, "snapshot prod "+file, "Saved 1.")
	check()
	s.run(exitError, "snapshot prod "+file, "--force")
	revision = testutil.Must(s.Etcd.Admin().Put(t.Context(), "other", "")).Header.Revision
	s.run(exitHealthy, "snapshot --force prod "+file)
	check()

	s.Relay().Throttle(200_000)
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.run(exitUnreachable, "snapshot --force prod "+file)
	}()
	testutil.EventuallyEqual(t, "part of the snapshot", func() bool {
		partial, _ := filepath.Glob(filepath.Join(dir, "*.partial"))
		info, err := os.Stat(strings.Join(partial, ""))
		return err == nil && info.Size() > 0
	}, true)
	s.Relay().Cut()
	<-done
	check()
}

func TestASnapshotOfACorruptClusterExitsUnhealthy(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	m := s.Node(0).Member
	testutil.Must(pb.NewMaintenanceClient(m.Admin().ActiveConnection()).Alarm(t.Context(),
		&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID(), Alarm: pb.AlarmType_CORRUPT}))
	s.run(exitUnhealthy, "snapshot prod "+filepath.Join(t.TempDir(), "db"), "corrupt")
}

func TestTheProgressBarIsDrawnOnlyOnATerminal(t *testing.T) {
	t.Parallel()
	var out bytes.Buffer
	newProgressBar(&out).show(1, 2)
	(&progressBar{terminal: &out}).show(1<<20, 2<<20)
	if want := "\r[" + strings.Repeat("=", 20) + strings.Repeat(" ", 20) + "] 1.0 MiB of 2.0 MiB "; out.String() != want {
		t.Errorf("got %q, want %q", &out, want)
	}
}
