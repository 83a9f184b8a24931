package testutil

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// MastersGroup is the group whose members may do anything.
const MastersGroup = "system:masters"

const (
	adminUser = "rig-admin"
	// apiServerEtcdUser is who an API server is to etcd's own authentication.
	apiServerEtcdUser = "kube-apiserver-etcd-client"
)

// APIServerOptions describes an API server. The zero value suits most tests.
type APIServerOptions struct {
	// Binary is the program. Default: the kube-apiserver in KUBEBUILDER_ASSETS or else on PATH.
	Binary string
	// Store is the etcd to store objects in, reached past its relays. The caller
	// closes it, after the API server. Default: a single member of the server's own.
	Store *Etcd
	// Member, if set, is the only member of Store that the server uses.
	Member *Member
	// Peer, if set, is a server of the same cluster, whose CAs and tokens this one
	// shares. It must outlive this one.
	Peer *APIServer
	// DisableWatchCache serves lists and watches straight from etcd, so that
	// Compact expires watches' positions.
	DisableWatchCache bool
	// Args are further flags. They come last, and so override single-valued ones.
	Args []string
}

// An APIServer is the real kube-apiserver in a child process, with RBAC on and
// anonymous requests allowed what kubeadm allows them (health and version). No
// controller runs, so nothing is garbage-collected and no namespace finishes
// being deleted. On Linux it dies with this process.
type APIServer struct {
	// CA signs the serving certificate and is trusted for client certificates.
	CA *CA
	// SecondCA is trusted for client certificates too. To serve under it, or under
	// any other CA, use NewFront.
	SecondCA *CA
	// Store is where the objects are.
	Store *Etcd
	// Client acts as an administrator, with no rate limit and past every relay.
	// Its requests are not counted.
	Client *kubernetes.Clientset

	ownsStore  bool
	dir        string
	binary     string
	args       []string
	port       *port
	frontCA    *CA
	admin      *rest.Config
	transport  *http.Transport
	tokens     *tokens
	ownsTokens bool
	audit      auditLog
	process    atomic.Pointer[Child]
}

// NewAPIServer starts a server and waits until it is ready, which takes a few seconds.
func NewAPIServer(ctx context.Context, opts APIServerOptions) (*APIServer, error) {
	s := &APIServer{Store: opts.Store, ownsStore: opts.Store == nil}
	if err := s.create(ctx, opts); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *APIServer) create(ctx context.Context, opts APIServerOptions) (err error) {
	if s.binary = opts.Binary; s.binary == "" {
		if s.binary, err = findAPIServer(); err != nil {
			return err
		}
	}
	if s.dir, err = os.MkdirTemp("", "etcdpool-apiserver-"); err != nil {
		return err
	}
	if s.port, err = reservePort(); err != nil {
		return err
	}
	if err := s.trust(opts.Peer); err != nil {
		return err
	}
	if s.ownsStore {
		if s.Store, err = NewEtcd(ctx, EtcdOptions{NodePrefix: "store"}); err != nil {
			return err
		}
	}
	if err := s.configure(opts); err != nil {
		return fmt.Errorf("configure kube-apiserver: %w", err)
	}
	if err := s.connect(); err != nil {
		return err
	}
	return s.Start(ctx)
}

// trust makes the server's CAs and tokens, or takes those of peer.
func (s *APIServer) trust(peer *APIServer) (err error) {
	if peer != nil {
		s.CA, s.SecondCA, s.frontCA, s.tokens = peer.CA, peer.SecondCA, peer.frontCA, peer.tokens
		return nil
	}
	for _, ca := range []**CA{&s.CA, &s.SecondCA, &s.frontCA} {
		if *ca, err = NewCA(CertOptions{}); err != nil {
			return err
		}
	}
	s.tokens, s.ownsTokens = &tokens{}, true
	return s.tokens.serve(s.CA)
}

