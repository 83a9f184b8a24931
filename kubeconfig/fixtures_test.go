package kubeconfig_test

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// canary stands for a credential. It is short enough to survive a parser that
// abbreviates what it quotes.
const canary = "s3cr3t"

var cluster = types.NamespacedName{Namespace: "ns", Name: "c"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type identity struct {
	cert   *x509.Certificate
	signer crypto.Signer
}

type tweak func(*x509.Certificate)

func asCA(c *x509.Certificate)    { c.IsCA, c.KeyUsage = true, x509.KeyUsageCertSign }
func expired(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Minute) }

// issue makes a certificate, which is self-signed if parent is nil.
func issue(name string, parent *identity, tweaks ...tweak) *identity {
	return issueFor(must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), name, parent, tweaks...)
}

func issueFor(key crypto.Signer, name string, parent *identity, tweaks ...tweak) *identity {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(1, 0, 0),
	}
	for _, apply := range tweaks {
		apply(template)
	}
	if parent == nil {
		parent = &identity{template, key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, parent.cert, key.Public(), parent.signer))
	return &identity{must(x509.ParseCertificate(der)), key}
}

func block(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

func (i *identity) crt() string { return block("CERTIFICATE", i.cert.Raw) }
func (i *identity) key() string {
	return block("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(i.signer)))
}

func b64(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }

func asUTF16(order binary.AppendByteOrder, s string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(s)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

// savedAs is the ways in which editors and shells store the same text.
var savedAs = map[string]func(string) string{
	"CRLF":             func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
	"CR":               func(s string) string { return strings.ReplaceAll(s, "\n", "\r") },
	"BOM":              func(s string) string { return "\ufeff" + s },
	"UTF-16LE":         func(s string) string { return asUTF16(binary.LittleEndian, "\ufeff"+s) },
	"UTF-16BE":         func(s string) string { return asUTF16(binary.BigEndian, "\ufeff"+s) },
	"UTF-16, no BOM":   func(s string) string { return asUTF16(binary.LittleEndian, s) },
	"Latin-1 comments": func(s string) string { return "# caf\xe9\n" + s + "# end\n" },
	"BOM and Latin-1":  func(s string) string { return "\ufeff# caf\xe9\n" + s },
	"UTF-16BE, no BOM": func(s string) string { return asUTF16(binary.BigEndian, s) },
	"Ctrl-Z and NUL":   func(s string) string { return s + "\x1a\x00" },
	"no final newline": strings.TrimSpace,
	"trailing spaces":  func(s string) string { return strings.ReplaceAll(s, "\n", "  \n") },
	"indented":         func(s string) string { return "  " + strings.ReplaceAll(s, "\n", "\n  ") },
}

// config is a kubeconfig with the given fields, in flow style, for its cluster and user.
func config(cluster, user string) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: x
contexts:
- {name: x, context: {cluster: k, user: u}}
clusters:
- {name: k, cluster: {%s}}
users:
- {name: u, user: {%s}}
`, cluster, user)
}

// store is Secret data by the Secret's name.
type store map[string]map[string]string

func (s store) Read(_ context.Context, req kubeconfig.Request) (map[string][]byte, error) {
	secret, ok := s[req.Secret.Name]
	if !ok {
		return nil, kubeconfig.ErrNotFound
	}
	data := map[string][]byte{}
	for key, value := range secret {
		data[key] = []byte(value)
	}
	return data, nil
}

func loader(source kubeconfig.Source) kubeconfig.Loader {
	return kubeconfig.Loader{Source: source, Cluster: cluster, Layout: kubeconfig.ClusterAPILayout(cluster)}
}

func apiLoader(text string) kubeconfig.Loader { return loader(store{"c-kubeconfig": {"value": text}}) }

func pair(crt, key string) map[string]string {
	return map[string]string{"tls.crt": crt, "tls.key": key}
}

// wantFailure checks what holds for every error, and that it says each of texts.
func wantFailure(t *testing.T, err error, target remoteerr.Target, reason remoteerr.Reason, absent bool, texts ...string) {
	t.Helper()
	got, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err)
	if !ok {
		t.Fatalf("got %v, want a connection error", err)
	}
	if got.Target != target || got.Reason != reason || got.Name != "ns/c" || got.RetryAfter <= 0 {
		t.Errorf("got %#v, want target %s and reason %s", got, target, reason)
	}
	if errors.Is(err, kubeconfig.ErrNotFound) != absent {
		t.Errorf("errors.Is(%q, ErrNotFound) = %t", err, !absent)
	}
	if apierrors.ReasonForError(err) != "" {
		t.Errorf("%q passes for an API server's answer", err)
	}
	if strings.Contains(fmt.Sprintf("%v %#v", err, err), canary) {
		t.Errorf("%q holds a credential", err)
	}
	for _, text := range append(texts, "; ") {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("%q does not say %q", err, text)
		}
	}
}
