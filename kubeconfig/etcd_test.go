package kubeconfig_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

const (
	caSecret   = "c-etcd"
	pairSecret = "c-apiserver-etcd-client"
)

// verify checks the client certificate as a server that trusts only root would.
func verify(t *testing.T, etcd *kubeconfig.Etcd, root *identity) *x509.Certificate {
	t.Helper()
	cert := etcd.ClientCertificate()
	opts := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	opts.Roots.AddCert(root.cert)
	for _, der := range cert.Certificate[1:] {
		opts.Intermediates.AddCert(must(x509.ParseCertificate(der)))
	}
	if _, err := cert.Leaf.Verify(opts); err != nil {
		t.Error(err)
	}
	csr := must(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, cert.PrivateKey))
	if !slices.Equal(must(x509.ParseCertificateRequest(csr)).RawSubjectPublicKeyInfo, cert.Leaf.RawSubjectPublicKeyInfo) {
		t.Error("the key does not belong to the certificate")
	}
	return cert.Leaf
}

func signWith(ca *identity) kubeconfig.Signer {
	return func(_ context.Context, req kubeconfig.SigningRequest) ([]byte, error) {
		request, _ := pem.Decode(req.CSR)
		csr := must(x509.ParseCertificateRequest(request.Bytes))
		req.Template.Subject.CommonName = csr.Subject.CommonName + " of " + req.Cluster.Name
		der := must(x509.CreateCertificate(rand.Reader, req.Template, ca.cert, csr.PublicKey, ca.signer))
		return []byte(block("CERTIFICATE", der) + ca.crt()), csr.CheckSignature()
	}
}

