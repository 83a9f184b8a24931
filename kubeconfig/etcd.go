package kubeconfig

import (
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Etcd is the validated credentials for etcd. Only [Loader.Etcd] makes one. It
// is immutable, and printed or marshalled it shows only its origin. It does not
// keep the CA's key.
type Etcd struct {
	origin    string
	expiries  []Expiry
	renewAt   time.Time
	content   digest
	fromCAKey bool
	// roots is the trusted CAs as PEM, which takes several times less memory than parsed certificates.
	roots string
	// client is a closure so that the private key cannot be printed: reflection, and so fmt, cannot look into a
	// closure.
	client func() *tls.Certificate
}

// RootCAs returns a new pool with the whole CA bundle.
func (e *Etcd) RootCAs() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(e.roots))
	return pool
}

// ClientCertificate returns a copy of the client certificate, with its
// intermediates and its Leaf. The private key is shared and must not be changed.
func (e *Etcd) ClientCertificate() *tls.Certificate { return e.client() }

// Origin says where the CA bundle and any supplied certificate were first read.
func (e *Etcd) Origin() string { return e.origin }

// Expiries lists when the CA and the client certificate expire. A supplied
// certificate is listed twice: see [Expiry].
func (e *Etcd) Expiries() []Expiry { return slices.Clone(e.expiries) }

// RenewAt is the time from which [Loader.Etcd] mints a new certificate: two thirds of the way from minting to expiry.
// It is zero if the certificate was supplied in a Secret or inline, and not minted.
func (e *Etcd) RenewAt() time.Time { return e.renewAt }

// String names the origin.
func (e Etcd) String() string { return "etcd credentials from " + e.origin }

// Format prints [Etcd.String], whatever the verb.
func (e Etcd) Format(f fmt.State, verb rune) { format(f, verb, e.String()) }

// MarshalJSON gives [Etcd.String].
func (e Etcd) MarshalJSON() ([]byte, error) { return json.Marshal(e.String()) }

// Etcd reads and validates the etcd credentials, reading each Secret at most once. The client certificate comes from
// the Signer if one is set. Otherwise it is minted if the CA's key is there. Failing both, it is the supplied pair: the
// certificate and key at Layout.EtcdClientCert and EtcdClientKey.
//
// It returns previous, which may be nil, if the effective content is the same, unless the minted certificate is due for
// renewal or its options have changed. Functions cannot be compared, so replacing the Signer with another takes effect
// only at the next renewal.
func (l Loader) Etcd(ctx context.Context, previous *Etcd) (*Etcd, error) {
	ld := etcdLoad{load: l.start(remoteerr.Etcd), previous: previous}
	if l.Layout.EtcdCA.zero() {
		return nil, ld.fail(remoteerr.NotManaged, errors.New("the layout has no etcd CA; set Layout.EtcdCA to use etcd"))
	}
	text, err := ld.read(ctx, l.Layout.EtcdCA)
	if err != nil {
		return nil, err
	}
	if ld.bundle, err = parseBundle(text); err != nil {
		return nil, ld.invalid(l.Layout.EtcdCA, err)
	}
	ld.caExpiry = ld.bundle.notAfter
	if l.Certificate.Signer != nil {
		return ld.minted(ctx, nil)
	}
	if l.Layout.EtcdCAKey.zero() {
		return ld.supplied(ctx)
	}
	text, err = ld.read(ctx, l.Layout.EtcdCAKey)
	switch {
	case err == nil:
		ca, err := ld.authority(text)
		if err != nil {
			return nil, err
		}
		return ld.minted(ctx, ca)
	case errors.Is(err, errNoKey), errors.Is(err, errEmpty), errors.Is(err, ErrNotFound):
		return ld.withoutCAKey(ctx, err)
	default:
		return nil, err
	}
}

// etcdLoad is a load whose CA bundle has been read.
type etcdLoad struct {
	*load
	previous *Etcd
	bundle   bundle
	caExpiry time.Time
}

