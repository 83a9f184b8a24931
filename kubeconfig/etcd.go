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
	"strings"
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
	// client and login are closures so that the private key and the password cannot be printed: reflection, and so
	// fmt, cannot look into a closure.
	client func() *tls.Certificate
	login  func() (user, password string)
}

// RootCAs returns a new pool with the whole CA bundle.
func (e *Etcd) RootCAs() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(e.roots))
	return pool
}

// ClientCertificate returns a copy of the client certificate, with its
// intermediates and its Leaf, or nil if there is none. The private key is shared and must not be changed.
func (e *Etcd) ClientCertificate() *tls.Certificate { return e.client() }

// Login returns the user and the password, which are empty if the layout names none.
func (e *Etcd) Login() (user, password string) { return e.login() }

// Origin says where the CA bundle, and any supplied certificate or password, were first read.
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
// certificate and key at Layout.EtcdClientCert and EtcdClientKey. A layout that asks for no certificate needs a
// password or [Policy.AllowInsecureEtcd], and a layout with no CA needs that policy.
//
// It returns previous, which may be nil, if the effective content is the same, unless the minted certificate is due for
// renewal or its options have changed. Functions cannot be compared, so replacing the Signer with another takes effect
// only at the next renewal.
func (l Loader) Etcd(ctx context.Context, previous *Etcd) (*Etcd, error) {
	ld := etcdLoad{load: l.start(remoteerr.Etcd), previous: previous}
	wantsCertificate := l.Certificate.Signer != nil || !l.Layout.EtcdCAKey.zero() || !l.Layout.EtcdClientCert.zero() || !l.Layout.EtcdClientKey.zero()
	if l.Layout.EtcdCA.zero() && (wantsCertificate || !l.Policy.AllowInsecureEtcd) {
		return nil, ld.fail(remoteerr.NotManaged, errors.New("the layout has no etcd CA; set Layout.EtcdCA to use etcd over TLS, or see Policy.AllowInsecureEtcd for plain HTTP"))
	}
	if err := ld.readLogin(ctx); err != nil {
		return nil, err
	}
	if l.Layout.EtcdCA.zero() {
		return ld.withoutCertificate(), nil
	}
	text, err := ld.read(ctx, l.Layout.EtcdCA)
	if err != nil {
		return nil, err
	}
	if ld.bundle, err = parseBundle(text); err != nil {
		return nil, ld.invalid(l.Layout.EtcdCA, err)
	}
	ld.caExpiry = ld.bundle.notAfter
	switch {
	case !wantsCertificate && (ld.user != "" || l.Policy.AllowInsecureEtcd):
		return ld.withoutCertificate(), nil
	case l.Certificate.Signer != nil:
		return ld.minted(ctx, nil)
	case l.Layout.EtcdCAKey.zero():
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

// etcdLoad is a load of etcd's credentials, with what it has read so far.
type etcdLoad struct {
	*load
	previous       *Etcd
	bundle         bundle
	caExpiry       time.Time
	user, password string
}

func (l *etcdLoad) readLogin(ctx context.Context) (err error) {
	user, password := l.Layout.EtcdUser, l.Layout.EtcdPassword
	switch {
	case user.zero() && password.zero():
		return nil
	case user.zero() || password.zero():
		return l.fail(remoteerr.CredentialsInvalid, errors.New("the layout has only one of EtcdUser and EtcdPassword; give both"))
	}
	if l.user, err = l.readLine(ctx, user); err == nil {
		l.password, err = l.readLine(ctx, password)
	}
	return err
}

// readLine returns an item's value without the line break that an editor or echo adds. Spaces are part of the value.
func (l *etcdLoad) readLine(ctx context.Context, item Item) (string, error) {
	text, err := l.read(ctx, item)
	if err != nil {
		return "", err
	}
	text = strings.TrimRight(text, "\n")
	if strings.ContainsAny(text, "\n\uFFFD") {
		return "", l.invalid(item, errors.New("the value is not one line of text; store the user's name or the password alone there"))
	}
	return text, nil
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
			"%s: there is no client certificate to go with this CA; set Layout.EtcdCAKey, or EtcdClientCert and EtcdClientKey, or a Signer; "+
				"to do without one, set EtcdUser and EtcdPassword, or Policy.AllowInsecureEtcd", l.Layout.EtcdCA))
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
	etcd := l.buildWithCertificate(content, client.certs, client.notAfter, key)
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

// digest hashes the trusted CAs and the login together with client, the values that determine the client certificate.
func (l *etcdLoad) digest(client ...string) digest {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", encodeCertificates(l.bundle.trusted), l.user, l.password, client))
}

func (l *etcdLoad) withoutCertificate() *Etcd {
	content := l.digest()
	if l.previous != nil && l.previous.content == content {
		return l.previous
	}
	return l.build(content)
}

// build returns credentials that have no client certificate yet.
func (l *etcdLoad) build(content digest) *Etcd {
	user, password := l.user, l.password // The closure must not keep l, which holds all that was read.
	etcd := &Etcd{
		origin: "a layout with no etcd CA", content: content, roots: encodeCertificates(l.bundle.trusted),
		client: func() *tls.Certificate { return nil },
		login:  func() (string, string) { return user, password },
	}
	if !l.Layout.EtcdCA.zero() {
		etcd.origin, etcd.expiries = l.Layout.EtcdCA.String(), []Expiry{{credentialEtcdCA, l.caExpiry}}
	}
	if user != "" {
		etcd.origin += ", with the password from " + l.Layout.EtcdPassword.String()
	}
	return etcd
}

func (l *etcdLoad) buildWithCertificate(content digest, chain []*x509.Certificate, notAfter time.Time, key crypto.Signer) *Etcd {
	ders := make([]string, len(chain))
	for i, cert := range chain {
		ders[i] = string(cert.Raw)
	}
	etcd := l.build(content)
	etcd.expiries = append(etcd.expiries, Expiry{credentialEtcdCertificate, notAfter})
	etcd.client = func() *tls.Certificate {
		cert := &tls.Certificate{PrivateKey: key}
		for _, der := range ders {
			cert.Certificate = append(cert.Certificate, []byte(der))
		}
		cert.Leaf, _ = x509.ParseCertificate(cert.Certificate[0]) // The same bytes were parsed during the load.
		return cert
	}
	return etcd
}
