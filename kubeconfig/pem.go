package kubeconfig

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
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

// pemBlocks returns all blocks in text. pem.Decode silently skips a damaged block, which would drop a CA from a bundle,
// so pemBlocks counts the BEGIN and END markers and fails if a block is missing.
func pemBlocks(text string) ([]*pem.Block, error) {
	var trimmed []byte
	var begins, ends int
	// If a file with no final newline was joined to another, an END marker and the next BEGIN marker share a line.
	// Split such lines first.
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
	return certificatesIn(blocks)
}

// certificatesIn returns the distinct certificates in blocks. Like client-go, it skips a complete certificate that
// crypto/x509 does not support, since bundles of public CAs have included such certificates.
func certificatesIn(blocks []*pem.Block) ([]*x509.Certificate, error) {
	var certs []*x509.Certificate
	whyNone := errors.New("it holds no CERTIFICATE block; check that the certificate and the key are not swapped")
	for i, block := range blocks {
		if block.Type != pemCertificate {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		switch {
		case err != nil:
			whyNone = fmt.Errorf("PEM block %d is not a valid certificate (%w); replace or remove it", i+1, err)
			if !isWholeCertificate(block.Bytes) {
				return nil, whyNone
			}
		case !slices.ContainsFunc(certs, cert.Equal):
			certs = append(certs, cert)
		}
	}
	if len(certs) == 0 {
		return nil, whyNone
	}
	return certs, nil
}

// isWholeCertificate reports whether der has the ASN.1 structure of a certificate (RFC 5280, section 4.1), whether or
// not crypto/x509 supports its contents.
func isWholeCertificate(der []byte) bool {
	var outline struct {
		Signed struct {
			Version   int `asn1:"optional,explicit,tag:0"`
			Serial    asn1.RawValue
			Algorithm pkix.AlgorithmIdentifier
			Issuer    []asn1.RawValue
			Validity  struct{ NotBefore, NotAfter time.Time }
			Subject   []asn1.RawValue
			PublicKey struct {
				Algorithm pkix.AlgorithmIdentifier
				Key       asn1.BitString
			}
		}
		Algorithm pkix.AlgorithmIdentifier
		Signature asn1.BitString
	}
	rest, err := asn1.Unmarshal(der, &outline)
	return err == nil && len(rest) == 0
}

// bundle is CA certificates, in an order that does not depend on the input's.
type bundle struct {
	all, trusted []*x509.Certificate
	// notAfter is the latest expiry among the trusted certificates.
	notAfter time.Time
}

func parseBundle(text string) (bundle, error) {
	blocks, err := pemBlocks(text)
	if err != nil {
		return bundle{}, err
	}
	all, err := certificatesIn(blocks)
	if err != nil {
		return bundle{}, err
	}
	slices.SortFunc(all, byContent)
	// client-go does not trust a PEM block that has headers. We trust such blocks only if the bundle has no other
	// certificate that is unexpired.
	bare := map[string]bool{}
	for _, block := range blocks {
		if block.Type == pemCertificate && len(block.Headers) == 0 {
			bare[string(block.Bytes)] = true
		}
	}
	trusted := slices.DeleteFunc(slices.Clone(all), func(c *x509.Certificate) bool { return !bare[string(c.Raw)] })
	if !slices.ContainsFunc(trusted, func(c *x509.Certificate) bool { return !hasExpired(c) }) {
		trusted = all
	}
	last := slices.MaxFunc(trusted, byExpiry)
	return bundle{all: all, trusted: trusted, notAfter: last.NotAfter}, checkExpiry(last)
}

var errSeveralKeys = errors.New("it holds several private keys; keep only the one in use")

// parseCAKey returns the one private key in text.
func parseCAKey(text string) (crypto.Signer, error) {
	key, others, err := parseKeys(text)
	if len(others) > 0 {
		return nil, errSeveralKeys
	}
	return key, err
}

// parseClientKey returns the first private key in text, as client-go does. It fails if a further key matches a non-CA
// certificate in certs, because then two pairs have been joined and either may be meant.
func parseClientKey(text string, certs []*x509.Certificate) (crypto.Signer, error) {
	key, others, err := parseKeys(text)
	for _, other := range others {
		if slices.ContainsFunc(certs, func(c *x509.Certificate) bool { return !c.IsCA && samePublicKey(other, c.PublicKey) }) {
			return nil, errSeveralKeys
		}
	}
	return key, err
}

// parseKeys returns the first private key in text, and any further keys that differ from the first.
func parseKeys(text string) (first crypto.Signer, others []crypto.Signer, err error) {
	blocks, err := pemBlocks(text)
	if err != nil {
		return nil, nil, err
	}
	for _, block := range blocks {
		if !strings.HasSuffix(block.Type, "PRIVATE KEY") {
			continue
		}
		key := parseKeyDER(block.Bytes)
		encrypted := strings.HasPrefix(block.Type, "ENCRYPTED") || strings.Contains(block.Headers["Proc-Type"], "ENCRYPTED")
		switch {
		case key == nil && !encrypted:
			return nil, nil, errors.New("the private key is damaged or of an unknown kind; store an RSA, ECDSA or Ed25519 key as PKCS #1, PKCS #8 or SEC 1")
		case key == nil && first == nil:
			return nil, nil, errors.New("the private key is encrypted; store it decrypted, as `openssl pkey` writes it")
		case first == nil:
			first = key
		case key != nil && !samePublicKey(first, key.Public()):
			others = append(others, key)
		}
	}
	if first == nil {
		return nil, nil, errors.New("it holds no PRIVATE KEY block; check that the certificate and the key are not swapped")
	}
	return first, others, nil
}

// parseKeyDER tries each key format, whatever the PEM block's label says, because tools get the label wrong.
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

func encodeCertificates(certs []*x509.Certificate) string {
	var b bytes.Buffer
	for _, cert := range certs {
		b.Write(pem.EncodeToMemory(&pem.Block{Type: pemCertificate, Bytes: cert.Raw}))
	}
	return b.String()
}
