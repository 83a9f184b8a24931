package kubeconfig_test

import (
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	server = `server: "https://localhost:6443"`
	token  = "token: " + canary
	plugin = "exec: {command: login, apiVersion: client.authentication.k8s.io/v1"
)

func trusting(ca string) string { return server + ", certificate-authority-data: " + b64(ca) }

func presenting(crt, key string) string {
	return "client-certificate-data: " + b64(crt) + ", client-key-data: " + b64(key)
}

func TestCosmeticChangesKeepTheSameAPI(t *testing.T) {
	ca, other := issue("ca", nil, asCA), issue("other", nil, asCA)
	admin := issue("admin", ca)
	trust, user := trusting(ca.crt()+other.crt()), presenting(admin.crt(), admin.key())
	clean := config(trust, user)
	replace := func(from, to string) string { return strings.Replace(clean, from, to, 1) }
	sec1 := block("EC PRIVATE KEY", must(x509.MarshalECPrivateKey(admin.signer.(*ecdsa.PrivateKey))))
	cases := map[string]string{
		"JSON":                  string(must(yaml.YAMLToJSON([]byte(clean)))),
		"as kubectl writes it":  string(must(clientcmd.Write(*must(clientcmd.Load([]byte(clean)))))),
		"document markers":      "---\n" + clean + "---\n",
		"no current-context":    replace("current-context: x\n", ""),
		"no kind":               replace("apiVersion: v1\nkind: Config\n", ""),
		"another context":       replace("contexts:\n", "contexts:\n- {name: a, context: {cluster: k, user: v}}\n") + "- {name: v, user: {" + plugin + "}}}\n",
		"trailing slash":        replace(":6443", ":6443/"),
		"upper-case host":       replace("https://localhost", "HTTPS://LocalHost"),
		"no scheme":             replace("https://", ""),
		"bundle reordered":      config(trusting(other.crt()+ca.crt()+other.crt()), user),
		"bundle run together":   config(trusting(strings.TrimSpace(ca.crt())+"\ufeff"+other.crt()), user),
		"SEC 1 key":             config(trust, presenting(admin.crt(), block("EC PARAMETERS", []byte{1})+sec1)),
		"everything in one PEM": config(trust, presenting(ca.crt()+admin.key()+admin.crt(), admin.crt()+admin.key())),
	}
	for name, save := range savedAs {
		cases[name] = save(clean)
		cases[name+" inside"] = config(trusting(save(ca.crt()+other.crt())), presenting(save(admin.crt()), save(admin.key())))
	}
	previous := must(apiLoader(clean).API(t.Context(), nil))
	for name, text := range cases {
		t.Run(name, func(t *testing.T) {
			if got, err := apiLoader(text).API(t.Context(), previous); got != previous {
				t.Errorf("got %p, %v, want the previous API", got, err)
			}
		})
	}
}

func TestRealChangesGiveANewAPI(t *testing.T) {
	admin := issue("admin", nil)
	previous := must(apiLoader(config(server, token)).API(t.Context(), nil))
	for name, tc := range map[string]struct {
		cluster, user string
		sameButToken  bool
	}{
		"token":            {server, "token: new", true},
		"token and server": {`server: "https://localhost:1"`, "token: new", false},
		"token removed":    {server, "", false},
		"path":             {`server: "https://localhost:6443/k8s"`, token, false},
		"CA":               {trusting(admin.crt()), token, false},
		"proxy":            {server + `, proxy-url: "http://localhost:1"`, token, false},
		"server name":      {server + ", tls-server-name: a", token, false},
		"insecure":         {server + ", insecure-skip-tls-verify: true", token, false},
		"certificate":      {server, token + ", " + presenting(admin.crt(), admin.key()), false},
		"impersonation":    {server, token + ", as: a", false},
		"exec":             {server, token + ", " + plugin + ", interactiveMode: Never}", false},
	} {
		t.Run(name, func(t *testing.T) {
			l := apiLoader(config(tc.cluster, tc.user))
			l.Policy = kubeconfig.Policy{AllowInsecure: true, AllowExec: []string{"login"}}
			got := must(l.API(t.Context(), previous))
			if got == previous || got.SameButToken(previous) != tc.sameButToken || got.SameButToken(nil) {
				t.Errorf("same = %t, SameButToken = %t", got == previous, got.SameButToken(previous))
			}
		})
	}
}

