package kubeconfig

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	pemBegin       = "-----BEGIN "
	pemEnd         = "-----END "
	pemCertificate = "CERTIFICATE"
)

// pemBlocks returns all blocks in text. pem.Decode passes over a damaged block
// in silence, which would drop a CA from a bundle, so the markers are counted.
func pemBlocks(text string) ([]*pem.Block, error) {
	var trimmed []byte
	var begins, ends int
	// Files that lack a final newline run together when they are joined.
	for line := range strings.Lines(strings.ReplaceAll(text, "-----"+pemBegin, "-----\n"+pemBegin)) {
		line = strings.TrimSpace(line)
		switch {
		case strings.HasPrefix(line, pemBegin):
			begins++
		case strings.HasPrefix(line, pemEnd):
			ends++
		}
		trimmed = append(append(trimmed, line...), '\n')
	}
	var blocks []*pem.Block
	for block, rest := pem.Decode(trimmed); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	if len(blocks) != max(begins, ends) {
		return nil, errors.New("a PEM block is damaged, cut short or has lost its line breaks; store the whole file again")
	}
	if len(blocks) == 0 {
		return nil, errors.New("it holds no PEM block; store the file's content in PEM form, not DER, PKCS #12 or a path, and check that it is not base64-encoded twice")
	}
	return blocks, nil
}

// parseCertificates returns the distinct certificates in text, at least one.
func parseCertificates(text string) ([]*x509.Certificate, error) {
	blocks, err := pemBlocks(text)
	if err != nil {
		return nil, err
	}
	var certs []*x509.Certificate
	for i, block := range blocks {
		if block.Type != pemCertificate {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("PEM block %d is not a valid certificate (%w); replace or remove it", i+1, err)
		}
		if !slices.ContainsFunc(certs, cert.Equal) {
			certs = append(certs, cert)
		}
	}
	if len(certs) == 0 {
		return nil, errors.New("it holds no CERTIFICATE block; check that the certificate and the key are not swapped")
	}
	return certs, nil
}

// parseBundle returns CA certificates in an order that does not depend on the
// input's, and the time until which at least one of them is valid.
func parseBundle(text string) ([]*x509.Certificate, time.Time, error) {
	certs, err := parseCertificates(text)
	if err != nil {
		return nil, time.Time{}, err
	}
	slices.SortFunc(certs, func(a, b *x509.Certificate) int { return bytes.Compare(a.Raw, b.Raw) })
	last := slices.MaxFunc(certs, byExpiry)
	return certs, last.NotAfter, checkExpiry(last)
}

func byExpiry(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }

// checkExpiry lets a certificate that is not valid yet pass: it will be, with
// no change to the Secret, and the server's clock is the one that counts.
func checkExpiry(cert *x509.Certificate) error {
	if time.Now().After(cert.NotAfter) {
		return fmt.Errorf("the certificate %q expired at %s; renew it", cert.Subject, cert.NotAfter.UTC().Format(time.RFC3339))
	}
	return nil
}

// parseKey returns the one private key in text.
func parseKey(text string) (crypto.Signer, error) {
	blocks, err := pemBlocks(text)
	if err != nil {
		return nil, err
	}
	var found crypto.Signer
	for _, block := range blocks {
		if !strings.HasSuffix(block.Type, "PRIVATE KEY") {
			continue
		}
		if strings.HasPrefix(block.Type, "ENCRYPTED") || strings.Contains(block.Headers["Proc-Type"], "ENCRYPTED") {
			return nil, errors.New("the private key is encrypted; store it decrypted, as `openssl pkey` writes it")
		}
		key := parseKeyDER(block.Bytes)
		if key == nil {
			return nil, errors.New("the private key is damaged or of an unknown kind; store an RSA, ECDSA or Ed25519 key as PKCS #1, PKCS #8 or SEC 1")
		}
		if found != nil && !samePublicKey(found, key.Public()) {
			return nil, errors.New("it holds several private keys; keep only the one in use")
		}
		found = key
	}
	if found == nil {
		return nil, errors.New("it holds no PRIVATE KEY block; check that the certificate and the key are not swapped")
	}
	return found, nil
}

// parseKeyDER ignores the block's label, which tools get wrong.
func parseKeyDER(der []byte) crypto.Signer {
	if key, err := x509.ParsePKCS8PrivateKey(der); err == nil {
		signer, _ := key.(crypto.Signer)
		return signer
	}
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return key
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return key
	}
	return nil
}

func samePublicKey(key crypto.Signer, public crypto.PublicKey) bool {
	own, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	return ok && own.Equal(public)
}

var errMismatch = errors.New("the private key matches no certificate; store the key and the certificate that belong together")

// chainFor returns the certificate of key, followed by the intermediates above
// it in certs. Of several certificates for one key it takes the best.
func chainFor(key crypto.Signer, certs []*x509.Certificate) ([]*x509.Certificate, error) {
	next := best(certs, func(c *x509.Certificate) bool { return samePublicKey(key, c.PublicKey) })
	if next == nil {
		return nil, errMismatch
	}
	var chain []*x509.Certificate
	for next != nil && len(chain) < maxChain {
		if err := checkExpiry(next); err != nil {
			return nil, err
		}
		child := next
		chain = append(chain, child)
		if isRoot(child) {
			break
		}
		next = best(certs, func(c *x509.Certificate) bool {
			return !slices.Contains(chain, c) && issued(c, child) && !isRoot(c)
		})
	}
	return chain, nil
}

// maxChain bounds the signature checks that a crafted bundle can cause.
const maxChain = 10

// best returns the matching certificate that lasts longest, preferring those
// that are already valid, or nil.
func best(certs []*x509.Certificate, match func(*x509.Certificate) bool) *x509.Certificate {
	now := time.Now()
	var all, valid []*x509.Certificate
	for _, cert := range certs {
		if match(cert) {
			all = append(all, cert)
			if !now.Before(cert.NotBefore) && !now.After(cert.NotAfter) {
				valid = append(valid, cert)
			}
		}
	}
	switch {
	case len(valid) > 0:
		return slices.MaxFunc(valid, byExpiry)
	case len(all) > 0:
		return slices.MaxFunc(all, byExpiry)
	default:
		return nil
	}
}

func issued(parent, child *x509.Certificate) bool {
	return bytes.Equal(parent.RawSubject, child.RawIssuer) &&
		parent.CheckSignature(child.SignatureAlgorithm, child.RawTBSCertificate, child.Signature) == nil
}

func isRoot(cert *x509.Certificate) bool { return issued(cert, cert) }

func chainExpiry(chain []*x509.Certificate) time.Time {
	return slices.MinFunc(chain, byExpiry).NotAfter
}

func encodeCertificates(certs []*x509.Certificate) string {
	var b bytes.Buffer
	for _, cert := range certs {
		b.Write(pem.EncodeToMemory(&pem.Block{Type: pemCertificate, Bytes: cert.Raw}))
	}
	return b.String()
}
