package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestAMixedFleet(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	key := func(name string) types.NamespacedName {
		return types.NamespacedName{Namespace: s.Key.Namespace, Name: name}
	}
	ca, endpoint := s.Etcd.CA(), s.Etcd.Endpoints()[0]
	client := testutil.Must(ca.Client("client"))
	s.store(
		testutil.KubeconfigSecret(key("external"), s.Kubeconfig()), testutil.TLSSecret(key("external"), "etcd", ca.CertPEM, nil),
		testutil.TLSSecret(key("external"), "apiserver-etcd-client", client.CertPEM, client.KeyPEM),
		testutil.KubeconfigSecret(key("tenant-admin"), s.Kubeconfig()), testutil.TLSSecret(key("store"), "client", client.CertPEM, client.KeyPEM),
		testutil.KubeconfigSecret(key("eks-1"), s.Kubeconfig()),
	)
	profiles := " --profiles " + writeFile(t, t.TempDir(), "fleet.yaml", []byte("\ufeff"+strings.ReplaceAll(`# the fleet
---
clusters:
- {match: eks-*, noEtcd: true}
- {match: external, endpoints: ["`+endpoint+`"]}
- match: ten*
  hosted: {namespace: kube-system, selector: "`+s.Selector()+`"}
  serverName: localhost
  kubeconfig: {secret: "{name}-admin-kubeconfig"}
  ca: {secret: "{namespace}/external-etcd"}
  cert: {secret: store-client}
- {match: prod, distribution: rke2, selector: "`+s.Selector()+`"}
- {match: vacant, hosted: {selector: app=none}, ca: {secret: prod-etcd}, noAPIServer: true}
`, "\n", "\r\n")))

	s.run(exitHealthy, "status"+profiles, "eks-1 NoEtcd", "external Healthy 1/1", "prod Healthy 1/1", "tenant Healthy 1/1")
	s.run(exitHealthy, "doctor tenant"+profiles, "ok connection etcd answers at "+s.Node(0).Pod, "ok readiness")
	s.run(exitUnreachable, "doctor vacant"+profiles, "BROKEN connection")
	s.run(exitHealthy, "doctor eks-1 --no-etcd eks-1", "ok readiness", "no etcd of yours")
	s.run(exitUnreachable, "status eks-2 --no-etcd eks-*", "eks-2-kubeconfig")
	s.run(exitHealthy, "status external -o json --etcd-endpoints "+endpoint, `"route": "at 127.0.0.1:`)

	s.run(exitHealthy, "status eks-1 --no-etcd eks-1", "Nearest expiry")
	stale := s.Kubeconfig()
	stale.Client = testutil.Must(s.API.CA.Issue(testutil.CertOptions{Lifetime: -time.Hour}))
	s.store(testutil.KubeconfigSecret(key("external"), stale), testutil.KubeconfigSecret(key("eks-1"), stale))
	s.run(exitHealthy, "status"+profiles, "eks-1 NoEtcd - - - expired", "GiB expired")
	if out := s.run(exitHealthy, "status external"+profiles, "Expired: Secret "+key("external-kubeconfig").String()); bytes.Contains(out, []byte("Nearest expiry")) {
		t.Errorf("a later expiry is called the nearest:\n%s", out)
	}

	for typed, want := range map[string]string{
		"status e": "eks-1\nexternal\n:4\n", "doctor " + s.Key.Namespace + "/p": s.Key.String() + "\n:4\n", "snapshot prod f": ":0\n",
	} {
		var out bytes.Buffer
		code := run(t.Context(), machine{}, slices.Concat([]string{"kubectl_complete-etcdpool"}, s.shell().common, strings.Fields(typed)), &out, io.Discard)
		if code != exitHealthy || out.String() != want {
			t.Errorf("completing %q: got %q, want %q", typed, &out, want)
		}
	}
}

