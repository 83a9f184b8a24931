package kubeconfig

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// CertificateOptions shape the minted etcd client certificate, which is good for client authentication only. They do
// not affect a certificate and key that the [Layout] supplies.
type CertificateOptions struct {
	// Subject defaults to the common name "etcdpool". With etcd's own
	// authentication on, the common name is the etcd user.
	Subject pkix.Name
	// KeyType defaults to [ECDSAP256]. Change it to meet a compliance profile.
	KeyType KeyType
	// Lifetime is the time from minting to expiry, 24 hours by default.
	Lifetime time.Duration
	// Backdate is how long before minting the certificate becomes valid, for
	// members whose clock is behind. The default is an hour; negative is none.
	Backdate time.Duration
	// Signer, if set, signs the certificate, and neither the CA's key nor a
	// supplied pair is read.
	Signer Signer
}

// KeyType is the algorithm and size of a minted certificate's key.
type KeyType string

// The key types.
const (
	ECDSAP256 KeyType = "ECDSA-P256"
	ECDSAP384 KeyType = "ECDSA-P384"
	RSA2048   KeyType = "RSA-2048"
	RSA3072   KeyType = "RSA-3072"
	RSA4096   KeyType = "RSA-4096"
)

func (t KeyType) generate() (crypto.Signer, error) {
	switch t {
	case ECDSAP256:
		return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case ECDSAP384:
		return ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case RSA2048:
		return rsa.GenerateKey(rand.Reader, 2048)
	case RSA3072:
		return rsa.GenerateKey(rand.Reader, 3072)
	case RSA4096:
		return rsa.GenerateKey(rand.Reader, 4096)
	default:
		return nil, fmt.Errorf("the key type %q is unknown; use one of the KeyType constants", t)
	}
}

// Signer issues an etcd client certificate with a CA key that is kept
// elsewhere. It returns the certificate and any intermediates as PEM, and may
// choose another subject or lifetime than was asked for. It is called
// concurrently and must return when ctx ends. The text of an error is shown to
// users, so it must hold no credential.
type Signer func(ctx context.Context, req SigningRequest) ([]byte, error)

// SigningRequest is what a [Signer] is asked to sign, in two forms.
type SigningRequest struct {
	// Cluster is the cluster whose etcd must accept the certificate.
	Cluster types.NamespacedName
	// Template, whose PublicKey is set, is ready for [x509.CreateCertificate].
	Template *x509.Certificate
	// CSR is a PEM certificate request with the same subject and key, for
	// services such as Vault and cert-manager.
	CSR []byte
}

func (o CertificateOptions) withDefaults() CertificateOptions {
	if len(o.Subject.ToRDNSequence()) == 0 {
		o.Subject = pkix.Name{CommonName: "etcdpool"}
	}
	o.KeyType = cmp.Or(o.KeyType, ECDSAP256)
	o.Lifetime = cmp.Or(o.Lifetime, 24*time.Hour)
	o.Backdate = max(cmp.Or(o.Backdate, time.Hour), 0)
	return o
}

func (o CertificateOptions) template(now time.Time, key crypto.Signer) *x509.Certificate {
	return &x509.Certificate{
		Subject:   o.Subject,
		PublicKey: key.Public(),
		NotBefore: now.Add(-o.Backdate),
		// Certificates count whole seconds. Round up, or a short-lived certificate could expire at once.
		NotAfter:              now.Add(o.Lifetime).Add(time.Second - 1).Truncate(time.Second),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}
}

// authority is a CA that can sign: its private key, and a chain of the key's certificate and the intermediates above
// it.
type authority struct {
	key   crypto.Signer
	chain []*x509.Certificate
}

