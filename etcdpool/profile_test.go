package etcdpool_test

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// vault keeps a CA's key out of the Secrets, and remembers what it signs.
type vault struct {
	ca     *testutil.CA
	signed atomic.Int32
	last   atomic.Pointer[x509.Certificate]
}

func (v *vault) sign(_ context.Context, req kubeconfig.SigningRequest) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, req.Template, v.ca.Cert, req.Template.PublicKey, v.ca.Key)
	if err != nil {
		return nil, err
	}
	v.signed.Add(1)
	v.last.Store(testutil.Must(x509.ParseCertificate(der)))
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}

func TestProfileForIsAskedAgainOnEachRefresh(t *testing.T) {
	t.Parallel()
	book := &profileBook{}
	f := newFixture(t, members(1), book.use)
	node, signer := f.Node(0), &vault{ca: f.Etcd.CA()}
	tunnels := func() int { return node.Kubelet.Tunnels().Open }
	profile := etcdpool.Profile{Route: etcdpool.PortForward{Selector: f.Selector()}}
	profile.Certificate.Signer = signer.sign
	apply := func() {
		book.set(f.Key, profile)
		f.pool.Refresh(f.Key)
	}
	apply()
	live, etcd := f.live(), f.etcd()
	wantEqual(t, "key", signer.last.Load().PublicKeyAlgorithm, x509.ECDSA)
	testutil.EventuallyEqual(t, "tunnels", tunnels, 1)

	profile.Route = etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: node.Member.Relay.Addr(), Node: node.Name}}}
	apply()
	testutil.EventuallyEqual(t, "tunnels on the direct route", tunnels, 0)
	testutil.NoError(t, readEtcd(t.Context(), etcd))
	wantEqual(t, "certificates signed", signer.signed.Load(), 1)

	before := f.expiry("etcd-client-certificate")
	profile.Certificate.KeyType, profile.Certificate.Lifetime = kubeconfig.RSA2048, time.Hour
	apply()
	testutil.EventuallyEqual(t, "the new certificate is in use", func() bool { return f.expiry("etcd-client-certificate").Before(before) }, true)
	wantEqual(t, "key", signer.last.Load().PublicKeyAlgorithm, x509.RSA)
	testutil.NoError(t, readEtcd(t.Context(), etcd))

	profile.NoEtcd = true
	apply()
	testutil.Eventually(t, "etcd is given up", func() error { return hasReason(readEtcd(t.Context(), etcd), remoteerr.NotManaged) })
	testutil.EventuallyEqual(t, "sockets to etcd", node.Member.Relay.Open, 0)
	testutil.NoError(t, readAPI(t.Context(), live))

	profile.NoEtcd, profile.Route = false, etcdpool.PortForward{Selector: f.Selector()}
	apply()
	testutil.Eventually(t, "etcd is back", func() error { return readEtcd(t.Context(), etcd) })
	testutil.EventuallyEqual(t, "tunnels", tunnels, 1)
}

func TestWaysToAnEtcdClientCertificate(t *testing.T) {
	t.Parallel()
	root, other := newCA(), newCA()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{CA: root}})
	middle, pair := testutil.Must(root.Intermediate(testutil.CertOptions{CommonName: "middle"})), testutil.Must(root.Client("supplied"))
	for name, tc := range map[string]struct {
		bundle, key []byte
		profile     etcdpool.Profile
		supplied    bool
		reason      remoteerr.Reason
	}{
		"minted by the first of two CAs":  {bundle: testutil.Bundle(root, other), key: root.KeyPEM},
		"minted by the second of two CAs": {bundle: testutil.Bundle(other, root), key: root.KeyPEM},
		"minted by an intermediate":       {bundle: testutil.Bundle(root, middle), key: middle.KeyPEM},
		"minted by a CA that etcd lacks":  {bundle: testutil.Bundle(root, other), key: other.KeyPEM, reason: remoteerr.Unauthorized},
		"minted with a P-384 key":         {bundle: root.CertPEM, key: root.KeyPEM, profile: etcdpool.Profile{Certificate: kubeconfig.CertificateOptions{KeyType: kubeconfig.ECDSAP384}}},
		"supplied":                        {bundle: root.CertPEM, supplied: true},
		"signed elsewhere":                {bundle: root.CertPEM, profile: etcdpool.Profile{Certificate: kubeconfig.CertificateOptions{Signer: (&vault{ca: root}).sign}}},
		"none of these":                   {bundle: root.CertPEM, reason: remoteerr.CredentialsMissing},
		"no etcd":                         {profile: etcdpool.Profile{NoEtcd: true}, reason: remoteerr.NotManaged},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := testutil.NewSecretStore(c.KubeconfigSecret(), testutil.TLSSecret(c.Key, "etcd", tc.bundle, tc.key))
			if tc.supplied {
				store.Set(testutil.TLSSecret(c.Key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM))
			}
			tc.profile.Route = etcdpool.PortForward{Selector: c.Selector()}
			pool := newPool(t, store, logr.Discard(), func(o *etcdpool.Options) { o.Profile = tc.profile })
			if etcd, err := pool.Etcd(t.Context(), c.Key); tc.reason != "" {
				wantReason(t, err, tc.reason)
			} else {
				testutil.NoError(t, err)
				testutil.NoError(t, readEtcd(t.Context(), etcd))
			}
			testutil.NoError(t, readAPI(t.Context(), testutil.Must(pool.LiveClient(t.Context(), c.Key))))
			wantEqual(t, "the etcd Secret was read", store.Reads(c.EtcdSecret().Name) > 0, !tc.profile.NoEtcd)
		})
	}
}

