package standin

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/netip"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Credentials are what Cluster API keeps in a cluster's Secrets.
type Credentials struct {
	Kubeconfig []byte
	// EtcdCA and EtcdCAKey are in PEM.
	EtcdCA, EtcdCAKey []byte
}

// pki is a cluster's certificates, with kubeadm's names.
type pki struct {
	ca, etcdCA, api, admin keyPair
	members                [Members]keyPair
}

type keyPair struct {
	cert *x509.Certificate
	key  *rsa.PrivateKey
}

// issuer makes certificates, each for the next key, and keeps the first error.
type issuer struct {
	primes Primes
	next   int
	err    error
}

// issue has a certificate sign itself if ca is nil.
func (i *issuer) issue(ca *keyPair, template x509.Certificate) (pair keyPair) {
	if i.err != nil {
		return pair
	}
	if pair.key, i.err = i.primes.key(i.next); i.err != nil {
		return pair
	}
	i.next++
	template.NotBefore, template.NotAfter = time.Now().Add(-5*time.Minute), time.Now().AddDate(1, 0, 0)
	template.KeyUsage, template.BasicConstraintsValid = x509.KeyUsageDigitalSignature|x509.KeyUsageKeyEncipherment, true
	if ca == nil {
		template.IsCA, template.DNSNames = true, []string{template.Subject.CommonName}
		template.KeyUsage |= x509.KeyUsageCertSign
		ca = &keyPair{&template, pair.key}
	}
	var der []byte
	if der, i.err = x509.CreateCertificate(rand.Reader, &template, ca.cert, pair.key.Public(), ca.key); i.err == nil {
		pair.cert, i.err = x509.ParseCertificate(der)
	}
	return pair
}

func newPKI(primes Primes, number int, address netip.Addr) (*pki, error) {
	var p pki
	i := issuer{primes: primes, next: number * keysPerCluster}
	p.ca = i.issue(nil, x509.Certificate{Subject: pkix.Name{CommonName: "kubernetes"}})
	p.etcdCA = i.issue(nil, x509.Certificate{Subject: pkix.Name{CommonName: "etcd-ca"}})
	p.api = i.issue(&p.ca, x509.Certificate{
		Subject:     pkix.Name{CommonName: "kube-apiserver"},
		DNSNames:    []string{nodeName(0), "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"},
		IPAddresses: []net.IP{net.IPv4(10, 96, 0, 1), address.AsSlice()},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
	p.admin = i.issue(&p.ca, x509.Certificate{
		Subject:     pkix.Name{CommonName: "kubernetes-admin", Organization: []string{"system:masters"}},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	for m := range p.members {
		p.members[m] = i.issue(&p.etcdCA, x509.Certificate{
			Subject:     pkix.Name{CommonName: nodeName(m)},
			DNSNames:    []string{nodeName(m), "localhost"},
			IPAddresses: []net.IP{net.ParseIP(nodeAddress(m)), net.IPv4(127, 0, 0, 1), net.IPv6loopback},
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		})
	}
	return &p, i.err
}

func (p keyPair) certPEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.cert.Raw})
}

func (p keyPair) keyPEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(p.key)})
}

func (p *pki) credentials(address string) (Credentials, error) {
	kubeconfig, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"cluster": {Server: "https://" + address, CertificateAuthorityData: p.ca.certPEM()}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"admin": {ClientCertificateData: p.admin.certPEM(), ClientKeyData: p.admin.keyPEM()}},
		Contexts:       map[string]*clientcmdapi.Context{"admin@cluster": {Cluster: "cluster", AuthInfo: "admin"}},
		CurrentContext: "admin@cluster",
	})
	return Credentials{Kubeconfig: kubeconfig, EtcdCA: p.etcdCA.certPEM(), EtcdCAKey: p.etcdCA.keyPEM()}, err
}

// tlsConfigs are those of one run of the servers: each makes its own ticket keys.
type tlsConfigs struct {
	api     *tls.Config
	members [Members]*tls.Config
}

func (p *pki) tlsConfigs() *tlsConfigs {
	configs := &tlsConfigs{api: serverConfig(p.api, p.ca, []string{"h2", "http/1.1"})}
	configs.api.ClientAuth = tls.RequestClientCert // See authenticates.
	for m, pair := range p.members {
		configs.members[m] = serverConfig(pair, p.etcdCA, []string{"h2"})
	}
	return configs
}

func serverConfig(server, clientCA keyPair, protocols []string) *tls.Config {
	clients := x509.NewCertPool()
	clients.AddCert(clientCA.cert)
	return &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: protocols, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: clients,
		Certificates: []tls.Certificate{{Certificate: [][]byte{server.cert.Raw}, PrivateKey: server.key, Leaf: server.cert}},
	}
}