func TestEtcdClientCertificate(t *testing.T) {
	root, other := issue("root", nil, asCA), issue("root", nil, asCA)
	upper := issue("upper", root, asCA)
	lower := issue("lower", upper, asCA)
	rsaKey := must(rsa.GenerateKey(rand.Reader, 2048))
	rsaCA := issueFor(rsaKey, "rsa", nil, asCA)
	client := issue("client", upper)
	supplied := pair(upper.crt()+client.crt(), client.key())
	sec1 := block("EC PRIVATE KEY", must(x509.MarshalECPrivateKey(root.signer.(*ecdsa.PrivateKey))))

	for name, tc := range map[string]struct {
		ca      map[string]string
		signer  kubeconfig.Signer
		root    *identity
		subject string
		sent    int
	}{
		"PKCS 8":             {pair(root.crt(), root.key()), nil, root, "etcdpool", 1},
		"SEC 1":              {pair(root.crt(), sec1), nil, root, "etcdpool", 1},
		"PKCS 1":             {pair(rsaCA.crt(), block("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(rsaKey))), nil, rsaCA, "etcdpool", 1},
		"first of a bundle":  {pair(root.crt()+other.crt(), root.key()), nil, root, "etcdpool", 1},
		"second of a bundle": {pair(root.crt()+other.crt(), other.key()), nil, other, "etcdpool", 1},
		"renewed CA":         {pair(issueFor(root.signer, "root", nil, asCA, expired).crt()+root.crt(), root.key()), nil, root, "etcdpool", 1},
		"intermediates":      {pair(root.crt()+lower.crt()+other.crt()+upper.crt(), lower.key()), nil, root, "etcdpool", 3},
		"no CA key":          {map[string]string{"tls.crt": root.crt()}, nil, root, "client", 2},
		"empty CA key":       {pair(root.crt(), ""), nil, root, "client", 2},
		"signer comes first": {pair(root.crt(), "unread"), signWith(upper), root, "etcdpool of c", 2},
	} {
		t.Run(name, func(t *testing.T) {
			var reads []string
			l := loader(kubeconfig.SourceFunc(func(ctx context.Context, req kubeconfig.Request) (map[string][]byte, error) {
				if !req.Live || req.Cluster != cluster {
					t.Errorf("request = %+v", req)
				}
				reads = append(reads, req.Secret.Name)
				return store{caSecret: tc.ca, pairSecret: supplied}.Read(ctx, req)
			}))
			l.Live, l.Certificate.Signer = true, tc.signer
			etcd := must(l.Etcd(t.Context(), nil))
			clear(etcd.ClientCertificate().Certificate[0])

			if got := verify(t, etcd, tc.root).Subject.CommonName; got != tc.subject {
				t.Errorf("subject = %q, want %q", got, tc.subject)
			}
			if got := len(etcd.ClientCertificate().Certificate); got != tc.sent {
				t.Errorf("sends %d certificates, want %d", got, tc.sent)
			}
			bundle := x509.NewCertPool()
			bundle.AppendCertsFromPEM([]byte(tc.ca["tls.crt"]))
			if !etcd.RootCAs().Equal(bundle) {
				t.Error("the roots are not the whole bundle")
			}
			isSupplied, wantReads := tc.subject == "client", []string{caSecret}
			if isSupplied {
				wantReads = append(wantReads, pairSecret)
			}
			if !slices.Equal(reads, wantReads) || etcd.RenewAt().IsZero() != isSupplied {
				t.Errorf("read %v, renews at %v", reads, etcd.RenewAt())
			}
			if again, err := l.Etcd(t.Context(), etcd); again != etcd {
				t.Errorf("a second load gave %p, %v", again, err)
			}
		})
	}
}

func TestEtcdIsReplacedOnlyByARealChange(t *testing.T) {
	ca, other := issue("ca", nil, asCA), issue("other", nil, asCA)
	one, two := issue("one", ca), issue("two", ca)
	bundle := ca.crt() + other.crt()
	minting := func(crt, key string) kubeconfig.Loader { return loader(store{caSecret: pair(crt, key)}) }
	supplying := func(id *identity) kubeconfig.Loader {
		return loader(store{caSecret: pair(bundle, ""), pairSecret: pair(id.crt(), id.key())})
	}
	base := minting(bundle, ca.key())
	with := func(l kubeconfig.Loader, o kubeconfig.CertificateOptions) kubeconfig.Loader {
		l.Certificate = o
		return l
	}
	type change struct {
		from, to kubeconfig.Loader
		same     bool
	}
	cases := map[string]change{
		"bundle reordered":    {base, minting(other.crt()+"subject=ca\n"+ca.crt(), ca.key()), true},
		"defaults spelled":    {base, with(base, kubeconfig.CertificateOptions{KeyType: kubeconfig.ECDSAP256, Lifetime: 24 * time.Hour}), true},
		"options for a pair":  {supplying(one), with(supplying(one), kubeconfig.CertificateOptions{Lifetime: time.Hour}), true},
		"CA dropped":          {base, minting(ca.crt(), ca.key()), false},
		"the other CA signs":  {base, minting(bundle, other.key()), false},
		"key type":            {base, with(base, kubeconfig.CertificateOptions{KeyType: kubeconfig.ECDSAP384}), false},
		"lifetime":            {base, with(base, kubeconfig.CertificateOptions{Lifetime: time.Hour}), false},
		"backdating":          {base, with(base, kubeconfig.CertificateOptions{Backdate: -1}), false},
		"subject":             {base, with(base, kubeconfig.CertificateOptions{Subject: one.cert.Subject}), false},
		"signer":              {base, with(base, kubeconfig.CertificateOptions{Signer: signWith(ca)}), false},
		"from minted to pair": {base, supplying(one), false},
		"another pair":        {supplying(one), supplying(two), false},
	}
	for name, save := range savedAs {
		cases[name] = change{base, minting(save(bundle), save(ca.key())), true}
	}
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			previous := must(tc.from.Etcd(t.Context(), nil))
			if same := must(tc.to.Etcd(t.Context(), previous)) == previous; same != tc.same {
				t.Errorf("same = %t", same)
			}
		})
	}
}

