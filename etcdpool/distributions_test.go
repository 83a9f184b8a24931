package etcdpool_test

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// profileBook is a ProfileFor hook whose answers a test can change.
type profileBook struct{ profiles sync.Map }

func (b *profileBook) set(cluster types.NamespacedName, p etcdpool.Profile) {
	b.profiles.Store(cluster, p)
}

func (b *profileBook) use(o *etcdpool.Options) {
	o.ProfileFor = func(_ context.Context, cluster types.NamespacedName) (etcdpool.Profile, error) {
		p, _ := b.profiles.Load(cluster)
		return p.(etcdpool.Profile), nil
	}
}

func opaqueSecret(namespace, name string, data map[string][]byte) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Data: data}
}

// resolving stands in for DNS: it knows one address, which is the member's.
func resolving(address string, m *testutil.Member) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, asked string) (net.Conn, error) {
		if asked != address {
			return nil, fmt.Errorf("asked for %s, not %s", asked, address)
		}
		return new(net.Dialer).DialContext(ctx, network, m.Relay.Addr())
	}
}

// addProxyPod returns the name of a new pod like those of k3s's DaemonSet.
func addProxyPod(t *testing.T, n *testutil.Node) string {
	t.Helper()
	name := "etcd-proxy-" + rand.String(5)
	testutil.NoError(t, n.CreatePod(t.Context(), name, map[string]string{"app": "etcd-proxy"}))
	return name
}

type distribution struct {
	name string
	etcd testutil.EtcdOptions
	// host is the name by which a direct route knows the member. The member's
	// certificate has no other.
	host                 string
	staticPod, proxyPod  bool
	noAPI, noEtcdSecrets bool
	// install returns what the distribution writes, and the profile that reads it.
	install func(c *testutil.Cluster, ca *testutil.CA, pair *testutil.KeyPair) (etcdpool.Profile, []*corev1.Secret)
}

func distributions() []distribution {
	type (
		cluster = *testutil.Cluster
		ca      = *testutil.CA
		pair    = *testutil.KeyPair
		secrets = []*corev1.Secret
		data    = map[string][]byte
	)
	supplied := func(c cluster, ca ca, p pair) secrets {
		return secrets{testutil.TLSSecret(c.Key, "etcd", ca.CertPEM, nil), testutil.TLSSecret(c.Key, "apiserver-etcd-client", p.CertPEM, p.KeyPEM)}
	}
	rsaCA := testutil.Must(testutil.NewCA(testutil.CertOptions{RSA: true}))
	return []distribution{
		{name: "k3s", proxyPod: true, etcd: testutil.EtcdOptions{NameSuffix: "-5d41402a", ServerNames: []string{"elsewhere"}},
			install: func(c cluster, _ ca, _ pair) (etcdpool.Profile, secrets) { return etcdpool.K3s(), c.Secrets() }},
		{name: "kamaji", host: "etcd-0.etcd.kamaji-system.svc", install: func(c cluster, ca ca, p pair) (etcdpool.Profile, secrets) {
			const ns = "kamaji-system"
			return kamajiProfile([]string{"etcd-0.etcd.kamaji-system.svc:2379"},
					secretKey(ns, "etcd-certs", "ca.crt"), secretKey(ns, "root-client-certs", "tls.crt"), secretKey(ns, "root-client-certs", "tls.key")),
				secrets{
					opaqueSecret("fleet", "kamaji-admin-kubeconfig", data{"admin.conf": c.Kubeconfig().Bytes()}),
					opaqueSecret(ns, "etcd-certs", data{"ca.crt": ca.CertPEM, "ca.key": ca.KeyPEM}),
					opaqueSecret(ns, "root-client-certs", data{"tls.crt": p.CertPEM, "tls.key": p.KeyPEM}),
				}
		}},
		{name: "kamaji-inline", host: "store", install: func(c cluster, ca ca, p pair) (etcdpool.Profile, secrets) {
			return kamajiProfile([]string{"store:2379"}, kubeconfig.Item{Data: ca.CertPEM}, kubeconfig.Item{Data: p.CertPEM}, kubeconfig.Item{Data: p.KeyPEM}),
				secrets{opaqueSecret("fleet", "kamaji-inline-admin-kubeconfig", data{"admin.conf": c.Kubeconfig().Bytes()})}
		}},
		{name: "k0smotron", host: "kmc-k0smotron-etcd.fleet.svc",
			install: func(c cluster, _ ca, _ pair) (etcdpool.Profile, secrets) { return k0smotronProfile(c.Key), c.Secrets() }},
		{name: "etcdadm", noAPI: true, install: func(c cluster, ca ca, p pair) (etcdpool.Profile, secrets) {
			return etcdadmProfile(c.Etcd.Endpoints()...), supplied(c, ca, p)
		}},
		{name: "druid", host: "druid-client.fleet.svc", noAPI: true, install: func(c cluster, ca ca, p pair) (etcdpool.Profile, secrets) {
			return druidProfile(c.Key, "ca-etcd", "bundle.crt", "etcd-client"), secrets{
				opaqueSecret("fleet", "ca-etcd", data{"bundle.crt": testutil.Bundle(newCA(), ca)}),
				opaqueSecret("fleet", "etcd-client", data{"tls.crt": p.CertPEM, "tls.key": p.KeyPEM}),
			}
		}},
		{name: "cert-manager", noAPI: true, install: func(c cluster, ca ca, p pair) (etcdpool.Profile, secrets) {
			return certManagerProfile("etcd-client-tls", c.Etcd.Member(0).Relay.Addr()),
				secrets{opaqueSecret("fleet", "etcd-client-tls", data{"ca.crt": ca.CertPEM, "tls.crt": p.CertPEM, "tls.key": p.KeyPEM})}
		}},
		{name: "kubeadm", staticPod: true, etcd: testutil.EtcdOptions{CA: rsaCA, ServerNames: []string{"elsewhere"}},
			install: func(c cluster, _ ca, _ pair) (etcdpool.Profile, secrets) { return etcdpool.Kubeadm(), c.Secrets() }},
		{name: "kubeadm-supplied", staticPod: true, install: func(c cluster, ca ca, p pair) (etcdpool.Profile, secrets) {
			return etcdpool.Kubeadm(), append(supplied(c, ca, p), c.KubeconfigSecret())
		}},
		{name: "rke2", staticPod: true, etcd: testutil.EtcdOptions{NameSuffix: "-7c211433", ServerNames: []string{"localhost"}},
			install: func(c cluster, _ ca, _ pair) (etcdpool.Profile, secrets) {
				peer := newCA()
				return etcdpool.RKE2(), append(c.Secrets(), testutil.TLSSecret(c.Key, "peer-etcd", peer.CertPEM, peer.KeyPEM))
			}},
		{name: "rke2-no-secret", staticPod: true, noEtcdSecrets: true,
			install: func(c cluster, _ ca, _ pair) (etcdpool.Profile, secrets) {
				return etcdpool.RKE2(), secrets{c.KubeconfigSecret()}
			}},
	}
}

