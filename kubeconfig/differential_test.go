package kubeconfig_test

import (
	"crypto/x509"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var seeds = flag.Int("seeds", 60, "how many files each comparison with client-go generates")

// forEachSeed runs compare, which reports whether client-go could use its file.
func forEachSeed(t *testing.T, compare func(*testing.T, generator) bool) {
	t.Parallel()
	ran, usable := 0, 0
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			ran++
			if compare(t, newGenerator(seed)) {
				usable++
			}
		})
	}
	if !t.Failed() && usable < ran/4 {
		t.Errorf("client-go could use only %d of %d", usable, ran)
	}
}

func TestGeneratedKubeconfigsGiveWhatClientGoGives(t *testing.T) {
	forEachSeed(t, func(t *testing.T, g generator) bool {
		text := g.kubeconfig()
		want, usable := clientGoOutcome(text, g.servers)
		if usable {
			wantOutcome(t, text, g.servers, want)
		}
		return usable
	})
}

func TestGeneratedEtcdFilesGiveWhatClientGoGives(t *testing.T) {
	forEachSeed(t, func(t *testing.T, g generator) bool {
		ca := g.bundle()
		crt, key := g.pair()
		files := rest.TLSClientConfig{CAData: []byte(ca), CertData: []byte(crt), KeyData: []byte(key)}
		want, err := outcomeOf(&rest.Config{TLSClientConfig: files}, g.servers)
		if err != nil || !want.identified() {
			return false
		}
		etcd, err := loader(store{caSecret: pair(ca, ""), pairSecret: pair(crt, key)}).Etcd(t.Context(), nil)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want.Holder, must(holders(etcd.ClientCertificate(), g.servers))); diff != "" {
			t.Error(diff)
		}
		if !etcd.RootCAs().Equal(want.Roots) {
			t.Errorf("other CAs are trusted:\n%s", ca)
		}
		return true
	})
}

// A slip of the hand may well make one of the exceptions. It must never make
// another identity.
func TestEditedKubeconfigsGiveWhatClientGoGivesOrAreExceptions(t *testing.T) {
	const clean = `apiVersion: v1
clusters:
- cluster:
    server: https://localhost:6443
  name: k
contexts:
- context: {cluster: k, user: u}
  name: x
current-context: x
users:
- name: v
  user:
    token: "abc"
- name: u
  user:
    username: a
    password: |
      b
kind: Config
`
	slips := []string{
		" ", "\t", "\n", "\r\n", "#", " # a", "\n#\n", "\n\t# a\n", "&a ", "!!str ", "'", `"`, `\/`, "\\\n", "-", "- ", "? ", ",", ":", ">", "+",
		"\u00a0", "\u0085", "\u2028", "\n---\n", "\n...\n", "\n<<: {}\n",
	}
	forEachSeed(t, func(t *testing.T, g generator) bool {
		usable := false
		for range 4 {
			lines := slices.Collect(strings.Lines(clean))
			at := g.IntN(len(lines))
			if g.oneIn(3) {
				lines = slices.Insert(lines, g.IntN(len(lines)), lines[at])
			} else {
				cut := pick(g, 0, g.IntN(len(lines[at])), len(lines[at])-1)
				lines[at] = lines[at][:cut] + pick(g, slips...) + lines[at][cut+g.IntN(2):]
			}
			text := strings.Join(lines, "")
			want, ok := clientGoOutcome(text, nil)
			if !ok {
				continue
			}
			usable = true
			if _, err := ourOutcome(t, text, nil); !isException(text, err) {
				wantOutcome(t, text, nil, want)
			}
		}
		return usable
	})
}

func isException(text string, err error) bool {
	says := func(phrase string) bool { return err != nil && strings.Contains(err.Error(), phrase) }
	textAfterTheEnd := says("not valid YAML") && (strings.Contains(text, "\n...\n") || strings.Contains(text, "\n---\n"))
	return textAfterTheEnd || slices.ContainsFunc([]string{"repeats a field", "several YAML documents", "token alone", "not a valid URL"}, says)
}

func TestGeneratedFilesAreRefusedOnceJoinedOrCut(t *testing.T) {
	forEachSeed(t, func(t *testing.T, g generator) bool {
		text := g.kubeconfig()
		if _, err := ourOutcome(t, text+"\n"+pick(g, text, config(server, token)), nil); err == nil {
			t.Errorf("accepted with another joined to it:\n%s", text)
		}
		whole := pick(g, g.cas...)
		from := len("-----BEGIN C") + g.IntN(len(whole)-len("-----BEGIN C-\n"))
		bundle := strings.Join(g.shuffled([]string{g.bundle(), whole[:from]}), "\n")
		if _, err := ourOutcome(t, config(trusting(bundle), token), nil); err == nil {
			t.Errorf("accepted with a block cut short:\n%s", bundle)
		}
		return true
	})
}

func wantDocumented(t *testing.T, phrase string) {
	t.Helper()
	_, section, _ := strings.Cut(string(must(os.ReadFile("../contributing/kubeconfig.md"))), "## Differences from client-go")
	if !strings.Contains(section, phrase) {
		t.Errorf("the manual does not list %q", phrase)
	}
}

