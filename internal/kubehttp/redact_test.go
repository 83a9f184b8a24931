package kubehttp_test

import (
	"net/http"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
)

func TestRedactionHidesTheCredential(t *testing.T) {
	bearer := &http.Request{Header: http.Header{"Authorization": {"Bearer s3cret"}}}
	for _, tc := range []struct {
		name                   string
		req                    *http.Request
		body, whole, truncated string
	}{
		{"no request", nil, "denied", "denied", "denied"},
		{"no credential", &http.Request{}, "denied", "denied", "denied"},
		{"empty body", bearer, "", "", ""},
		{"echoed twice", bearer, "s3cret, s3cret!", "[redacted], [redacted]!", "[redacted], [redacted]!"},
		{"cut inside the credential", bearer, "s3cret, s3c", "[redacted], s3c", "[redacted], "},
		{"cut after the credential", bearer, "got s3cret", "got [redacted]", "got "},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if got := string(kubehttp.Redact(tc.req, []byte(tc.body))); got != tc.whole {
				t.Errorf("Redact = %q, want %q", got, tc.whole)
			}
			if got := string(kubehttp.RedactTruncated(tc.req, []byte(tc.body))); got != tc.truncated {
				t.Errorf("RedactTruncated = %q, want %q", got, tc.truncated)
			}
		})
	}
}