// It is not parallel: the presets' own selectors would find other tests' pods.
func TestOnePoolServesEveryDistribution(t *testing.T) {
	store, book := testutil.NewSecretStore(), &profileBook{}
	pool := newPool(t, store, logr.Discard(), book.use)
	fleet := map[string]func(*testing.T){}
	for _, d := range distributions() {
		// Static pods look alike, so those clusters take turns. The rest stay.
		owner := t
		t.Run(d.name, func(t *testing.T) {
			if d.staticPod {
				owner = t
			}
			if d.host != "" {
				d.etcd.ServerNames = []string{d.host}
			}
			c := testutil.NewTestCluster(owner, testutil.ClusterOptions{Key: types.NamespacedName{Namespace: "fleet", Name: d.name}, Etcd: d.etcd})
			owner.Cleanup(func() { pool.Forget(c.Key) })
			node := c.Node(0)
			if !d.staticPod {
				testutil.NoError(t, node.DeletePod(t.Context(), node.Pod))
			}
			if d.proxyPod {
				addProxyPod(t, node)
			}
			profile, secrets := d.install(c, c.Etcd.CA(), testutil.Must(c.Etcd.CA().Client("supplied")))
			if d.host != "" {
				route := profile.Route.(etcdpool.Direct)
				route.Dial = resolving(d.host+":2379", node.Member)
				profile.Route = route
			}
			store.Set(secrets...)
			book.set(c.Key, profile)
			d.check(t, pool, c)
			if !d.staticPod {
				fleet[d.name] = func(t *testing.T) { d.check(t, pool, c) }
			}
		})
	}
	for name, check := range fleet {
		t.Run(name+" beside the others", check)
	}
}