func TestAWatchSeesClustersComeAndGo(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	ctx, interrupt := context.WithTimeout(t.Context(), time.Minute)
	defer interrupt()
	frames, output := io.Pipe()
	defer frames.Close()
	code, sh := make(chan exitCode, 1), s.shell()
	go func() {
		code <- sh.call(ctx, "status -w --interval 50ms --no-etcd eks", output, io.Discard)
		_ = output.Close()
	}()
	// A frame is one write, and so one read.
	await := func(what string, holds func(frame string) bool) {
		t.Helper()
		for buffer := make([]byte, 4096); ; {
			n, err := frames.Read(buffer)
			if err != nil {
				t.Fatalf("the watch never showed %s: %v", what, err)
			}
			if holds(strings.Join(strings.Fields(string(buffer[:n])), " ")) {
				return
			}
		}
	}
	await("prod", func(frame string) bool { return strings.Contains(frame, "prod Healthy 1/1") })
	eks := testutil.KubeconfigSecret(types.NamespacedName{Namespace: s.Key.Namespace, Name: "eks"}, s.Kubeconfig())
	s.store(eks)
	await("a new cluster", func(frame string) bool { return strings.Contains(frame, "eks NoEtcd") })
	testutil.NoError(t, s.API.Client.CoreV1().Secrets(eks.Namespace).Delete(t.Context(), eks.Name, metav1.DeleteOptions{}))
	await("it gone", func(frame string) bool { return !strings.Contains(frame, "eks") })
	interrupt()
	testutil.Must(io.Copy(io.Discard, frames))
	if got := <-code; got != exitHealthy {
		t.Errorf("the watch ended with %v", got)
	}
}

func TestNoEtcdNeedsEvidence(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	testutil.NoError(t, s.API.Client.CoreV1().Secrets(s.Key.Namespace).Delete(t.Context(), "prod-etcd", metav1.DeleteOptions{}))
	// The API server is shared, so the front hides its pods and Nodes, but for what a case shows or refuses.
	var shown, refused atomic.Pointer[string]
	set := func(show, refuse string) { shown.Store(&show); refused.Store(&refuse) }
	set("", "")
	s.editKubeconfig(func(k *testutil.Kubeconfig) {
		k.Server = s.front(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			resource, query := path.Base(r.URL.Path), r.URL.Query()
			if resource == *refused.Load() {
				http.Error(w, "no", map[bool]int{true: http.StatusInternalServerError, false: http.StatusForbidden}[resource == "readyz"])
				return
			}
			if query.Has("labelSelector") && resource != *shown.Load() {
				query.Set("labelSelector", query.Get("labelSelector")+",hidden=true")
				r.URL.RawQuery = query.Encode()
			}
			next.ServeHTTP(w, r)
		})
	})

	s.run(exitHealthy, "status", "prod NoEtcd")
	s.run(exitHealthy, "doctor prod", "no etcd of yours: its API server is healthy")
	s.run(exitUnreachable, "status prod --etcd-endpoints "+s.Etcd.Endpoints()[0], "CredentialsMissing")
	for _, field := range []string{"ca", "caKey", "cert", "key"} {
		profiles := writeFile(t, t.TempDir(), "fleet.yaml", []byte("clusters: [{match: prod, "+field+": {secret: store}}]"))
		s.run(exitUnreachable, "status --profiles "+profiles, "CredentialsMissing")
	}
	for _, tc := range [][2]string{{"pods", ""}, {"nodes", ""}, {"", "pods"}, {"", "nodes"}, {"", "readyz"}} {
		set(tc[0], tc[1])
		s.run(exitUnreachable, "status", "CredentialsMissing")
	}
	set("", "")
	s.store(testutil.TLSSecret(s.Key, "apiserver-etcd-client", nil, nil))
	s.run(exitUnreachable, "status", "CredentialsMissing")
}

