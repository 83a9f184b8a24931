package etcdconn

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// socket is a connection, with TLS unless its endpoint is plain, that remembers how it broke.
type socket struct {
	net.Conn
	raw         net.Conn
	certificate state.Certificate
	lastRead    task.Stamp
	streamLimit streamLimit
	// open ends when the socket breaks, with a breakage as its cause, or is closed.
	open  context.Context
	close context.CancelCauseFunc
	// usable ends when open does, or earlier if the member asks for a new connection.
	usable context.Context
	retire context.CancelFunc
}

type breakage struct{ error }

func newSocket(conn, raw net.Conn, certificate state.Certificate) *socket {
	s := &socket{Conn: conn, raw: raw, certificate: certificate}
	s.open, s.close = context.WithCancelCause(context.Background())
	s.usable, s.retire = context.WithCancel(s.open)
	return s
}

func handshake(ctx context.Context, raw net.Conn, c state.EtcdCredentials) (*socket, error) {
	if c.Endpoint.Plain {
		return newSocket(raw, raw, state.Certificate{}), nil
	}
	config := &tls.Config{
		MinVersion: tls.VersionTLS12,
		NextProtos: []string{"h2"},
		RootCAs:    c.TLS.RootCAs(),
		// A listener that several members share may choose its certificate by this name.
		ServerName: cmp.Or(c.Endpoint.ServerName, c.Endpoint.Pod.Name),
		// Always present the client certificate, even if the server does not list its issuer as acceptable. crypto/tls
		// would otherwise send none, and the server could not say what is wrong with the certificate.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return cmp.Or(c.TLS.ClientCertificate(), &tls.Certificate{}), nil
		},
		DynamicRecordSizingDisabled: true,
	}
	if r := hint.ResumptionIn(ctx); r != nil {
		config.ClientSessionCache = r.Sessions
	}
	var chains [][]*x509.Certificate
	config.InsecureSkipVerify = c.Endpoint.ServerName == "" // VerifyConnection then checks the chain.
	config.VerifyConnection = func(state tls.ConnectionState) (err error) {
		chains = state.VerifiedChains
		if config.InsecureSkipVerify {
			chains, err = verifyChain(state, config.RootCAs)
		}
		return err
	}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		if _, notTLS := errors.AsType[tls.RecordHeaderError](err); notTLS || hungUp(err) && conn.ConnectionState().Version == 0 {
			return nil, explained(err, "it gave no TLS answer, like an etcd that serves plain HTTP, which needs Policy.AllowInsecureEtcd, or a proxy with no backend")
		}
		return nil, err
	}
	return newSocket(conn, raw, describeCertificate(chains[0])), nil
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET)
}

// explained puts some words before an error's cause. It keeps the target and the reason of a connection error.
func explained(err error, why string) error {
	failure := rules.Scope{Target: remoteerr.Etcd}.Wrap(err)
	failure.Err = fmt.Errorf("%s: %w", why, failure.Err)
	return failure
}

func verifyChain(state tls.ConnectionState, roots *x509.CertPool) ([][]*x509.Certificate, error) {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(certificate)
	}
	chains, err := state.PeerCertificates[0].Verify(options)
	if err != nil {
		return nil, &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: err}
	}
	return chains, nil
}

// describeCertificate describes the leaf of a verified chain. It hashes the key that signed the leaf: unlike the root of
// the chain, that key does not depend on which certificate in the chain a client trusts.
func describeCertificate(chain []*x509.Certificate) state.Certificate {
	sum := sha256.Sum256(chain[min(1, len(chain)-1)].RawSubjectPublicKeyInfo)
	return state.Certificate{Issuer: chain[0].Issuer.String(), IssuerKey: binary.BigEndian.Uint64(sum[:]), NotAfter: chain[0].NotAfter}
}

// Certificate describes the member's serving certificate.
func (s *socket) Certificate() state.Certificate { return s.certificate }

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.lastRead.Touch()
		s.streamLimit.observe(p[:n])
	}
	if err != nil {
		s.fail(err)
	}
	return n, err
}

// Write waits briefly after a failure, so that Read can record the cause first. A TLS 1.3 server rejects a certificate
// after the handshake, and the server's alert says more than a broken pipe.
func (s *socket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil {
		task.Pause(s.open, 100*time.Millisecond, nil)
		s.fail(err)
	}
	return n, err
}

func (s *socket) fail(err error) {
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the peer closed the connection: %w", io.ErrUnexpectedEOF)
	}
	s.close(breakage{err})
	_ = s.raw.Close()
}

// failure returns how the socket broke, or nil.
func (s *socket) failure() error {
	broke, _ := errors.AsType[breakage](context.Cause(s.open))
	return broke.error
}

// handOver returns a dialer that gives gRPC the socket, once. gRPC dials again when the member has asked for a new
// connection with a GOAWAY. That second dial fails, and marks this connection as unusable.
func (s *socket) handOver() func(context.Context, string) (net.Conn, error) {
	once := make(chan net.Conn, 1)
	once <- s
	return func(context.Context, string) (net.Conn, error) {
		select {
		case conn := <-once:
			return conn, nil
		default:
			s.retire()
			return nil, errors.New("the server asked for a new connection")
		}
	}
}

// Usable returns a context that ends when no more calls can be begun.
func (s *socket) Usable() context.Context { return s.usable }

// LastRead is when the socket last received a byte.
func (s *socket) LastRead() time.Time { return s.lastRead.Time() }

// Close closes the socket without sending a TLS alert, which could block. gRPC calls Close too, when the server has
// sent a GOAWAY and the last call is over.
func (s *socket) Close() error {
	s.close(nil)
	return s.raw.Close()
}

// security tells gRPC what the socket speaks.
func (s *socket) security() grpccredentials.TransportCredentials {
	if _, secure := s.Conn.(*tls.Conn); !secure {
		return insecure.NewCredentials()
	}
	return alreadySecure{}
}

// alreadySecure tells gRPC that the socket already speaks TLS. gRPC then sends the scheme https, without which etcd
// ignores the client's certificate.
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
