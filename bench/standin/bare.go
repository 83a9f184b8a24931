package standin

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// This file has both ends of a cluster's handshakes with nothing around them. A
// client chooses that by ALPN, and so skips HTTP, the WebSocket and gRPC.

// bareAPI ends after the API server's handshake.
const bareAPI = "bare"

// bareMember goes on to a member's handshake, inside the API server's TLS.
func bareMember(member int) string { return "bare-" + nodeName(member) }

func bareProtocolNames() []string {
	names := []string{bareAPI}
	for m := range Members {
		names = append(names, bareMember(m))
	}
	return names
}

func (c *Cluster) bareProtocols() map[string]func(*http.Server, *tls.Conn, http.Handler) {
	protocols := map[string]func(*http.Server, *tls.Conn, http.Handler){
		bareAPI: func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
			if c.authenticates(conn) {
				confirm(conn)
			}
		},
	}
	for m := range Members {
		protocols[bareMember(m)] = func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
			if c.authenticates(conn) {
				confirm(tls.Server(conn, c.tls.Load().members[m]))
			}
		}
	}
	return protocols
}

// confirm sends one byte, by which a TLS 1.3 client learns that its certificate
// was accepted, and waits for the client to leave.
func confirm(conn *tls.Conn) {
	var one [1]byte
	if _, err := conn.Write(one[:]); err == nil {
		_, _ = conn.Read(one[:])
	}
}

// BareClient makes the seven handshakes that a cluster with three tunnels needs,
// with plain crypto/tls.
type BareClient struct {
	address   string
	api, etcd *tls.Config
}

// NewBareClient does all that can be done beforehand. Its certificate for etcd
// has an ECDSA P-256 key, like the one that the pool mints by default.
func NewBareClient(credentials Credentials) (*BareClient, error) {
	config, err := clientcmd.RESTConfigFromKubeConfig(credentials.Kubeconfig)
	if err != nil {
		return nil, err
	}
	server, err1 := url.Parse(config.Host)
	api, err2 := rest.TLSConfigFor(config)
	etcd, err3 := etcdClientConfig(credentials)
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	return &BareClient{address: server.Host, api: api, etcd: etcd}, nil
}

func etcdClientConfig(credentials Credentials) (*tls.Config, error) {
	ca, err1 := tls.X509KeyPair(credentials.EtcdCA, credentials.EtcdCAKey)
	key, err2 := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		NotBefore: ca.Leaf.NotBefore, NotAfter: ca.Leaf.NotAfter, DNSNames: []string{"bare"},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, ca.Leaf, key.Public(), ca.PrivateKey)
	roots := x509.NewCertPool()
	roots.AddCert(ca.Leaf)
	return &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: roots, ServerName: "localhost",
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
	}, err
}

// Connect opens four sockets at once, and returns when the servers have accepted
// all the handshakes. The caller must call closeAll, also after an error.
func (b *BareClient) Connect(ctx context.Context) (closeAll func(), err error) {
	protocols := bareProtocolNames()
	sockets := make([]net.Conn, len(protocols))
	var group errgroup.Group
	for i, protocol := range protocols {
		group.Go(func() error {
			dialer := tls.Dialer{Config: b.api.Clone()}
			dialer.Config.NextProtos = []string{protocol}
			conn, err := dialer.DialContext(ctx, "tcp", b.address)
			if err != nil {
				return err
			}
			sockets[i] = conn
			defer context.AfterFunc(ctx, func() { _ = sockets[i].SetDeadline(time.Now()) })()
			if protocol != bareAPI {
				conn = tls.Client(conn, b.etcd)
			}
			_, err = io.ReadFull(conn, make([]byte, 1))
			return err
		})
	}
	return func() {
		for _, socket := range sockets {
			if socket != nil {
				_ = socket.Close()
			}
		}
	}, group.Wait()
}
