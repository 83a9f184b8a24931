package kubeconfig_test

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func lasting(d time.Duration) tweak {
	return func(c *x509.Certificate) { c.NotAfter = time.Now().Add(d) }
}

func TestExpiryOfAClientCertificate(t *testing.T) {
	root := issue("root", nil, asCA)
	middle := issue("middle", root, asCA, lasting(time.Hour))
	leaf := issue("admin", middle)
	old, early := issueFor(leaf.signer, "admin", middle, expired), issueFor(leaf.signer, "admin", middle, notYetValid)
	oldMiddle := issueFor(middle.signer, "middle", root, asCA, expired)
	for name, tc := range map[string]struct {
		crt, beside string
		want        *identity
	}{
		"valid, with a token":         {leaf.crt(), token, leaf},
		"not yet valid, with a token": {early.crt(), token, early},
		"expired, with a token":       {old.crt(), token, nil},
		"expired, with a password":    {old.crt(), "username: a, password: b", nil},
		"expired and renewed":         {old.crt() + leaf.crt(), "", leaf},
		"intermediate":                {leaf.crt() + middle.crt(), "", middle},
		"renewed intermediate":        {leaf.crt() + oldMiddle.crt() + middle.crt(), "", middle},
		"expired intermediate":        {leaf.crt() + oldMiddle.crt(), "", leaf},
	} {
		t.Run(name, func(t *testing.T) {
			api, err := apiLoader(config(server, presenting(tc.crt, leaf.key())+", "+tc.beside)).API(t.Context(), nil)
			if err != nil {
				t.Fatal(err)
			}
			var want []kubeconfig.Expiry
			if tc.want != nil {
				want = append(want, kubeconfig.Expiry{Credential: "api-client-certificate", NotAfter: tc.want.cert.NotAfter})
			}
			if diff := cmp.Diff(want, api.Expiries()); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestAnExpiredCertificateIsRefusedWhereNothingTakesItsPlace(t *testing.T) {
	old := issue("old", nil, expired)
	for name, beside := range map[string]string{
		"a plugin, which would not run": plugin + ", interactiveMode: Never}",
		"a password with no user":       "password: " + canary,
		"a blank token":                 `token: " "`,
		"impersonation":                 "as: a",
	} {
		t.Run(name, func(t *testing.T) {
			l := apiLoader(config(server, presenting(old.crt(), old.key())+", "+beside))
			l.Policy.AllowExec = []string{"login"}
			_, err := l.API(t.Context(), nil)
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, "expired at")
		})
	}
}

func TestOnlyASuppliedEtcdCertificateIsListedAsSuch(t *testing.T) {
	ca := issue("ca", nil, asCA)
	client := issue("client", ca, lasting(time.Hour))
	l := loader(store{caSecret: pair(ca.crt(), ""), pairSecret: pair(client.crt(), client.key())})
	want := []kubeconfig.Expiry{
		{Credential: "etcd-ca", NotAfter: ca.cert.NotAfter},
		{Credential: "etcd-client-certificate", NotAfter: client.cert.NotAfter},
		{Credential: "etcd-supplied-certificate", NotAfter: client.cert.NotAfter},
	}
	if diff := cmp.Diff(want, must(l.Etcd(t.Context(), nil)).Expiries()); diff != "" {
		t.Error(diff)
	}
	l.Certificate.Signer = signWith(ca)
	if got := must(l.Etcd(t.Context(), nil)).Expiries(); len(got) != 2 {
		t.Errorf("with a Signer, got %v", got)
	}
}