func TestRESTConfigIsWhatClientGoWouldBuild(t *testing.T) {
	for name, text := range map[string]string{
		"IPv6":            config(`server: "https://[::1]:6443"`, token),
		"path prefix":     config(`server: "https://localhost/k8s/clusters/C%2F1"`, token),
		"proxy":           config(server+`, proxy-url: "socks5://u:p%40@localhost:1080"`, token),
		"TLS":             config(trusting(issue("ca", nil, asCA).crt())+", tls-server-name: a, disable-compression: true", token),
		"basic":           config(server, "username: a, password: b"),
		"impersonation":   config(server, token+", as: a, as-uid: b, as-groups: [c], as-user-extra: {d: [e]}"),
		"insecure":        config(server+", insecure-skip-tls-verify: true", token),
		"http sends none": config(`server: "http://localhost"`, token),
		"exec": config(server+", extensions: [{name: client.authentication.k8s.io/exec, extension: {a: b}}]",
			plugin+", interactiveMode: Never, args: [a], env: [{name: A, value: b}]}"),
	} {
		t.Run(name, func(t *testing.T) {
			l := apiLoader(text)
			l.Policy = kubeconfig.Policy{AllowInsecure: true, AllowExec: []string{"login"}}
			api := must(l.API(t.Context(), nil))
			scribble(api.RESTConfig())
			got, want := api.RESTConfig(), must(clientcmd.RESTConfigFromKubeConfig([]byte(text)))
			if want.Proxy != nil {
				if g, w := must(got.Proxy(nil)).String(), must(want.Proxy(nil)).String(); g != w {
					t.Errorf("proxy = %s, want %s", g, w)
				}
				got.Proxy, want.Proxy = nil, nil
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

// scribble overwrites all that a shallow copy would share.
func scribble(c *rest.Config) {
	clear(c.CAData)
	clear(c.Impersonate.Groups)
	clear(c.Impersonate.Extra["d"])
	if c.Proxy != nil {
		must(c.Proxy(nil)).Host = ""
	}
	if c.ExecProvider != nil {
		clear(c.ExecProvider.Args)
		clear(c.ExecProvider.Config.(*runtime.Unknown).Raw)
	}
}

func TestRESTConfigReachesAServer(t *testing.T) {
	root := issue("root", nil, asCA)
	middle := issue("middle", root, asCA)
	admin, serving := issue("admin", middle), issue("api", root)
	srv := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.TLS.PeerCertificates[0].Subject.CommonName+" "+r.Header.Get("Authorization"))
	}))
	srv.TLS = &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{serving.cert.Raw}, PrivateKey: serving.signer}},
		ClientAuth:   tls.RequireAndVerifyClientCert, ClientCAs: x509.NewCertPool(),
	}
	srv.TLS.ClientCAs.AddCert(root.cert)
	srv.StartTLS()
	defer srv.Close()

	text := config(fmt.Sprintf("server: %q, tls-server-name: api, certificate-authority-data: %s", srv.URL, b64(root.crt())),
		`token: "abc\n", `+presenting(middle.crt()+admin.crt(), admin.key()))
	cfg := must(apiLoader(text).API(t.Context(), nil)).RESTConfig()
	resp, err := must(rest.HTTPClientFor(cfg)).Do(must(http.NewRequestWithContext(t.Context(), http.MethodGet, cfg.Host, nil)))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = resp.Body.Close() }()
	if got := string(must(io.ReadAll(resp.Body))); got != "admin Bearer abc" {
		t.Errorf("the server saw %q", got)
	}
}