func TestMintedCertificateFollowsTheOptionsAndIsRenewed(t *testing.T) {
	for name, tc := range map[string]struct {
		options            kubeconfig.CertificateOptions
		algorithm          x509.PublicKeyAlgorithm
		backdate, lifetime time.Duration
	}{
		"defaults":      {kubeconfig.CertificateOptions{}, x509.ECDSA, time.Hour, 24 * time.Hour},
		"RSA":           {kubeconfig.CertificateOptions{KeyType: kubeconfig.RSA2048, Backdate: time.Minute, Lifetime: time.Hour}, x509.RSA, time.Minute, time.Hour},
		"no backdating": {kubeconfig.CertificateOptions{Backdate: -1, Lifetime: 3 * time.Second}, x509.ECDSA, 0, 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ca, start := issue("ca", nil, asCA), time.Now()
				l := loader(store{caSecret: pair(ca.crt(), ca.key())})
				l.Certificate = tc.options
				first := must(l.Etcd(t.Context(), nil))
				leaf := verify(t, first, ca)
				if leaf.PublicKeyAlgorithm != tc.algorithm || start.Sub(leaf.NotBefore) != tc.backdate || leaf.IsCA ||
					!slices.Equal(leaf.ExtKeyUsage, []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}) {
					t.Errorf("got a %v key from %v for %v", leaf.PublicKeyAlgorithm, leaf.NotBefore, leaf.ExtKeyUsage)
				}
				want := []kubeconfig.Expiry{
					{Credential: "etcd-ca", NotAfter: ca.cert.NotAfter},
					{Credential: "etcd-client-certificate", NotAfter: start.Add(tc.lifetime)},
				}
				if diff := cmp.Diff(want, first.Expiries()); diff != "" {
					t.Error(diff)
				}
				time.Sleep(tc.lifetime*2/3 - 1)
				if must(l.Etcd(t.Context(), first)) != first {
					t.Error("renewed early")
				}
				time.Sleep(time.Nanosecond)
				if !first.RenewAt().Equal(time.Now()) || !verify(t, must(l.Etcd(t.Context(), first)), ca).NotAfter.After(leaf.NotAfter) {
					t.Errorf("not renewed at %v; RenewAt = %v", time.Now(), first.RenewAt())
				}
			})
		})
	}
}

func TestBadEtcdSecretsAreExplained(t *testing.T) {
	ca, oldCA := issue("ca", nil, asCA), issue("old", nil, asCA, expired)
	client, old := issue("client", ca), issue("old", ca, expired)
	legacy := string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Headers: map[string]string{"Proc-Type": "4,ENCRYPTED"}, Bytes: []byte(canary)}))
	for name, tc := range map[string]struct{ secret, crt, key, at, want string }{
		"not PEM":            {caSecret, canary, ca.key(), "tls.crt", "no PEM block"},
		"base64 twice":       {caSecret, ca.crt(), b64(ca.key()), "tls.key", "encoded twice"},
		"swapped":            {caSecret, ca.key(), ca.crt(), "tls.crt", "swapped"},
		"one CA cut short":   {caSecret, oldCA.crt()[:200] + "\n" + ca.crt(), ca.key(), "tls.crt", "damaged"},
		"on one line":        {caSecret, strings.ReplaceAll(ca.crt(), "\n", `\n`), ca.key(), "tls.crt", "line breaks"},
		"bad certificate":    {caSecret, ca.crt() + block("CERTIFICATE", []byte(canary)), ca.key(), "tls.crt", "block 2"},
		"bad key":            {caSecret, ca.crt(), block("PRIVATE KEY", []byte(canary)), "tls.key", "damaged"},
		"encrypted PKCS 8":   {caSecret, ca.crt(), block("ENCRYPTED PRIVATE KEY", []byte(canary)), "tls.key", "encrypted"},
		"encrypted PKCS 1":   {caSecret, ca.crt(), legacy, "tls.key", "encrypted"},
		"two keys":           {caSecret, ca.crt(), ca.key() + client.key(), "tls.key", "several"},
		"mismatched CA key":  {caSecret, ca.crt(), client.key(), "tls.key", "matches no"},
		"expired CA":         {caSecret, oldCA.crt(), "", "tls.crt", "expired"},
		"expired signing CA": {caSecret, oldCA.crt() + ca.crt(), oldCA.key(), "tls.crt", "expired"},
		"not a CA":           {caSecret, client.crt(), client.key(), "tls.crt", "not a CA"},
		"mismatched pair":    {pairSecret, client.crt(), ca.key(), "tls.key", "matches no"},
		"expired pair":       {pairSecret, old.crt(), old.key(), "tls.crt", "expired"},
	} {
		t.Run(name, func(t *testing.T) {
			s := store{caSecret: pair(ca.crt(), ""), pairSecret: pair(client.crt(), client.key())}
			s[tc.secret] = pair(tc.crt, tc.key)
			_, err := loader(s).Etcd(t.Context(), nil)
			wantFailure(t, err, remoteerr.Etcd, remoteerr.CredentialsInvalid, false, "Secret ns/"+tc.secret+`, key "`+tc.at+`": `, tc.want)
		})
	}
}