func (l *etcdLoad) authority(keyText string) (*authority, error) {
	key, err := parseCAKey(keyText)
	if err != nil {
		return nil, l.invalid(l.Layout.EtcdCAKey, err)
	}
	chain, err := chainFor(key, l.bundle.all)
	if err != nil {
		return nil, l.invalidPair(l.Layout.EtcdCA, l.Layout.EtcdCAKey, err)
	}
	ca := chain[0]
	if ca.Version >= 3 && !ca.IsCA || ca.KeyUsage != 0 && ca.KeyUsage&x509.KeyUsageCertSign == 0 {
		return nil, l.invalid(l.Layout.EtcdCA, fmt.Errorf(
			"the certificate %q is not a CA, so it cannot sign; store etcd's CA there, or name this pair as the layout's client certificate", ca.Subject))
	}
	return &authority{key: key, chain: chain}, nil
}

func (a *authority) sign(template *x509.Certificate) ([]*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, a.chain[0], template.PublicKey, a.key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return slices.Concat([]*x509.Certificate{leaf}, slices.DeleteFunc(slices.Clone(a.chain), isRoot)), nil
}

// minted returns credentials with a certificate from ca or, if that is nil,
// from the Signer.
func (l *etcdLoad) minted(ctx context.Context, ca *authority) (*Etcd, error) {
	o := l.Certificate.withDefaults()
	if o.Lifetime < 0 {
		return nil, l.cannotMint(errors.New("the lifetime is negative; correct CertificateOptions.Lifetime"))
	}
	issuer := "signer for " + l.Cluster.String()
	if ca != nil {
		issuer, l.caExpiry = encodeCertificates(ca.chain), chainExpiry(ca.chain)
	}
	content := l.digest(issuer, o.Subject.ToRDNSequence().String(), string(o.KeyType), o.Lifetime.String(), o.Backdate.String())
	now := time.Now().Round(0) // Drop the monotonic reading: certificates expire by the wall clock.
	if l.previous != nil && l.previous.content == content && now.Before(l.previous.renewAt) {
		return l.previous, nil
	}

	key, err := o.KeyType.generate()
	if err != nil {
		return nil, l.cannotMint(err)
	}
	var chain []*x509.Certificate
	if ca == nil {
		if chain, err = l.askSigner(ctx, o.template(now, key), key); err != nil {
			return nil, err
		}
	} else if chain, err = ca.sign(o.template(now, key)); err != nil {
		return nil, l.cannotMint(fmt.Errorf("%w; check the CA's key and the CertificateOptions", err))
	}
	etcd := l.buildWithCertificate(content, chain, chainExpiry(chain), key)
	etcd.fromCAKey = ca != nil
	end := chain[0].NotAfter
	if ca == nil {
		end = chainExpiry(chain) // Renew before an intermediate expires too: the Signer may have a newer one.
	}
	etcd.renewAt = now.Add(end.Sub(now) / 3 * 2)
	return etcd, nil
}

func (l *etcdLoad) cannotMint(cause error) error {
	return l.fail(remoteerr.CredentialsInvalid, fmt.Errorf("%s: cannot mint a client certificate: %w", l.Layout.EtcdCA, cause))
}

// askSigner gets a certificate chain from the Signer. It does not verify the chain against the bundle, because etcd may
// trust a different CA for its clients than the CA that signed its serving certificates.
func (l *etcdLoad) askSigner(ctx context.Context, template *x509.Certificate, key crypto.Signer) ([]*x509.Certificate, error) {
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: template.Subject}, key)
	if err != nil {
		return nil, l.cannotMint(fmt.Errorf("%w; check the CertificateOptions", err))
	}
	request := SigningRequest{
		Cluster:  l.Cluster,
		Template: template,
		CSR:      pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: csr}),
	}
	answer, err := task.Guard("the Signer", func() ([]byte, error) { return l.Certificate.Signer(ctx, request) })
	if err != nil {
		return nil, l.hookFailed(fmt.Errorf("%s: the Signer gave no client certificate: %w; check the signing service", l.Layout.EtcdCA, err), false)
	}
	certs, err := parseCertificates(decodeText(answer))
	if err == nil {
		certs, err = chainFor(key, certs)
	}
	if errors.Is(err, errMismatch) {
		err = errors.New("it is for another key; sign the public key in the request")
	}
	if err != nil {
		return nil, l.cannotMint(fmt.Errorf("the Signer's answer: %w", err))
	}
	return certs, nil
}