func TestBadKubeconfigsAreExplained(t *testing.T) {
	ca := issue("ca", nil, asCA)
	admin, old := issue("admin", ca), issue("old", ca, expired)
	good := config(server, token)
	replace := func(from, to string) string { return strings.Replace(good, from, to, 1) }
	laughs := "a0: &a0 [x, x]\n"
	for i := range 25 {
		laughs += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	for name, tc := range map[string]struct{ text, want string }{
		"empty":                {" \r\n", "empty"},
		"only comments":        {"# " + canary, "no context"},
		"a bare token":         {canary + "-1", "not a kubeconfig"},
		"another kind":         {"apiVersion: v1\nkind: " + canary, "not a kubeconfig"},
		"too large":            {good + "#" + strings.Repeat("x", 1<<20), "1 MiB"},
		"nested aliases":       {good + laughs, "expands"},
		"long string aliased":  {good + "a: &a " + strings.Repeat("x", 100_000) + "\nb: [" + strings.Repeat("*a,", 100) + "]", "expands"},
		"alias of itself":      {good + "a: &a [*a]", "expands"},
		"base64 twice":         {b64(good), "encoded twice"},
		"bad syntax":           {good + "\ttoken: " + canary, "line "},
		"tabs":                 {"a:\n\tb: c", "not tabs"},
		"code fence":           {"```yaml\n" + good + "```", "code fence"},
		"non-breaking space":   {replace("kind: ", "kind:\u00a0"), "non-breaking"},
		"unknown alias":        {config(server, "token: *"+canary), "not valid YAML"},
		"wrong tag":            {config(server, "token: !!int "+canary), "not a kubeconfig"},
		"wrong type":           {config(server, "token: ["+canary+"]"), "wrong type"},
		"duplicate user":       {good + "- {name: u, user: {" + token + "}}", "same name"},
		"two files":            {good + good, "line 10 repeats"},
		"two documents":        {good + "---\n" + good, "several YAML documents"},
		"no current of two":    {replace("current-context: x\ncontexts:", "contexts:\n- {name: z}"), `one of ["x" "z"]`},
		"undefined context":    {replace("current-context: x", "current-context: z"), `"z" is not defined`},
		"undefined cluster":    {replace("cluster: k", "cluster: z"), `cluster "z"`},
		"undefined user":       {replace("user: u", "user: z"), `user "z"`},
		"no credentials":       {config(server, ""), "no credentials"},
		"no server":            {config("", token), "no server"},
		"password in server":   {config(`server: "https://u:`+canary+`@localhost"`, token), "password"},
		"bare IPv6":            {config(`server: "https://::1:6443"`, token), "brackets"},
		"port out of range":    {config(`server: "https://localhost:70000"`, token), "valid URL"},
		"bad proxy":            {config(server+`, proxy-url: "http://u:`+canary+`%zz@localhost"`, token), "proxy-url"},
		"slash in password":    {config(server+`, proxy-url: "http://u:1/`+canary+`@localhost"`, token), "percent-encode"},
		"http":                 {config(`server: "HTTP://localhost"`, token), "AllowInsecure"},
		"insecure":             {config(server+", insecure-skip-tls-verify: true", token), "AllowInsecure"},
		"CA file":              {config(server+", certificate-authority: ca.crt", token), "certificate-authority names a local file"},
		"certificate file":     {config(server, "client-certificate: a"), "client-certificate names a local file"},
		"key file":             {config(server, "client-key: a"), "client-key names a local file"},
		"tokenFile with token": {config(server, token+", tokenFile: a"), "tokenFile names a local file"},
		"auth-provider":        {config(server, "auth-provider: {name: oidc}"), "auth-provider"},
		"other command":        {config(server, "exec: {command: ./login "+canary+"}"), `"./login" is not allowed`},
		"exec sets linker":     {config(server, plugin+", interactiveMode: Never, env: [{name: LD_PRELOAD, value: "+canary+"}]}"), "LD_PRELOAD"},
		"exec needs terminal":  {config(server, plugin+", interactiveMode: Always}"), "terminal"},
		"token with prefix":    {config(server, "token: Bearer "+canary), "token alone"},
		"token and password":   {config(server, token+", username: a"), "both"},
		"redacted token":       {config(server, "token: REDACTED"), "--raw"},
		"redacted CA":          {config(server+", certificate-authority-data: DATA+OMITTED", token), "--raw"},
		"CA not base64":        {config(server+", certificate-authority-data: '!"+canary+"'", token), "not valid base64"},
		"CA base64 twice":      {config(trusting(b64(ca.crt())), token), "encoded twice"},
		"certificate, no key":  {config(server, "client-certificate-data: "+b64(admin.crt())), "give both"},
		"mismatched key":       {config(server, presenting(admin.crt(), ca.key())), "matches no certificate"},
		"expired certificate":  {config(server, presenting(old.crt(), old.key())), "expired at"},
	} {
		t.Run(name, func(t *testing.T) {
			l := apiLoader(tc.text)
			l.Policy.AllowExec = []string{"login"}
			_, err := l.API(t.Context(), nil)
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, `Secret ns/c-kubeconfig, key "value"`, tc.want)
		})
	}
}