func TestBackdatingCoversAClockThatIsAhead(t *testing.T) {
	t.Parallel()
	etcd := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	ca := kubeconfig.Item{Data: etcd.CA().CertPEM}
	for name, tc := range map[string]struct {
		backdate time.Duration
		accepted bool
	}{"the default": {0, true}, "five minutes": {5 * time.Minute, false}} {
		t.Run(name, func(t *testing.T) {
			// etcd shares this process's clock, so the minting alone is done
			// on a fake one, and the pool presents the result.
			ahead, layout := time.Now().Add(15*time.Minute), kubeconfig.Layout{EtcdCA: ca}
			synctest.Test(t, func(t *testing.T) {
				time.Sleep(time.Until(ahead))
				cert := testutil.Must(kubeconfig.Loader{
					Layout:      kubeconfig.Layout{EtcdCA: ca, EtcdCAKey: kubeconfig.Item{Data: etcd.CA().KeyPEM}},
					Certificate: kubeconfig.CertificateOptions{Backdate: tc.backdate},
				}.Etcd(t.Context(), nil)).ClientCertificate()
				layout.EtcdClientCert.Data = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Leaf.Raw})
				layout.EtcdClientKey.Data = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: testutil.Must(x509.MarshalPKCS8PrivateKey(cert.PrivateKey))})
			})
			pool := newPool(t, testutil.NewSecretStore(), logr.Discard(), func(o *etcdpool.Options) {
				o.Profile = etcdpool.Profile{Route: directTo(etcd.Endpoints()...), Layout: func(types.NamespacedName) kubeconfig.Layout { return layout }}
			})
			if err := errOf(pool.Etcd(t.Context(), types.NamespacedName{Name: "c"})); tc.accepted {
				testutil.NoError(t, err)
			} else {
				wantReason(t, err, remoteerr.Unauthorized, "expired certificate") // TLS has one alert for both ends.
			}
		})
	}
}

func TestASourceOfOnesOwnReplacesSecrets(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	data := map[string]map[string][]byte{}
	for _, secret := range f.Secrets() {
		data[secret.Name] = secret.Data
	}
	f.pool = newPool(t, nil, logr.Discard(), func(o *etcdpool.Options) {
		o.Profile.Route = etcdpool.PortForward{Selector: f.Selector()}
		o.Credentials = kubeconfig.SourceFunc(func(_ context.Context, req kubeconfig.Request) (map[string][]byte, error) {
			if req.Cluster != f.Key || data[req.Secret.Name] == nil {
				return nil, kubeconfig.ErrNotFound
			}
			return data[req.Secret.Name], nil
		})
	})
	testutil.NoError(t, readAPI(t.Context(), f.live()))
	testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
	wantReason(t, errOf(f.pool.LiveClient(t.Context(), types.NamespacedName{Name: "unknown"})), remoteerr.CredentialsMissing)
}

func TestInClusterBypassesTheKubeconfigsAddress(t *testing.T) {
	service := testutil.NewTestRelay(t, testutil.SharedAPIServer(t).Addr())
	host, port, _ := net.SplitHostPort(service.Addr())
	t.Setenv("KUBERNETES_SERVICE_HOST", host)
	t.Setenv("KUBERNETES_SERVICE_PORT", port)
	inCluster := func(o *etcdpool.Options) { o.Profile.InCluster = true }
	f := newFixture(t, members(1), inCluster)
	k := f.Kubeconfig()
	k.ProxyURL, k.TLSServerName = "http://"+testutil.ClosedAddr(t), "balancer.test"
	f.secrets.Set(f.kubeconfig(k))

	testutil.NoError(t, readAPI(t.Context(), f.live()))
	testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
	wantEqual(t, "connections to the kubeconfig's address", f.Relay().Accepted(), 0)
	wantEqual(t, "RESTConfig's host", testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).Host, service.URL())

	k.CA = newCA().CertPEM
	untrusting := newPool(t, testutil.NewSecretStore(f.kubeconfig(k)), logr.Discard(), inCluster)
	wantReason(t, errOf(untrusting.LiveClient(t.Context(), f.Key)), remoteerr.Untrusted)

	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	book := &profileBook{}
	book.set(f.Key, etcdpool.Profile{InCluster: true})
	outside := newPool(t, f.secrets, logr.Discard(), book.use)
	wantReason(t, errOf(outside.LiveClient(t.Context(), f.Key)), remoteerr.CredentialsInvalid, "not in a pod")
}
