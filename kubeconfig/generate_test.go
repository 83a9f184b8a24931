package kubeconfig_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"math/big"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"sigs.k8s.io/yaml"
)

// pki is certificates and keys, usual and odd, for generated files.
type pki struct {
	// servers trust the root, the root that cross-signs, and the intermediate.
	servers       []*x509.CertPool
	root          *identity
	cas           []string
	intermediates []string
	// clients has, for each key, its certificates.
	clients [][]*identity
}

var testPKI = sync.OnceValue(func() *pki {
	ec := func(curve elliptic.Curve) crypto.Signer { return must(ecdsa.GenerateKey(curve, cryptorand.Reader)) }
	rsaKey, edKey := must(rsa.GenerateKey(cryptorand.Reader, 1024)), ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	root, cross := issue("root", nil, asCA), issue("cross", nil, asCA)
	upper := issue("upper", root, asCA)
	lower := issue("lower", upper, asCA)
	p := &pki{root: root}
	for _, ca := range []*identity{root, cross, lower} {
		pool := x509.NewCertPool()
		pool.AddCert(ca.cert)
		p.servers = append(p.servers, pool)
	}
	p.intermediates = []string{
		lower.crt(), upper.crt(), root.crt(),
		issueFor(lower.signer, "lower", cross, asCA, lasting(time.Hour)).crt(),
		issueFor(lower.signer, "lower", upper, asCA, expired).crt(),
		issueFor(upper.signer, "upper", cross, asCA, notYetValid).crt(),
		issueFor(root.signer, "root", cross, asCA).crt(),
		issue("lower", root, asCA).crt(),
	}
	p.cas = append(slices.Clone(p.intermediates),
		issue("old", nil, asCA, expired).crt(),
		issue("early", nil, asCA, notYetValid).crt(),
		issue("no CA", nil).crt(),
		issueFor(rsaKey, "SHA-1", nil, asCA, func(c *x509.Certificate) { c.SignatureAlgorithm = x509.SHA1WithRSA }).crt(),
		issueFor(edKey, "Ed25519", nil, asCA, unknownExtension).crt(),
		negativeSerial(), unknownCurve(), withHeaders(cross.crt()),
		strings.ReplaceAll(cross.crt(), "CERTIFICATE", "TRUSTED CERTIFICATE"),
		block("X509 CRL", []byte{1}), root.key(),
	)
	for _, key := range []crypto.Signer{ec(elliptic.P256()), ec(elliptic.P384()), rsaKey, edKey} {
		p.clients = append(p.clients, []*identity{
			issueFor(key, "admin", root),
			issueFor(key, "below", lower),
			issueFor(key, "brief", lower, lasting(time.Hour)),
			issueFor(key, "lasting", root, lasting(100_000*time.Hour)),
			issueFor(key, "old", root, expired),
			issueFor(key, "early", root, notYetValid),
			issueFor(key, "self-signed", nil),
			issueFor(key, "authority", root, asCA),
			issueFor(key, "critical", root, unknownExtension),
			issueFor(key, "serving", root, func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} }),
			issueFor(key, "nameless", root, func(c *x509.Certificate) { c.Subject = pkix.Name{} }),
		})
	}
	return p
})

func unknownExtension(c *x509.Certificate) {
	c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 2, 3}, Critical: true, Value: asn1.NullBytes}}
}

// negativeSerial returns a CA that crypto/x509 has not parsed since Go 1.23.
func negativeSerial() string {
	ca := issue("negative", nil, asCA, func(c *x509.Certificate) { c.SerialNumber = big.NewInt(0x7abcdef0) })
	return block("CERTIFICATE", bytes.Replace(ca.cert.Raw, []byte("\x7a\xbc\xde\xf0"), []byte("\x8a\xbc\xde\xf0"), 1))
}

func unknownCurve() string {
	p256, p239 := must(asn1.Marshal(asn1.ObjectIdentifier{1, 2, 840, 10045, 3, 1, 7})), must(asn1.Marshal(asn1.ObjectIdentifier{1, 2, 840, 10045, 3, 1, 4}))
	return block("CERTIFICATE", bytes.Replace(issue("curve", nil, asCA).cert.Raw, p256, p239, 1))
}

func withHeaders(text string) string {
	b, _ := pem.Decode([]byte(text))
	b.Headers = map[string]string{"Comment": "a"}
	return string(pem.EncodeToMemory(b))
}

// generator makes files that have none of the documented exceptions.
type generator struct {
	*rand.Rand
	*pki
}

func newGenerator(seed int) generator {
	return generator{rand.New(rand.NewPCG(uint64(seed), 0)), testPKI()}
}

func pick[T any](g generator, from ...T) T { return from[g.IntN(len(from))] }