func TestASyntaxErrorGivesItsLine(t *testing.T) {
	good := config(server, token)
	for name, tc := range map[string]struct{ text, line string }{
		"tab":                {"a:\n\tb: " + canary, "2"},
		"code fence":         {good + "```", "10"},
		"non-breaking space": {strings.Replace(good, "kind: ", "kind:\u00a0", 1), "2"},
		"open quote":         {good + `a: "` + canary, "10"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := apiLoader(tc.text).API(t.Context(), nil)
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, "not valid YAML or JSON near line "+tc.line+";")
		})
	}
}

func TestAPIExpiries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := issue("ca", nil, asCA)
		admin := issue("admin", ca, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(time.Hour) })
		jwt := "e30." + base64.RawURLEncoding.EncodeToString([]byte(`{"exp":2000000000}`)) + ".sig"
		l := apiLoader(config(trusting(issue("old", nil, asCA, expired).crt()+ca.crt()), "token: "+jwt+", "+presenting(admin.crt(), admin.key())))
		api := must(l.API(t.Context(), nil))
		want := []kubeconfig.Expiry{
			{Credential: "api-ca", NotAfter: ca.cert.NotAfter},
			{Credential: "api-client-certificate", NotAfter: admin.cert.NotAfter},
			{Credential: "api-token", NotAfter: time.Unix(2000000000, 0)},
		}
		if diff := cmp.Diff(want, api.Expiries()); diff != "" {
			t.Error(diff)
		}
		time.Sleep(2 * time.Hour)
		// The user is now the token's, so the pool must check the credentials anew.
		next := must(l.API(t.Context(), api))
		if diff := cmp.Diff([]kubeconfig.Expiry{want[0], want[2]}, next.Expiries()); diff != "" || next.SameButToken(api) {
			t.Errorf("SameButToken = %t\n%s", next.SameButToken(api), diff)
		}
		if must(l.API(t.Context(), next)) != next {
			t.Error("the credentials changed twice")
		}
	})
}

func FuzzKubeconfig(f *testing.F) {
	ca := issue("ca", nil, asCA)
	f.Add(config(server, "tokenFile: a"))
	f.Add(config(server, plugin+"}"))
	for _, save := range savedAs {
		f.Add(save(config(trusting(ca.crt()), token+", "+presenting(ca.crt(), ca.key()))))
	}
	f.Fuzz(func(t *testing.T, text string) {
		api, err := apiLoader(text).API(t.Context(), nil)
		if err != nil {
			if found, ok := remoteerr.Find(err); !ok || found.Reason != remoteerr.CredentialsInvalid {
				t.Fatalf("got %v", err)
			}
			return
		}
		c := api.RESTConfig()
		if c.CAFile+c.CertFile+c.KeyFile+c.BearerTokenFile != "" || c.ExecProvider != nil || c.AuthProvider != nil ||
			c.Insecure || !strings.HasPrefix(c.Host, "https://") {
			t.Fatalf("the policy let through %v", c)
		}
		if _, err := rest.TLSConfigFor(c); err != nil {
			t.Fatalf("client-go refuses what was accepted: %v", err)
		}
	})
}
