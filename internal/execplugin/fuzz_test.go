package execplugin

import (
	"strings"
	"testing"

	v1 "k8s.io/client-go/pkg/apis/clientauthentication/v1"
)

// Whatever a plugin prints, no error quotes it, and its token cannot add a header.
func FuzzAnswer(f *testing.F) {
	for _, status := range []string{
		`{"token": "s3cret", "expirationTimestamp": "2030-01-01T00:00:00Z"}`,
		`{"token": "s3cret\r\nImpersonate-User: root"}`,
		`{"clientCertificateData": "s3cret", "clientKeyData": "s3cret"}`,
		`s3cret`,
	} {
		f.Add(`{"apiVersion": "` + group + `v1", "kind": "ExecCredential", "status": ` + status + `}`)
	}
	f.Add("apiVersion: " + group + "v1\nkind: ExecCredential\nstatus: {token: s3cret}")
	f.Fuzz(func(t *testing.T, stdout string) {
		a, err := command{version: v1.SchemeGroupVersion}.parse([]byte(stdout))
		switch {
		case err != nil && strings.Contains(err.Error(), secret):
			t.Errorf("the error quotes the output: %v", err)
		case err != nil:
		case a.token == "" && (a.cert == "" || a.key == ""):
			t.Error("an answer with no credential was accepted")
		case strings.ContainsAny(a.token, "\r\n\x00"):
			t.Errorf("the token %q was accepted", a.token)
		}
	})
}