func (d distribution) check(t *testing.T, pool *etcdpool.Pool, c *testutil.Cluster) {
	ctx := t.Context()
	if etcd, err := pool.Etcd(ctx, c.Key); d.noEtcdSecrets {
		wantReason(t, err, remoteerr.CredentialsMissing, "Secret fleet/"+d.name+"-etcd")
	} else {
		testutil.NoError(t, err)
		testutil.NoError(t, errOf(etcd.Put(ctx, "key", t.Name())))
		wantEqual(t, "what etcd holds", string(testutil.Must(c.Etcd.Admin().Get(ctx, "key")).Kvs[0].Value), t.Name())

		nodes := testutil.Must(pool.EtcdNodes(ctx, c.Key))
		wantEqual(t, "nodes", len(nodes), 1)
		if d.staticPod || d.proxyPod {
			wantEqual(t, "node", nodes[0], c.Node(0).Name)
		}
		member := testutil.Must(pool.EtcdMember(ctx, c.Key, nodes[0]))
		wantEqual(t, "member", testutil.Must(member.Status(ctx, "")).Header.MemberId, c.Node(0).Member.ID())
	}
	if live, err := pool.LiveClient(ctx, c.Key); d.noAPI {
		wantReason(t, err, remoteerr.NotManaged, "no kubeconfig")
	} else {
		testutil.NoError(t, err)
		testutil.NoError(t, readAPI(ctx, live))
	}
	wantEqual(t, "state", pool.Status(c.Key).State, etcdpool.StateConnected)
}

func TestEachRouteVerifiesWhatItPromises(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{ServerNames: []string{"etcd.test"}}})
	tunnel := func(route etcdpool.Route, name string) etcdpool.Route {
		forward := route.(etcdpool.PortForward)
		if forward.Selector = c.Selector(); name != "" {
			forward.ServerName = name
		}
		return forward
	}
	direct := func(address, name string) etcdpool.Route {
		route := directTo(address)
		route.ServerName, route.Dial = name, resolving(address, c.Node(0).Member)
		return route
	}
	for name, tc := range map[string]struct {
		route   etcdpool.Route
		refusal string
	}{
		"tunnel, no name":          {tunnel(etcdpool.PortForward{}, ""), ""},
		"tunnel, right name":       {tunnel(etcdpool.PortForward{}, "etcd.test"), ""},
		"RKE2 insists on its name": {tunnel(etcdpool.RKE2().Route, ""), "not localhost"},
		"direct, right host":       {direct("etcd.test:2379", ""), ""},
		"direct, wrong host":       {direct("other.test:2379", ""), "not other.test"},
		"direct, unlisted IP":      {directTo(c.Etcd.Endpoints()...), "127.0.0.1"},
		"direct, name overridden":  {direct("other.test:2379", "etcd.test"), ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := testutil.NewSecretStore(c.Secrets()...)
			connect := func() error {
				pool := newPool(t, store, logr.Discard(), func(o *etcdpool.Options) { o.Profile.Route = tc.route })
				defer pool.Close()
				return errOf(pool.Etcd(t.Context(), c.Key))
			}
			if tc.refusal != "" {
				wantReason(t, connect(), remoteerr.Untrusted, tc.refusal)
				return
			}
			testutil.NoError(t, connect())
			if _, ok := tc.route.(etcdpool.Direct); ok {
				wantEqual(t, "reads of the kubeconfig", store.Reads(c.KubeconfigSecret().Name), 0)
			}
			stranger := newCA()
			store.Set(testutil.TLSSecret(c.Key, "etcd", stranger.CertPEM, stranger.KeyPEM))
			wantReason(t, connect(), remoteerr.Untrusted, "unknown authority")
		})
	}
}

func TestAKeptClientFollowsAReplacedProxyPod(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, members(1))
	node := c.Node(0)
	pool := newPool(t, testutil.NewSecretStore(c.Secrets()...), logr.Discard(), func(o *etcdpool.Options) {
		o.Profile = etcdpool.K3s()
		o.Profile.Route = etcdpool.PortForward{Selector: "app=etcd-proxy," + c.NodeSelector()}
	})
	pod := addProxyPod(t, node)
	member := testutil.Must(pool.EtcdMember(t.Context(), c.Key, node.Name))
	for range 2 {
		testutil.NoError(t, node.DeletePod(t.Context(), pod))
		node.Kubelet.Relay.Cut()
		testutil.Eventually(t, "calls fail", func() error { return hasReason(readEtcd(t.Context(), member), remoteerr.TunnelFailed) })
		pod = addProxyPod(t, node)
		testutil.Eventually(t, "calls work", func() error { return readEtcd(t.Context(), member) })
		if c.API.Count(testutil.Request{User: c.User, Resource: "pods/portforward", URI: pod}) == 0 {
			t.Fatalf("no tunnel to %s", pod)
		}
	}
}
