package kubeconfig_test

import (
	"crypto/x509"
	"testing"
	"time"

	authnv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	authnclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestARealServerChoosesBetweenACertificateAndAToken(t *testing.T) {
	api := testutil.NewTestAPIServer(t, testutil.APIServerOptions{})
	ca := &identity{api.CA.Cert, api.CA.Key}
	whoAmI := func(t *testing.T, config *rest.Config) string {
		client := must(rest.HTTPClientFor(config))
		defer client.CloseIdleConnections()
		reviews := must(authnclient.NewForConfigAndClient(config, client)).SelfSubjectReviews()
		review, err := reviews.Create(t.Context(), &authnv1.SelfSubjectReview{}, metav1.CreateOptions{})
		testutil.NoError(t, err)
		return review.Status.UserInfo.Username
	}
	for name, tc := range map[string]struct {
		cert *identity
		want string
	}{
		"valid":         {issue("holder", ca), "holder"},
		"expired":       {issue("holder", ca, expired), "bearer"},
		"not yet valid": {issue("holder", ca, notYetValid), "bearer"},
		"another CA's":  {issue("holder", issue("other", nil, asCA)), "bearer"},
	} {
		t.Run(name, func(t *testing.T) {
			k := testutil.Kubeconfig{
				Server: api.URL(), CA: api.CA.CertPEM, Token: api.IssueToken("bearer"),
				Client: &testutil.KeyPair{CertPEM: []byte(tc.cert.crt()), KeyPEM: []byte(tc.cert.key())},
			}
			loaded, err := apiLoader(string(k.Bytes())).API(t.Context(), nil)
			testutil.NoError(t, err)
			if ours, theirs := whoAmI(t, loaded.RESTConfig()), whoAmI(t, k.RESTConfig()); ours != tc.want || theirs != tc.want {
				t.Errorf("the user is %q, and %q for client-go, want %q", ours, theirs, tc.want)
			}
		})
	}
}

func notYetValid(c *x509.Certificate) { c.NotBefore = time.Now().Add(time.Hour) }