// Each case is named by its words in the manual.
func TestWhatClientGoTakesAndIsRefusedIsDocumented(t *testing.T) {
	ca := issue("ca", nil, asCA)
	one, two, old := issue("one", ca), issue("two", ca), issue("old", ca, asCA, expired)
	good, file := config(server, token), filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, []byte(ca.crt()), 0o600); err != nil {
		t.Fatal(err)
	}
	for phrase, text := range map[string]string{
		"`exec`":                          config(server, plugin+", interactiveMode: Never}"),
		"`insecure-skip-tls-verify`":      config(server+", insecure-skip-tls-verify: true", token),
		"an `http://` server":             config(`server: "http://localhost"`, token),
		"a user with no credentials":      config(server, ""),
		"`auth-provider`":                 config(server, "auth-provider: {name: oidc}"),
		"`tokenFile`":                     config(server, "tokenFile: "+file),
		"file paths":                      config(server+", certificate-authority: "+file, token),
		"A value over 1 MiB":              good + "#" + strings.Repeat("x", mebibyte),
		"over the limits":                 good + "a: " + strings.Repeat("[", 70) + strings.Repeat("]", 70),
		"Two kubeconfigs joined":          good + good,
		"several YAML documents":          good + "---\n" + good,
		"text after the end":              good + "...\n]",
		"A repeated key":                  config(server, "token: a, "+token),
		"user is not defined":             edited("user: u", "user: z"),
		"Two pairs joined":                config(server, presenting(one.crt()+two.crt(), one.key()+two.key())),
		"A PEM block that is cut short":   config(trusting(ca.crt()+one.crt()[:100]), token),
		"or damaged":                      config(trusting(ca.crt()+block("CERTIFICATE", one.cert.Raw[:100])), token),
		"a second key of an unknown kind": config(server, presenting(one.crt(), one.key()+block("DSA PRIVATE KEY", []byte{1}))),
		"A token with a space":            config(server, "token: Bearer a"),
		"cannot be printed":               config(server, "token: a\u200b"),
		"`REDACTED`":                      config(server, "token: REDACTED"),
		"A user name in `server`":         config(`server: "https://u@localhost"`, token),
		"an `@` after the host":           config(`server: "https://localhost/a@b"`, token),
		"no host":                         config(`server: "https://:6443"`, token),
		"An expired client certificate":   config(server, presenting(old.crt(), old.key())),
		"CAs have all expired":            config(trusting(old.crt()), token),
		"with no certificate":             config(server, "client-key-data: "+b64(one.key())),
	} {
		t.Run(phrase, func(t *testing.T) {
			if _, err := clientcmd.RESTConfigFromKubeConfig([]byte(text)); err != nil {
				t.Errorf("client-go refuses it too: %v", err)
			}
			_, err := apiLoader(text).API(t.Context(), nil)
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false)
			wantDocumented(t, phrase)
		})
	}
}

func TestWhatIsReadDifferentlyIsDocumented(t *testing.T) {
	ca, other := issue("ca", nil, asCA), issue("other", nil, asCA)
	both := config(trusting(ca.crt()+other.crt()), token)
	for phrase, tc := range map[string]struct{ text, meant string }{
		"no scheme":                            {edited("https://", ""), config(server, token)},
		"White space around":                   {config(server, `token: "a\n"`), config(server, "token: a")},
		"is indented":                          {config(trusting(ca.crt()+savedAs["indented"](other.crt())), token), both},
		"follows a byte order mark":            {config(trusting("\ufeff"+ca.crt()+other.crt()), token), both},
		"A byte order mark within":             {config(server, "username: \"a\ufeffb\""), config(server, "username: ab")},
		"a tab at its very end":                {"clusters: [{cluster: {" + server + "}}]\nusers:\n- user:\n    username: |-\n      a\t", config(server, "username: a")},
		"One context and no `current-context`": {edited("current-context: x", ""), config(server, token)},
	} {
		t.Run(phrase, func(t *testing.T) {
			meant, _ := clientGoOutcome(tc.meant, nil)
			wantOutcome(t, tc.text, nil, meant)
			wantDocumented(t, phrase)
		})
	}
}

func TestACAWithPEMHeadersStillSigns(t *testing.T) {
	ca, other := issue("ca", nil, asCA), issue("other", nil, asCA)
	for _, bundle := range []string{withHeaders(ca.crt()), withHeaders(ca.crt()) + other.crt()} {
		verify(t, must(loader(store{caSecret: pair(bundle, ca.key())}).Etcd(t.Context(), nil)), ca)
	}
}

func TestALongChainIsSentWhole(t *testing.T) {
	roots := x509.NewCertPool()
	last, crt := issue("root", nil, asCA), ""
	roots.AddCert(last.cert)
	for i := range 12 {
		last = issue(fmt.Sprint("level", i), last, asCA)
		crt = last.crt() + crt
	}
	wantWhatClientGoGives(t, config(server, presenting(crt, last.key())), roots)
}