func (l *etcdLoad) withoutCAKey(ctx context.Context, keyErr error) (*Etcd, error) {
	if l.Layout.EtcdClientCert.zero() && l.Layout.EtcdClientKey.zero() {
		return nil, keyErr
	}
	etcd, err := l.supplied(ctx)
	if !errors.Is(err, ErrNotFound) {
		return etcd, err
	}
	if l.previous != nil && l.previous.fromCAKey {
		// The previous load used the CA's key, so the pair's Secret was never needed. Report that the key has gone, and
		// not that the pair is absent: ErrNotFound for the pair would make a bad update look like a deleted Secret, and
		// the pool would close working connections.
		return nil, keyErr
	}
	if failure, ok := remoteerr.Find(err); ok {
		failure.Err = fmt.Errorf("%w (it is needed because there is no CA key at %s)", failure.Err, l.Layout.EtcdCAKey)
	}
	return nil, err
}

func (l *etcdLoad) supplied(ctx context.Context) (*Etcd, error) {
	certItem, keyItem := l.Layout.EtcdClientCert, l.Layout.EtcdClientKey
	if certItem.zero() || keyItem.zero() {
		return nil, l.fail(remoteerr.CredentialsMissing, fmt.Errorf(
			"%s: there is no client certificate to go with this CA; set Layout.EtcdCAKey, or EtcdClientCert and EtcdClientKey, or a Signer", l.Layout.EtcdCA))
	}
	text, err := l.read(ctx, certItem)
	if err != nil {
		return nil, err
	}
	certs, err := parseCertificates(text)
	if err != nil {
		return nil, l.invalid(certItem, err)
	}
	if text, err = l.read(ctx, keyItem); err != nil {
		return nil, err
	}
	key, err := parseClientKey(text, certs)
	if err != nil {
		return nil, l.invalid(keyItem, err)
	}
	client, err := clientChainFor(key, certs, false)
	if err != nil {
		return nil, l.invalidPair(certItem, keyItem, err)
	}
	content := l.digest("supplied", encodeCertificates(client.certs))
	if l.previous != nil && l.previous.content == content {
		return l.previous, nil
	}
	etcd := l.build(content, client.certs, client.notAfter, key)
	etcd.origin += ", with the client certificate from " + certItem.String()
	etcd.expiries = append(etcd.expiries, Expiry{credentialEtcdSupplied, client.notAfter})
	return etcd, nil
}

// invalidPair reports why a key has no usable chain, at the item that is at fault.
func (l *etcdLoad) invalidPair(certItem, keyItem Item, cause error) error {
	if errors.Is(cause, errMismatch) {
		return l.invalid(keyItem, fmt.Errorf("compared with %s: %w", certItem, cause))
	}
	return l.invalid(certItem, cause)
}

// digest hashes the trusted CAs together with client, the values that determine the client certificate.
func (l *etcdLoad) digest(client ...string) digest {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q", encodeCertificates(l.bundle.trusted), client))
}

func (l *etcdLoad) build(content digest, chain []*x509.Certificate, notAfter time.Time, key crypto.Signer) *Etcd {
	ders := make([]string, len(chain))
	for i, cert := range chain {
		ders[i] = string(cert.Raw)
	}
	return &Etcd{
		origin:   l.Layout.EtcdCA.String(),
		expiries: []Expiry{{credentialEtcdCA, l.caExpiry}, {credentialEtcdCertificate, notAfter}},
		content:  content,
		roots:    encodeCertificates(l.bundle.trusted),
		client: func() *tls.Certificate {
			cert := &tls.Certificate{PrivateKey: key}
			for _, der := range ders {
				cert.Certificate = append(cert.Certificate, []byte(der))
			}
			cert.Leaf, _ = x509.ParseCertificate(cert.Certificate[0]) // The same bytes were parsed during the load.
			return cert
		},
	}
}