func TestBadOptionsAndSignersAreExplained(t *testing.T) {
	ca := issue("ca", nil, asCA)
	answering := func(answer string, err error) kubeconfig.CertificateOptions {
		return kubeconfig.CertificateOptions{Signer: func(context.Context, kubeconfig.SigningRequest) ([]byte, error) { return []byte(answer), err }}
	}
	for name, tc := range map[string]struct {
		options kubeconfig.CertificateOptions
		reason  remoteerr.Reason
		want    string
	}{
		"key type":          {kubeconfig.CertificateOptions{KeyType: "DSA"}, remoteerr.CredentialsInvalid, `"DSA"`},
		"lifetime":          {kubeconfig.CertificateOptions{Lifetime: -1}, remoteerr.CredentialsInvalid, "negative"},
		"signer fails":      {answering("", errors.New("sealed")), remoteerr.CredentialsMissing, "sealed"},
		"signer's NotFound": {answering("", kubeconfig.ErrNotFound), remoteerr.CredentialsMissing, "Signer"},
		"no answer":         {answering("", nil), remoteerr.CredentialsInvalid, "no PEM"},
		"another key":       {answering(ca.crt(), nil), remoteerr.CredentialsInvalid, "another key"},
	} {
		t.Run(name, func(t *testing.T) {
			l := loader(store{caSecret: pair(ca.crt(), ca.key())})
			l.Certificate = tc.options
			_, err := l.Etcd(t.Context(), nil)
			wantFailure(t, err, remoteerr.Etcd, tc.reason, false, "ns/c-etcd", tc.want)
		})
	}
}

func TestLosingTheCAKeyIsNotADeletedSecret(t *testing.T) {
	ca := issue("ca", nil, asCA)
	previous := must(loader(store{caSecret: pair(ca.crt(), ca.key())}).Etcd(t.Context(), nil))
	l := loader(store{caSecret: {"tls.crt": ca.crt()}})

	_, err := l.Etcd(t.Context(), previous)
	wantFailure(t, err, remoteerr.Etcd, remoteerr.CredentialsMissing, false, `ns/c-etcd, key "tls.key"`)
	_, err = l.Etcd(t.Context(), nil)
	wantFailure(t, err, remoteerr.Etcd, remoteerr.CredentialsMissing, true, pairSecret, `ns/c-etcd, key "tls.key"`)
}

func FuzzPEM(f *testing.F) {
	ca := issue("ca", nil, asCA)
	f.Add(ca.crt()[:100], b64(ca.key()))
	for _, save := range savedAs {
		f.Add(save(ca.crt()), save(ca.key()))
	}
	f.Fuzz(func(t *testing.T, crt, key string) {
		l := loader(store{caSecret: pair(crt, key)})
		etcd, err := l.Etcd(t.Context(), nil)
		if err != nil {
			if !errors.Is(err, remoteerr.ErrConnection) {
				t.Fatalf("got %v", err)
			}
			return
		}
		if again, err := l.Etcd(t.Context(), etcd); again != etcd || etcd.ClientCertificate().Leaf == nil {
			t.Fatalf("a second load gave %p, %v", again, err)
		}
	})
}

func TestASignersChainIsRenewedBeforeItsIntermediateExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := issue("root", nil, asCA)
		middle := issue("middle", root, asCA, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(3 * time.Hour) })
		l := loader(store{caSecret: pair(root.crt(), "")})
		l.Certificate.Signer = signWith(middle)
		if got := time.Until(must(l.Etcd(t.Context(), nil)).RenewAt()); got != 2*time.Hour {
			t.Errorf("renewed in %v, want 2h", got)
		}
	})
}
