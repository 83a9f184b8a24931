package etcdconn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	grpccredentials "google.golang.org/grpc/credentials"

	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// socket is a TLS connection that remembers how it broke.
type socket struct {
	net.Conn
	raw      net.Conn
	lost     func(error)
	lastRead task.Stamp
	closed   atomic.Bool
	broke    atomic.Pointer[error]
	settled  chan struct{} // closed when broke is set
}

func handshake(ctx context.Context, raw net.Conn, c credentials, lost func(error)) (*socket, error) {
	config := &tls.Config{
		MinVersion: tls.VersionTLS12,
		NextProtos: []string{"h2"},
		RootCAs:    c.etcd.RootCAs(),
		ServerName: c.endpoint.ServerName,
		// Present it whichever issuers the server names, so that the server
		// says what is wrong with it.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return c.etcd.ClientCertificate(), nil
		},
		DynamicRecordSizingDisabled: true,
	}
	if config.ServerName == "" {
		config.InsecureSkipVerify = true // VerifyConnection checks the chain.
		config.VerifyConnection = func(state tls.ConnectionState) error { return verifyChain(state, config.RootCAs) }
	}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, err
	}
	return &socket{Conn: conn, raw: raw, lost: lost, settled: make(chan struct{})}, nil
}

func verifyChain(state tls.ConnectionState, roots *x509.CertPool) error {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, err := state.PeerCertificates[0].Verify(options); err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: err}
	}
	return nil
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.lastRead.Touch()
	}
	if err != nil {
		s.fail(err)
	}
	return n, err
}

// Write lets the reader report a break if it can. A TLS 1.3 server rejects a
// certificate after the handshake, and its alert says more than a broken pipe.
func (s *socket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil && !s.closed.Load() {
		task.Pause(context.Background(), 100*time.Millisecond, s.settled)
		s.fail(err)
	}
	return n, err
}

func (s *socket) fail(err error) {
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the peer closed the connection: %w", io.ErrUnexpectedEOF)
	}
	if !s.closed.Load() && s.broke.CompareAndSwap(nil, &err) {
		close(s.settled)
		s.lost(err)
	}
}

// failure returns how the socket broke, or nil.
func (s *socket) failure() error {
	if err := s.broke.Load(); err != nil {
		return *err
	}
	return nil
}

// LastRead is when the socket last received a byte.
func (s *socket) LastRead() time.Time { return s.lastRead.Time() }

// Close sends no TLS alert, which could block. gRPC calls it too, when the
// server has said goodbye and the last call is over.
func (s *socket) Close() error {
	if !s.closed.Swap(true) {
		s.lost(keeper.ErrDraining)
	}
	return s.raw.Close()
}

// alreadySecure tells gRPC that the socket it is given speaks TLS. It then
// sends the scheme https, without which etcd ignores the client's certificate.
type alreadySecure struct{}

func (alreadySecure) ClientHandshake(_ context.Context, _ string, conn net.Conn) (net.Conn, grpccredentials.AuthInfo, error) {
	level := grpccredentials.CommonAuthInfo{SecurityLevel: grpccredentials.PrivacyAndIntegrity}
	return conn, grpccredentials.TLSInfo{CommonAuthInfo: level}, nil
}

func (alreadySecure) ServerHandshake(net.Conn) (net.Conn, grpccredentials.AuthInfo, error) {
	return nil, nil, errors.ErrUnsupported
}

func (alreadySecure) Info() grpccredentials.ProtocolInfo {
	return grpccredentials.ProtocolInfo{SecurityProtocol: "tls"}
}

func (a alreadySecure) Clone() grpccredentials.TransportCredentials { return a }
func (alreadySecure) OverrideServerName(string) error               { return nil }
