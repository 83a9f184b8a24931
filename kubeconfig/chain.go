package kubeconfig

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"
)

var errMismatch = errors.New("the private key matches no certificate; store the key and the certificate that belong together")

// chainFor returns the certificate for key, followed by the intermediates above it in certs. It fails
// if any certificate in that chain has expired. If several certificates are for the same key, the
// function best chooses among them.
func chainFor(key crypto.Signer, certs []*x509.Certificate) ([]*x509.Certificate, error) {
	leaf := bestFor(key, certs)
	if leaf == nil {
		return nil, errMismatch
	}
	chain := pathFrom(leaf, certs)
	for _, cert := range chain {
		if err := checkExpiry(cert); err != nil {
			return nil, err
		}
	}
	return chain, nil
}

// clientChain is the part of a supplied certificate file that is presented to the server.
type clientChain struct {
	certs []*x509.Certificate
	// expired is set if the leaf has expired. Otherwise notAfter is the next expiry among the certificates on the
	// path that pathFrom chose.
	expired  bool
	notAfter time.Time
}

// clientChainFor chooses the certificates to present. client-go sends the whole file, so the server
// identifies the user by the first certificate. We use the same leaf, and choose another only where
// client-go would fail. hasFallback means that the server has another credential to fall back on, so an
// expired leaf is no error.
//
// An expired intermediate is no error, since the server may have a renewed copy of it.
func clientChainFor(key crypto.Signer, certs []*x509.Certificate, hasFallback bool) (clientChain, error) {
	leaf := certs[0]
	if !samePublicKey(key, leaf.PublicKey) || !hasFallback && !isCurrent(leaf) {
		leaf = bestFor(key, certs)
	}
	if leaf == nil {
		return clientChain{}, errMismatch
	}
	expiry := checkExpiry(leaf)
	if expiry != nil && !hasFallback {
		return clientChain{}, expiry
	}
	path := pathFrom(leaf, certs)
	chain := clientChain{certs: withOtherPaths(path, certs), expired: expiry != nil, notAfter: leaf.NotAfter}
	for _, cert := range path {
		if !hasExpired(cert) && cert.NotAfter.Before(chain.notAfter) {
			chain.notAfter = cert.NotAfter
		}
	}
	return chain, nil
}

// maxChain bounds the length of a chain, and so the number of signature checks that a crafted bundle can cause.
const maxChain = 10

// pathFrom returns leaf and the best intermediates above it in certs.
func pathFrom(leaf *x509.Certificate, certs []*x509.Certificate) []*x509.Certificate {
	path := []*x509.Certificate{leaf}
	for child := leaf; !isRoot(child) && len(path) < maxChain; {
		child = best(certs, func(c *x509.Certificate) bool {
			return !slices.Contains(path, c) && issued(c, child) && !isRoot(c)
		})
		if child == nil {
			break
		}
		path = append(path, child)
	}
	return path
}

// withOtherPaths adds to path the intermediates that may lead to another root, such as cross-signed certificates. They
// are all sent because only the server knows which root it trusts.
func withOtherPaths(path, certs []*x509.Certificate) []*x509.Certificate {
	bySubject := map[string][]*x509.Certificate{}
	for _, cert := range slices.SortedFunc(slices.Values(certs), byContent) {
		bySubject[string(cert.RawSubject)] = append(bySubject[string(cert.RawSubject)], cert)
	}
	all := slices.Clone(path)
	for i := 0; i < len(all); i++ {
		issuer := string(all[i].RawIssuer)
		for _, cert := range bySubject[issuer] {
			if !slices.Contains(path, cert) && !hasExpired(cert) && !isRoot(cert) {
				all = append(all, cert)
			}
		}
		delete(bySubject, issuer)
	}
	return all
}

func bestFor(key crypto.Signer, certs []*x509.Certificate) *x509.Certificate {
	return best(certs, func(c *x509.Certificate) bool { return samePublicKey(key, c.PublicKey) })
}

// best returns the matching certificate that lasts longest, preferring those
// that are already valid, or nil.
func best(certs []*x509.Certificate, match func(*x509.Certificate) bool) *x509.Certificate {
	var all, valid []*x509.Certificate
	for _, cert := range certs {
		if match(cert) {
			all = append(all, cert)
			if isCurrent(cert) {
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

func samePublicKey(key crypto.Signer, public crypto.PublicKey) bool {
	own, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	return ok && own.Equal(public)
}

func issued(parent, child *x509.Certificate) bool {
	return bytes.Equal(parent.RawSubject, child.RawIssuer) &&
		parent.CheckSignature(child.SignatureAlgorithm, child.RawTBSCertificate, child.Signature) == nil
}

func isRoot(cert *x509.Certificate) bool { return issued(cert, cert) }

func hasExpired(cert *x509.Certificate) bool { return time.Now().After(cert.NotAfter) }

func isCurrent(cert *x509.Certificate) bool {
	return !time.Now().Before(cert.NotBefore) && !hasExpired(cert)
}

// checkExpiry fails if cert has expired. It accepts a certificate that is not valid yet, because that certificate will
// become valid with no change to the Secret, and because the server judges validity by its own clock, which may be
// ahead of this process's.
func checkExpiry(cert *x509.Certificate) error {
	if hasExpired(cert) {
		return fmt.Errorf("the certificate %q %w at %s; renew it", cert.Subject, ErrExpired, cert.NotAfter.UTC().Format(time.RFC3339))
	}
	return nil
}

func chainExpiry(chain []*x509.Certificate) time.Time {
	return slices.MinFunc(chain, byExpiry).NotAfter
}

func byExpiry(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }

func byContent(a, b *x509.Certificate) int { return bytes.Compare(a.Raw, b.Raw) }