func TestBadProfilesAreNamed(t *testing.T) {
	t.Parallel()
	for entry, says := range map[string]string{
		"":                        `"clusters" has no value`,
		"{noEtcd: true}":          "can match no cluster",
		"{match: a/b/c}":          "can match no cluster",
		"{match: a, endpoint: b}": `unknown field "endpoint"`,
		"{match: a}, {match: b, distribution: talos}":  `entry 2: unknown distribution "talos"`,
		"{match: a, noEtcd: true, endpoints: ['b:1']}": "only one of",
		"{match: a, endpoints: [b/c]}":                 "not host:port",
		"{match: /a}":                                  "can match no cluster",
		"{match: a/}":                                  "can match no cluster",
		"{match: a}]\n---\nclusters: [{match: b}":      "more than one YAML document",
		"{match: a, ca: {secret: a/b/c}}":              `"a/b/c" cannot name a Secret`,
		"{match: a, cert: {secret: '{cluster}-etcd'}}": "cannot name a Secret",
		"{match: a, hosted: {port: 1}}":                "needs a selector",
		"{match: a, hosted: {selector: a=b=c}}":        "invalid selector",
		"{match: a, noAPIServer: true}":                "needs endpoints or hosted",

		"{match: a, endpoints: []}":                                           `line 1: "endpoints" has no value`,
		"{match: a, endpoints: [',']}":                                        "has no address",
		"{match: a, hosted: }":                                                `"hosted" has no value`,
		"{match: a, noEtcd: true, noetcd: false}":                             "given twice",
		"{match: 'a, b'}":                                                     "can match no cluster",
		"{match: a, endpoints: [b], selector: c}":                             "selector has no effect",
		"{match: a, endpoints: [b], noAPIServer: true, kubeconfig: {key: c}}": "kubeconfig has no effect",
		"{match: a, noEtcd: true, ca: {secret: b}}":                           "does not go with",
		"{match: 'a*'}, {match: c}, {match: 'n/ab?'}":                         "entry 3 can never count, since entry 1",
		"{match: '*/*'}, {match: a}":                                          "can never count",

		"{match: a, endpoints: ['http://b:1', 'c:1']}":           "only one kind",
		"{match: a, endpoints: ['http://b:1'], ca: {secret: c}}": "have no TLS",
		"{match: a, endpoints: ['http://b:1'], serverName: c}":   "have no TLS",
		"{match: a, noClientCert: true, cert: {secret: c}}":      "does not go with",
		"{match: a, noClientCert: true, noEtcd: true}":           "does not go with",
		"{match: a, user: 'root:hunter2'}":                       "give both",
		"{match: a, password: {secret: b}}":                      "give both",
		"{match: a, user: root, password: {key: b}}":             "give both",
		"{match: a, user: root, password: hunter2}":              "cannot unmarshal",
		"{match: a, user: root, password: {secret: hunter2!}}":   "cannot name a Secret",
	} {
		if _, err := parseRules([]byte("clusters: [" + entry + "]")); err == nil || strings.Contains(err.Error(), secretWord) || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want %q", entry, err, says)
		}
	}
}

func TestAnEmptyFlagIsNotIgnored(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--profiles", "--etcd-endpoints"} {
		newShell(t).refuses(exitError, "status prod --kubeconfig /no/such "+flag+"=", flag+" is empty")
	}
}

func TestWhichClustersThereAre(t *testing.T) {
	t.Parallel()
	var secrets []metav1.PartialObjectMetadata
	for _, name := range []string{"prod-kubeconfig", "prod-etcd", "t1-admin-kubeconfig", "odd-kubeconfig"} {
		secrets = append(secrets, metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: name}})
	}
	for entries, want := range map[string]string{
		"{match: none}": "[a/odd a/prod a/t1-admin]",
		`{match: "t*", kubeconfig: {secret: "{name}-admin-kubeconfig"}}`:                      "[a/odd a/prod a/t1]",
		"{match: a/even, kubeconfig: {secret: odd-kubeconfig}}, {match: a/prod}":              "[a/even a/prod a/t1-admin]",
		"{match: a/store, noAPIServer: true, endpoints: ['b:1']}, {match: b/x}, {match: a/*}": "[a/odd a/prod a/store a/t1-admin]",
	} {
		if got := fmt.Sprint(testutil.Must(parseRules([]byte("clusters: ["+entries+"]"))).clustersIn("a", secrets)); got != want {
			t.Errorf("%s: got %s, want %s", entries, got, want)
		}
	}
}

func TestAStatefulSetsPodIsVerifiedByItsDNSName(t *testing.T) {
	t.Parallel()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "store", Name: "etcd-0"}, Spec: corev1.PodSpec{Hostname: "etcd-0", Subdomain: "etcd"}}
	if got := podHost(pod); got != "etcd-0.etcd.store.svc" {
		t.Errorf("got %s", got)
	}
}
