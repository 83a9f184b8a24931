package etcdpool_test

import (
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// leakHunt collects credentials, and all that a user might get to read.
type leakHunt struct {
	needles map[string]string // what each is a form of
	shown   []string
}

// hide notes a credential as it is, as fmt prints bytes, and as base64 at each
// of the three offsets that it can have in a longer text.
func (h *leakHunt) hide(what, secret string) {
	forms := []string{secret, fmt.Sprintf("%x", secret), strings.Trim(fmt.Sprintf("%d", []byte(secret)), "[]"),
		strings.TrimSuffix(strings.TrimPrefix(fmt.Sprintf("%#v", []byte(secret)), "[]byte{"), "}")}
	for offset := range 3 {
		rest := secret[offset:]
		forms = append(forms, base64.StdEncoding.EncodeToString([]byte(rest[:len(rest)/3*3])))
	}
	for _, form := range forms {
		h.needles[form] = what
	}
}

func (h *leakHunt) hideKey(what string, keyPEM []byte) {
	block, _ := pem.Decode(keyPEM)
	h.hide(what, string(block.Bytes[7:39])) // SEC 1's private scalar, which PKCS #8 repeats
	h.hide(what, strings.Split(string(keyPEM), "\n")[1])
}

func (h *leakHunt) show(values ...any) {
	for _, v := range values {
		encoded, _ := json.Marshal(v)
		h.shown = append(h.shown, fmt.Sprintf("%T: %[1]v %+[1]v %#[1]v %s", v, encoded))
		if err, ok := v.(error); ok && errors.Unwrap(err) != nil {
			h.show(errors.Unwrap(err))
		}
	}
}

func (h *leakHunt) leaks() (found []string) {
	for _, text := range h.shown {
		for needle, what := range h.needles {
			if strings.Contains(text, needle) {
				found = append(found, fmt.Sprintf("%s in %.400s", what, text))
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(found)))
}

func TestNoCredentialIsEverShown(t *testing.T) {
	t.Parallel()
	// klog's logger is global and unguarded, so the test has a process to itself.
	const alone = "ETCDPOOL_TEST_ALONE"
	if os.Getenv(alone) == "" {
		child := exec.CommandContext(t.Context(), testutil.Must(os.Executable()), "-test.run=^"+t.Name()+"$", "-test.timeout=3m", "-test.v")
		child.Env = append(os.Environ(), alone+"=1")
		if out, err := child.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
			t.Fatalf("%v:\n%s", err, out)
		}
		return
	}
	var logs, klogs testutil.Logs
	flags := flag.NewFlagSet("klog", flag.PanicOnError)
	klog.InitFlags(flags)
	testutil.NoError(t, flags.Set("v", "100"))
	klog.SetLogger(klogs.Logger(100))
	ctx := logr.NewContext(t.Context(), logs.Logger(100))

	var options etcdpool.Options
	configure := func(o *etcdpool.Options) {
		o.Logger = logs.Logger(100)
		options = *o
	}
	f := newFixture(t, fronted(1), configure)
	const typed, password = "typed-4f1c9e7a2b8d6035", "password-9b3e51d7c0a8"
	ca, stranger, proxy := f.Etcd.CA(), newCA(), testutil.NewTestProxy(t)
	pair, good := testutil.Must(ca.Client("supplied")), f.TokenKubeconfig()
	good.ProxyURL = strings.Replace(proxy.URL(), "//", "//user:"+password+"@", 1)
	h := &leakHunt{needles: map[string]string{}}
	h.hide("the good token", good.Token)
	h.hide("the bad token", typed)
	h.hide("the proxy's password", password)
	h.hideKey("the API client's key", f.Kubeconfig().Client.KeyPEM)
	h.hideKey("the etcd CA's key", ca.KeyPEM)
	h.hideKey("the other CA's key", stranger.KeyPEM)
	h.hideKey("the supplied key", pair.KeyPEM)

	both := good
	both.Client = f.Kubeconfig().Client
	f.secrets.Set(f.kubeconfig(both))
	live, etcd, clientset := f.live(), f.etcd(), testutil.Must(f.pool.Clientset(ctx, f.Key))
	testutil.NoError(t, errors.Join(readAPI(ctx, live), readEtcd(ctx, etcd)))
	inline := kamajiProfile(nil, kubeconfig.Item{Data: ca.CertPEM}, kubeconfig.Item{Data: pair.CertPEM}, kubeconfig.Item{Data: pair.KeyPEM})
	h.show(options, &options, inline, inline.Layout(f.Key), f.pool, f.status(), live, clientset, clientset.CoreV1().RESTClient(), etcd, etcd.Client(), f.member(0))

	edited := func(change func(*testutil.Kubeconfig)) *corev1.Secret {
		k := good
		change(&k)
		return f.kubeconfig(k)
	}
	raw := func(text string) *corev1.Secret {
		return opaqueSecret(f.Key.Namespace, f.KubeconfigSecret().Name, map[string][]byte{"value": []byte(text)})
	}
	replaced := func(with string) *corev1.Secret {
		return raw(strings.Replace(string(good.Bytes()), good.Token, with, 1))
	}
	etcdKey := func(key string) *corev1.Secret { return testutil.TLSSecret(f.Key, "etcd", ca.CertPEM, []byte(key)) }
	report := func(pool *etcdpool.Pool) {
		s := pool.Status(f.Key)
		h.show(s, s.Err, s.EtcdErr, s.RefreshErr, readAPI(ctx, live), readEtcd(ctx, etcd))
	}
	// fails shows what a new pool makes of the Secrets as they are.
	fails := func(name string, want remoteerr.Reason) {
		pool := newPool(t, f.secrets, logr.Discard(), func(o *etcdpool.Options) { *o = options })
		defer pool.Close()
		apiErr, etcdErr := errOf(pool.LiveClient(ctx, f.Key)), errOf(pool.Etcd(ctx, f.Key))
		if err := hasReason(errors.Join(apiErr, etcdErr), want); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		h.show(apiErr, etcdErr)
		report(pool)
	}
	const invalid = remoteerr.CredentialsInvalid
	for name, tc := range map[string]struct {
		secret *corev1.Secret
		reason remoteerr.Reason
	}{
		"bad YAML":           {replaced("[" + typed), invalid},
		"token as an alias":  {replaced("*" + typed), invalid},
		"token as a list":    {replaced("[" + typed + "]"), invalid},
		"token with a space": {replaced("Bearer " + typed), invalid},
		"bare token":         {raw(typed), invalid},
		"key for kubeconfig": {raw(string(ca.KeyPEM)), invalid},
		"base64 twice":       {raw(base64.StdEncoding.EncodeToString(both.Bytes())), invalid},
		"rejected token":     {edited(func(k *testutil.Kubeconfig) { k.Token = typed }), remoteerr.Unauthorized},
		"password in server": {edited(func(k *testutil.Kubeconfig) { k.Server = "https://u:" + password + "@" + f.Relay().Addr() }), invalid},
		"bad proxy URL":      {edited(func(k *testutil.Kubeconfig) { k.ProxyURL += "%zz" }), invalid},
		"dead proxy":         {edited(func(k *testutil.Kubeconfig) { k.ProxyURL = "http://u:" + password + "@" + testutil.ClosedAddr(t) }), remoteerr.Refused},
		"key for API CA":     {edited(func(k *testutil.Kubeconfig) { k.CA = ca.KeyPEM }), invalid},
		"mismatched key":     {etcdKey(string(stranger.KeyPEM)), invalid},
		"key cut short":      {etcdKey(string(ca.KeyPEM[:150])), invalid},
		"key on one line":    {etcdKey(strings.ReplaceAll(string(ca.KeyPEM), "\n", " ")), invalid},
		"key as certificate": {testutil.TLSSecret(f.Key, "etcd", []byte(strings.ReplaceAll(string(ca.KeyPEM), "EC PRIVATE KEY", "CERTIFICATE")), nil), invalid},
		"another CA":         {testutil.TLSSecret(f.Key, "etcd", stranger.CertPEM, stranger.KeyPEM), remoteerr.Untrusted},
	} {
		f.publish(tc.secret)
		fails(name, tc.reason)
		testutil.Eventually(t, name+" is reported", func() error { return hasReason(f.status().RefreshErr, tc.reason) })
		report(f.pool)
		f.publish(f.kubeconfig(good), f.EtcdSecret())
		testutil.Eventually(t, name+" is forgotten", func() error { return f.status().RefreshErr })
	}

	f.publish(testutil.TLSSecret(f.Key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM), etcdKey(""))
	testutil.EventuallyEqual(t, "the supplied pair is in use", func() bool { return f.expiry("etcd-client-certificate").Equal(pair.Cert.NotAfter) }, true)
	report(f.pool)

	for code, reason := range map[int]remoteerr.Reason{
		http.StatusUnauthorized: remoteerr.Unauthorized, http.StatusNotFound: remoteerr.Unreachable, http.StatusBadGateway: remoteerr.Unreachable,
	} {
		f.serve(func(w http.ResponseWriter, r *http.Request) {
			http.Error(w, fmt.Sprint(r.Header["Authorization"], r.Header), code)
		})
		fails(fmt.Sprint("a gateway that echoes headers with ", code), reason)
	}
	f.Relay().Retarget(f.Front.Addr())
	f.API.RevokeToken(good.Token)
	testutil.Eventually(t, "the token is refused", func() error { return hasReason(readAPI(ctx, live), remoteerr.Unauthorized) })
	h.show(errOf(f.pool.DialPod(ctx, f.Key, types.NamespacedName{Namespace: "kube-system", Name: f.Node(0).Pod}, testutil.EtcdPort)))
	report(f.pool)
	f.pool.Close()

	if len(klogs.Lines("Response Body")) == 0 || len(logs.Lines("Keeping the credentials")) == 0 {
		t.Error("the logs are not at full verbosity")
	}
	h.shown = slices.Concat(h.shown, logs.Lines(), klogs.Lines(), libraryLogs.Lines())
	for _, leak := range h.leaks() {
		t.Error(leak)
	}
	for _, planted := range []any{f.EtcdSecret().Data, good.Bytes(), string(both.Client.KeyPEM), struct{ Key []byte }{pair.KeyPEM}} {
		h.shown = nil
		if h.show(planted); len(h.leaks()) == 0 {
			t.Errorf("the search misses a credential in a %T", planted)
		}
	}
}

func TestAServiceThatIsNoProxyIsNotQuoted(t *testing.T) {
	t.Parallel()
	const banner = "internal-banner"
	service := testutil.Listen(t)
	defer func() { _ = service.Close() }()
	go func() {
		for conn, err := service.Accept(); err == nil; conn, err = service.Accept() {
			_, _ = io.WriteString(conn, banner+"\r\n")
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	f := newFixture(t, members(0))
	k := f.Kubeconfig()
	k.ProxyURL = "http://" + service.Addr().String()
	f.secrets.Set(f.kubeconfig(k))
	_, err := f.pool.LiveClient(t.Context(), f.Key)
	wantReason(t, err, remoteerr.Unreachable, service.Addr().String(), "does not answer in HTTP")
	if strings.Contains(err.Error(), banner) {
		t.Errorf("the service is quoted: %v", err)
	}
}
