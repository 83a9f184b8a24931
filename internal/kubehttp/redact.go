package kubehttp

import (
	"bytes"
	"net/http"
	"strings"
)

// Redact returns the body of the response to req with req's credential replaced
// by "[redacted]". Some gateways echo the headers of a request that they refuse,
// and the body ends up in an error message. req may be nil.
func Redact(req *http.Request, body []byte) []byte {
	secret := credential(req)
	if len(secret) == 0 {
		return body
	}
	return bytes.ReplaceAll(body, secret, []byte("[redacted]"))
}

// RedactTruncated is Redact for a body that was cut short, perhaps in the middle
// of the credential. It also drops an ending with which the credential begins.
func RedactTruncated(req *http.Request, body []byte) []byte {
	secret := credential(req)
	for n := min(len(secret), len(body)); n > 0; n-- {
		if rest, found := bytes.CutSuffix(body, secret[:n]); found {
			return Redact(req, rest)
		}
	}
	return Redact(req, body)
}

// credential returns what follows the scheme in req's Authorization header.
func credential(req *http.Request) []byte {
	if req == nil {
		return nil
	}
	_, secret, _ := strings.Cut(req.Header.Get("Authorization"), " ")
	return []byte(secret)
}
