package testutil

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Usage says which end of a connection a certificate may stand for.
type Usage int

// The usages of a certificate.
const (
	ClientUsage Usage = iota
	ServerUsage
	PeerUsage // both ends, as kubeadm's etcd server and peer certificates
)

// CertOptions describes a certificate. The zero value is an ECDSA P-256 client
// certificate that is valid from an hour ago until a year from now.
type CertOptions struct {
	CommonName    string   // Kubernetes' user name
	Organizations []string // Kubernetes' groups
	Names         []string // DNS names and IP addresses
	Usage         Usage    // ignored for a CA
	RSA           bool     // RSA 2048 instead of ECDSA

	NotBefore time.Time
	Lifetime  time.Duration // from now; negative for an expired certificate
}

// A KeyPair is a certificate and its private key. Treat it as read-only.
type KeyPair struct {
	Cert    *x509.Certificate
	Key     crypto.Signer
	CertPEM []byte // followed by the intermediates, if any
	KeyPEM  []byte // PKCS#1 or SEC 1, as kubeadm writes them
}

// TLS returns the pair in the form that crypto/tls takes.
func (p *KeyPair) TLS() tls.Certificate {
	cert := tls.Certificate{PrivateKey: p.Key, Leaf: p.Cert}
	for block, rest := pem.Decode(p.CertPEM); block != nil; block, rest = pem.Decode(rest) {
		cert.Certificate = append(cert.Certificate, block.Bytes)
	}
	return cert
}

// A CA is a throwaway certificate authority.
type CA struct {
	KeyPair

	intermediate bool
}

// NewCA returns a self-signed authority.
func NewCA(opts CertOptions) (*CA, error) { return newCA(nil, opts) }

// Intermediate returns an authority that ca has signed.
func (ca *CA) Intermediate(opts CertOptions) (*CA, error) { return newCA(ca, opts) }

func newCA(parent *CA, opts CertOptions) (*CA, error) {
	opts.CommonName = cmp.Or(opts.CommonName, "ca-"+rand.Text()[:8])
	pair, err := sign(parent, opts, &x509.Certificate{
		IsCA:     true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	})
	if err != nil {
		return nil, err
	}
	return &CA{KeyPair: *pair, intermediate: parent != nil}, nil
}

// endorse returns an authority with other's name and key, whose certificates are
// accepted by those who trust ca as well as by those who trust other.
func (ca *CA) endorse(other *CA) (*CA, error) {
	der, err := x509.CreateCertificate(rand.Reader, other.Cert, ca.Cert, other.Key.Public(), ca.Key)
	if err != nil {
		return nil, fmt.Errorf("cross-sign %q: %w", other.Cert.Subject.CommonName, err)
	}
	endorsed := &CA{KeyPair: other.KeyPair, intermediate: true}
	endorsed.CertPEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return endorsed, nil
}

// Issue signs a certificate for a new key.
func (ca *CA) Issue(opts CertOptions) (*KeyPair, error) {
	template := &x509.Certificate{KeyUsage: x509.KeyUsageDigitalSignature}
	if opts.Usage != ServerUsage {
		template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
	}
	if opts.Usage != ClientUsage {
		template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
	}
	return sign(ca, opts, template)
}

// Client issues a client certificate for a user and its groups.
func (ca *CA) Client(user string, groups ...string) (*KeyPair, error) {
	return ca.Issue(CertOptions{CommonName: user, Organizations: groups})
}

// Server issues a serving certificate for localhost, 127.0.0.1 and names.
func (ca *CA) Server(names ...string) (*KeyPair, error) {
	return ca.Issue(CertOptions{CommonName: "server", Usage: ServerUsage, Names: append([]string{"localhost", loopback}, names...)})
}

// Pool returns a pool that trusts ca alone.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.Cert)
	return pool
}

// ClientTLS returns a configuration that trusts ca and presents a new client
// certificate from it.
func (ca *CA) ClientTLS() (*tls.Config, error) {
	pair, err := ca.Client("client")
	if err != nil {
		return nil, err
	}
	return &tls.Config{RootCAs: ca.Pool(), Certificates: []tls.Certificate{pair.TLS()}}, nil
}

// Bundle returns the authorities' certificates as one PEM file, in order.
func Bundle(cas ...*CA) []byte {
	var bundle []byte
	for _, ca := range cas {
		bundle = append(bundle, ca.CertPEM...)
	}
	return bundle
}

// sign completes template from opts. With no issuer it signs itself.
func sign(issuer *CA, opts CertOptions, template *x509.Certificate) (*KeyPair, error) {
	key, keyPEM, err := newKey(opts.RSA)
	if err != nil {
		return nil, fmt.Errorf("generate a key for %q: %w", opts.CommonName, err)
	}
	template.Subject = pkix.Name{CommonName: opts.CommonName, Organization: opts.Organizations}
	template.BasicConstraintsValid = true
	template.NotAfter = time.Now().Add(cmp.Or(opts.Lifetime, 365*24*time.Hour))
	template.NotBefore = opts.NotBefore
	if opts.NotBefore.IsZero() {
		template.NotBefore = time.Now().Add(min(opts.Lifetime, 0) - time.Hour)
	}
	for _, name := range opts.Names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	parent, signer := template, key
	if issuer != nil {
		parent, signer = issuer.Cert, issuer.Key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return nil, fmt.Errorf("sign a certificate for %q: %w", opts.CommonName, err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("parse the certificate for %q: %w", opts.CommonName, err)
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	if issuer != nil && issuer.intermediate {
		certPEM = append(certPEM, issuer.CertPEM...)
	}
	// Capped, so that callers who append to the PEM share no memory.
	return &KeyPair{Cert: cert, Key: key, CertPEM: slices.Clip(certPEM), KeyPEM: slices.Clip(keyPEM)}, nil
}

func newKey(useRSA bool) (crypto.Signer, []byte, error) {
	if useRSA {
		key, err := rsa.GenerateKey(rand.Reader, 2048)
		if err != nil {
			return nil, nil, err
		}
		return key, pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}), nil
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.MarshalECPrivateKey(key)
	return key, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), err
}

// files writes a server's configuration into dir and keeps the first error.
type files struct {
	dir string
	err error
}

func (f *files) write(name string, data []byte) (path string) {
	path = filepath.Join(f.dir, name)
	if f.err == nil {
		f.err = os.WriteFile(path, data, 0o600)
	}
	return path
}

func (f *files) issue(name string, ca *CA, opts CertOptions) (certPath, keyPath string) {
	pair, err := ca.Issue(opts)
	if err != nil {
		f.err = cmp.Or(f.err, err)
		return "", ""
	}
	return f.write(name+".crt", pair.CertPEM), f.write(name+".key", pair.KeyPEM)
}
