package kubeconfig

import (
	"encoding/base64"
	"encoding/json"
	"strings"
	"time"
)

// Expiry says when one credential stops working.
type Expiry struct {
	// Credential is "api-ca", "api-client-certificate", "api-token", "etcd-ca"
	// or "etcd-client-certificate", so it can serve as a metric label. An etcd
	// client certificate that was supplied, and so is not renewed, is listed once
	// more as "etcd-supplied-certificate".
	Credential string
	// NotAfter is, for a client certificate, the first expiry in its chain that
	// was still to come when it was loaded, and for a token its exp claim. For a
	// CA bundle it is the last expiry, or that of the CA that signs the minted
	// certificate.
	NotAfter time.Time
}

const (
	credentialAPICA           = "api-ca"
	credentialAPICertificate  = "api-client-certificate" //nolint:gosec // A label.
	credentialAPIToken        = "api-token"
	credentialEtcdCA          = "etcd-ca"
	credentialEtcdCertificate = "etcd-client-certificate"   //nolint:gosec // A label.
	credentialEtcdSupplied    = "etcd-supplied-certificate" //nolint:gosec // A label.
)

// maxUnixTime is the end of the year 9999, past which a time cannot be marshalled.
const maxUnixTime = 253402300799

// tokenExpiry reads a JWT's exp claim, unverified. Whether the token still
// works is for the server to say.
func tokenExpiry(token string) (time.Time, bool) {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 {
		return time.Time{}, false
	}
	payload, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[1], "="))
	var claims struct {
		Exp float64 `json:"exp"`
	}
	if err != nil || json.Unmarshal(payload, &claims) != nil || claims.Exp <= 0 || claims.Exp > maxUnixTime {
		return time.Time{}, false
	}
	return time.Unix(int64(claims.Exp), 0).UTC(), true
}