func (s *APIServer) configure(opts APIServerOptions) error {
	stores := s.Store.directURLs()
	if opts.Member != nil {
		stores = []string{opts.Member.directURL()}
	}
	f := files{dir: s.dir}
	cert, key := f.issue("serving", s.CA, CertOptions{
		CommonName: "kube-apiserver",
		Usage:      ServerUsage,
		Names:      []string{"localhost", loopback, "kubernetes", "kubernetes.default", "kubernetes.default.svc"},
	})
	etcdCert, etcdKey := f.issue("etcd", s.Store.privateCA, CertOptions{CommonName: apiServerEtcdUser})
	_, accountKey := f.issue("accounts", s.CA, CertOptions{})
	webhook := Kubeconfig{Server: "https://" + s.tokens.server.port.addr(), CA: s.CA.CertPEM}
	s.audit.path = filepath.Join(s.dir, "audit.log")
	s.args = append([]string{
		"--bind-address=" + loopback,
		"--advertise-address=" + loopback,
		"--secure-port=" + strconv.Itoa(s.port.number),
		"--endpoint-reconciler-type=none",
		"--kubelet-preferred-address-types=InternalIP",
		"--disable-admission-plugins=ServiceAccount",
		"--service-cluster-ip-range=10.96.0.0/24",
		"--authorization-mode=RBAC",
		"--cert-dir=" + s.dir,
		"--tls-cert-file=" + cert,
		"--tls-private-key-file=" + key,
		"--client-ca-file=" + f.write("client-ca.crt", Bundle(s.CA, s.SecondCA)),
		"--requestheader-client-ca-file=" + f.write("front-ca.crt", s.frontCA.CertPEM),
		"--requestheader-username-headers=" + userHeader,
		"--requestheader-group-headers=" + groupHeader,
		"--authentication-token-webhook-config-file=" + f.write("webhook.yaml", webhook.Bytes()),
		"--authentication-token-webhook-version=v1",
		"--authentication-token-webhook-cache-ttl=0s",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + accountKey,
		"--service-account-signing-key-file=" + accountKey,
		"--etcd-servers=" + strings.Join(stores, ","),
		"--etcd-cafile=" + f.write("etcd-ca.crt", Bundle(s.Store.CA(), s.Store.privateCA)),
		"--etcd-certfile=" + etcdCert,
		"--etcd-keyfile=" + etcdKey,
		"--etcd-compaction-interval=0",
		"--watch-cache=" + strconv.FormatBool(!opts.DisableWatchCache),
		"--audit-policy-file=" + f.write("audit.yaml", []byte(auditPolicy)),
		"--audit-log-path=" + s.audit.path,
		"--audit-log-mode=blocking",
		"--audit-log-maxsize=100000", // megabytes: never rotate
	}, opts.Args...)
	return f.err
}

func (s *APIServer) connect() error {
	pair, err := s.CA.Client(adminUser, MastersGroup)
	if err != nil {
		return err
	}
	s.admin = Kubeconfig{Server: s.URL(), CA: s.CA.CertPEM, Client: pair}.RESTConfig()
	config, err := rest.TLSConfigFor(s.admin)
	if err != nil {
		return err
	}
	// Not client-go's cached transport, whose connections nobody could close.
	s.transport = &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true}
	s.Client, err = kubernetes.NewForConfigAndClient(s.admin, &http.Client{Transport: s.transport})
	return err
}

// Addr returns the server's own host and port, which never change.
func (s *APIServer) Addr() string { return s.port.addr() }

// URL returns Addr as an https URL.
func (s *APIServer) URL() string { return "https://" + s.Addr() }

// AdminConfig returns a new copy of the configuration behind Client.
func (s *APIServer) AdminConfig() *rest.Config { return rest.CopyConfig(s.admin) }

// Start starts a stopped server and waits until it is ready.
func (s *APIServer) Start(ctx context.Context) error {
	if s.process.Load() != nil {
		return nil
	}
	p, err := StartChild(s.binary, s.args, filepath.Join(s.dir, "output.log"), nil)
	if err != nil {
		return err
	}
	s.process.Store(p)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if err := poll(ctx, func(ctx context.Context) error {
		select {
		case <-p.exited:
			cancel(errors.New("the process exited"))
		default:
		}
		return s.ready(ctx)
	}); err != nil {
		s.Stop()
		return fmt.Errorf("wait for kube-apiserver: %w; its output ends:\n%s", err, p.LogTail())
	}
	return nil
}

func (s *APIServer) ready(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := s.Client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
		return err
	}
	for _, name := range []string{metav1.NamespaceSystem, metav1.NamespaceDefault} {
		if _, err := s.Client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{}); err != nil {
			return err
		}
	}
	return nil
}

// Stop kills the server and waits for it. Its objects, port and tokens stay. Do
// not stop a server that other tests share.
func (s *APIServer) Stop() {
	if p := s.process.Swap(nil); p != nil {
		p.Kill()
		s.transport.CloseIdleConnections()
	}
}

// Restart is Stop and then Start.
func (s *APIServer) Restart(ctx context.Context) error {
	s.Stop()
	return s.Start(ctx)
}

// Compact discards the store's history, so that a watch from any revision up to
// now gets "410 Gone". The watch cache has a history of its own: disable it, or
// restart the server too.
func (s *APIServer) Compact(ctx context.Context) error {
	// A watch from revision n starts at n+1, so move on by two.
	var revision int64
	for range 2 {
		put, err := s.Store.Admin().Put(ctx, "/testutil/compaction", "")
		if err != nil {
			return fmt.Errorf("advance the store's revision: %w", err)
		}
		revision = put.Header.Revision
	}
	if _, err := s.Store.Admin().Compact(ctx, revision); err != nil {
		return fmt.Errorf("compact the store: %w", err)
	}
	return nil
}

// Close stops the server and deletes all that it owns. It may be called again.
func (s *APIServer) Close() {
	s.Stop()
	if s.ownsTokens && s.tokens.server != nil {
		s.tokens.server.close()
	}
	if s.ownsStore && s.Store != nil {
		s.Store.Close()
	}
	s.port.release()
	_ = os.RemoveAll(s.dir)
}