func (g generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func (g generator) some(from []string, most int) []string {
	var chosen []string
	for range g.IntN(most + 1) {
		chosen = append(chosen, pick(g, from...))
	}
	return chosen
}

func (g generator) shuffled(items []string) []string {
	g.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

func (g generator) pemFile(blocks []string) string {
	between := pick(g, "", "", "\n", "Bag Attributes\n    friendlyName: a\nsubject=CN = a\n", "# caf\xe9 -----\n")
	text := between + strings.Join(blocks, between)
	return pick(g, text, text, strings.TrimSpace(text), savedAs["CRLF"](text), savedAs["trailing spaces"](text))
}

func (g generator) bundle() string {
	return g.pemFile(g.shuffled(append(g.some(g.cas, 4), g.root.crt())))
}

func (g generator) pair() (crt, key string) {
	client := pick(g, g.clients...)
	certs := append(g.some(g.intermediates, 6), g.some([]string{pick(g, client...).crt()}, 1)...)
	certs = slices.Insert(g.shuffled(certs), 0, pick(g, client[1], pick(g, client...)).crt())

	der := must(x509.MarshalPKCS8PrivateKey(client[0].signer))
	switch signer := client[0].signer.(type) {
	case *rsa.PrivateKey:
		der = pick(g, der, x509.MarshalPKCS1PrivateKey(signer))
	case *ecdsa.PrivateKey:
		der = pick(g, der, must(x509.MarshalECPrivateKey(signer)))
	}
	own := block(pick(g, "", "", "RSA ", "EC ", "ENCRYPTED ")+"PRIVATE KEY", der)
	keys := slices.Concat(
		g.some([]string{block("EC PARAMETERS", []byte{1}), certs[0]}, 1),
		[]string{pick(g, own, own, withHeaders(own))},
		g.some([]string{own, g.root.key(), block("ENCRYPTED PRIVATE KEY", []byte(canary))}, 1),
	)
	if g.oneIn(8) {
		certs = append(certs, own)
	}
	return g.pemFile(certs), g.pemFile(keys)
}

// object is a mapping, as the JSON text of each value.
type object map[string]json.RawMessage

func (o object) set(key, value string) { o[key] = must(json.Marshal(value)) }

func (g generator) cluster() object {
	o := object{}
	o.set("server", pick(g, "https://", "HTTPS://")+pick(g, "localhost", "LocalHost.", "127.0.0.1", "[::1]", "[fe80::1%25Eth0]", "a_b.invalid", "bücher.invalid")+
		pick(g, "", ":", ":6443")+pick(g, "", "/", "/k8s/clusters/c-1", "/a%2Fb/", "/a%40b", "//a", "/a b", "/a?b=c#d", "?a"))
	if !g.oneIn(5) {
		o.set("certificate-authority-data", b64(g.bundle()))
	}
	if g.oneIn(4) {
		o.set("tls-server-name", pick(g, "api", "API.", "::1", ""))
	}
	if g.oneIn(4) {
		o.set("proxy-url", pick(g, "http://localhost", "https://u:p%40@localhost:1/", "socks5://[::1]:1080", "HTTP://u@LOCALHOST/a?b", ""))
	}
	if g.oneIn(4) {
		o[pick(g, "disable-compression", "insecure-skip-tls-verify", "Server", "unknown")] = pick(g, json.RawMessage("false"), json.RawMessage("null"))
	}
	return o
}

func (g generator) user() object {
	o := object{}
	crt, key := g.pair()
	if !g.oneIn(3) {
		o.set("client-certificate-data", b64(crt))
		o.set("client-key-data", b64(key))
	} else if g.oneIn(3) {
		o.set("client-key-data", b64(key))
	}
	switch g.IntN(6) {
	case 0, 1:
		o.set("token", pick(g, "abc", "e30.e30.c2ln", "kubeconfig-u-1:a/b+c=", "pässwörd", "0123", "yes", "#'\"\\"))
	case 2, 3:
		o.set("username", pick(g, "admin", "é", "a b"))
		o.set("password", pick(g, "", " a ", "a\nb", "a\n", "a\n\n", "a: #b"))
	case 4:
		o["exec"] = json.RawMessage(`{"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "login", "args": ["a", ""], "env": [{"name": "A", "value": "b"}]}`)
	}
	if g.oneIn(4) {
		o.set("as", "system:a")
		o[pick(g, "as-groups", "other")] = json.RawMessage(`["b", "a", "b"]`)
		o[pick(g, "as-user-extra", "other")] = json.RawMessage(`{"A/b": ["c"], "d": []}`)
	}
	return o
}

func (g generator) kubeconfig() string {
	names := []string{"", "a", "A", "admin@c", "arn:aws:eks:r:1:cluster/c", "1", "null", "é "}
	list := func(kind, name string, used, unused object) string {
		entries := []string{fmt.Sprintf(`{"name": %q, %q: %s}`, name, kind, must(json.Marshal(used)))}
		if g.oneIn(2) {
			entries = append(entries, fmt.Sprintf(`{"name": "unused", %q: %s}`, kind, must(json.Marshal(unused))))
		}
		return fmt.Sprintf(`"%ss": [%s]`, kind, strings.Join(g.shuffled(entries), ", "))
	}
	current, clusterName, userName := pick(g, names...), pick(g, names...), pick(g, names...)
	context := object{"namespace": json.RawMessage(`"Not a label"`)}
	context.set("cluster", clusterName)
	context.set("user", userName)
	top := append(g.some([]string{`"apiVersion": "v1"`, `"kind": "Config"`, `"preferences": {}`, `"extensions": [{"name": "a", "extension": 1}]`}, 3),
		fmt.Sprintf(`"current-context": %q`, current),
		list("context", current, context, object{"cluster": json.RawMessage(`"undefined"`)}),
		list("cluster", clusterName, g.cluster(), object{"certificate-authority": json.RawMessage(`"absent.crt"`)}),
		list("user", userName, g.user(), object{"auth-provider": json.RawMessage(`{"name": "oidc"}`)}),
	)
	text := "{" + strings.Join(g.shuffled(top), pick(g, ",", ",\n\t")) + "}"
	if g.oneIn(3) {
		return text
	}
	text = pick(g, "", "---\n", "# a\n", "%YAML 1.1\n---\n", "kind: Config\n", "current-context: ''\n") + string(must(yaml.JSONToYAML([]byte(text))))
	return pick(g, text, text+"...\n", strings.TrimSpace(text), savedAs["CRLF"](text), savedAs["BOM"](text), savedAs["UTF-16LE"](text))
}
