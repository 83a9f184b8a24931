package standin_test

import (
	"context"
	"crypto/rsa"
	"crypto/tls"
	"errors"
	"net/http"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var (
	key    = types.NamespacedName{Namespace: "default", Name: "a"}
	primes = sync.OnceValues(func() (standin.Primes, error) { return standin.NewPrimes(2) })
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// start returns a fleet of two.
func start(t *testing.T) (fleet *standin.Fleet, first, second *standin.Cluster) {
	t.Helper()
	fleet = must(standin.Start(standin.Options{Count: 2, Primes: must(primes()), Documents: map[string]standin.Document{
		"/api/v1": {ContentType: runtime.ContentTypeJSON, Body: []byte(`{"groupVersion": "v1", "resources": [{"name": "nodes", "kind": "Node"}]}`)},
	}}))
	t.Cleanup(fleet.Close)
	return fleet, fleet.Clusters[0], fleet.Clusters[1]
}

// secrets are the data of a cluster's Secrets, by name.
type secrets map[string]map[string][]byte

func secretsOf(c *standin.Cluster) secrets {
	return secrets{
		"a-kubeconfig": {"value": c.Credentials.Kubeconfig},
		"a-etcd":       {corev1.TLSCertKey: c.Credentials.EtcdCA, corev1.TLSPrivateKeyKey: c.Credentials.EtcdCAKey},
	}
}

func (s secrets) Read(_ context.Context, req kubeconfig.Request) (map[string][]byte, error) {
	if data, ok := s[req.Secret.Name]; ok {
		return data, nil
	}
	return nil, kubeconfig.ErrNotFound
}

func newPool(t *testing.T, s secrets) *etcdpool.Pool {
	t.Helper()
	pool := must(etcdpool.New(etcdpool.Options{Credentials: s}))
	t.Cleanup(pool.Close)
	return pool
}

func configOf(c *standin.Cluster) *rest.Config {
	return must(clientcmd.RESTConfigFromKubeConfig(c.Credentials.Kubeconfig))
}

func TestPoolGetsTheNodesAndAHealthyPass(t *testing.T) {
	fleet, cluster, other := start(t)
	fleet.SetRTT(5 * time.Millisecond)
	pool := newPool(t, secretsOf(cluster))

	var nodes corev1.NodeList
	if err := must(pool.Client(t.Context(), key)).List(t.Context(), &nodes); err != nil || len(nodes.Items) != standin.Members {
		t.Fatalf("got %d Nodes and the error %v", len(nodes.Items), err)
	}
	report, err := etcdadmin.New(pool).Inspect(t.Context(), key)
	if err != nil || !report.Quorum || !report.Linearizable || len(report.Members) != standin.Members {
		t.Fatalf("got the report %+v and the error %v", report, err)
	}
	for _, m := range report.Members {
		if m.Health != etcdadmin.Healthy {
			t.Errorf("member %s is %s: %v", m.Name, m.Health, m.Cause)
		}
	}
	if used, unused := cluster.Use().Sockets, other.Use().Sockets; used < 1+standin.Members || unused != 0 {
		t.Errorf("the cluster has had %d sockets and the other %d", used, unused)
	}
	if requests := fleet.Requests(); requests["etcd Status"] < standin.Members || requests["list nodes"] != 1 {
		t.Errorf("the requests were %v", requests)
	}
}

func TestEtcdServesReadsAndRefusesWrites(t *testing.T) {
	_, cluster, _ := start(t)
	etcd := must(newPool(t, secretsOf(cluster)).Etcd(t.Context(), key))
	if reply, err := etcd.Txn(t.Context()).Commit(); err != nil || reply.Header.Revision == 0 {
		t.Errorf("an empty transaction got %v and the error %v", reply, err)
	}
	if reply, err := etcd.AlarmList(t.Context()); err != nil || len(reply.Alarms) > 0 {
		t.Errorf("the alarm list is %v, with the error %v", reply, err)
	}
	if _, err := etcd.Put(t.Context(), "key", "value"); err == nil || errors.Is(err, remoteerr.ErrConnection) {
		t.Errorf("a write got the error %v, want a refusal", err)
	}
}

// withUserOf returns a cluster's kubeconfig with another's client certificate.
func withUserOf(cluster, other *standin.Cluster) []byte {
	config := must(clientcmd.Load(cluster.Credentials.Kubeconfig))
	config.AuthInfos = must(clientcmd.Load(other.Credentials.Kubeconfig)).AuthInfos
	return must(clientcmd.Write(*config))
}

func TestAWrongClientCertificateIsRefused(t *testing.T) {
	_, cluster, other := start(t)
	stranger := configOf(other)
	for target, change := range map[remoteerr.Target]func(secrets){
		remoteerr.APIServer: func(s secrets) { s["a-kubeconfig"]["value"] = withUserOf(cluster, other) },
		remoteerr.Etcd: func(s secrets) {
			delete(s["a-etcd"], corev1.TLSPrivateKeyKey)
			s["a-apiserver-etcd-client"] = map[string][]byte{corev1.TLSCertKey: stranger.CertData, corev1.TLSPrivateKeyKey: stranger.KeyData}
		},
	} {
		t.Run(string(target), func(t *testing.T) {
			s := secretsOf(cluster)
			change(s)
			_, err := etcdadmin.New(newPool(t, s)).Inspect(t.Context(), key)
			if failure, ok := remoteerr.Find(err); !ok || failure.Target != target || failure.Reason != remoteerr.Unauthorized {
				t.Errorf("got the error %v, want Unauthorized", err)
			}
		})
	}
}

func TestClustersShareNoIdentityOrKey(t *testing.T) {
	fleet, _, _ := start(t)
	identities, keys := map[types.UID]bool{}, map[string]bool{}
	for _, c := range fleet.Clusters {
		config := configOf(c)
		identities[must(corev1client.NewForConfigOrDie(config).Namespaces().Get(t.Context(), metav1.NamespaceSystem, metav1.GetOptions{})).UID] = true
		for _, cert := range [][]byte{config.CAData, config.CertData, c.Credentials.EtcdCA} {
			if public, ok := must(certutil.ParseCertsPEM(cert))[0].PublicKey.(*rsa.PublicKey); ok && public.N.BitLen() == 2048 {
				keys[public.N.String()] = true
			}
		}
	}
	if len(identities) != 2 || len(keys) != 6 {
		t.Errorf("got %d identities and %d RSA-2048 keys, want 2 and 6", len(identities), len(keys))
	}
}

func TestAWatchListEndsWithABookmark(t *testing.T) {
	_, cluster, _ := start(t)
	for _, mediaType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		config := configOf(cluster)
		config.ContentType = mediaType
		w := must(corev1client.NewForConfigOrDie(config).Nodes().Watch(t.Context(), metav1.ListOptions{SendInitialEvents: new(true), TimeoutSeconds: new(int64(10))}))
		for i := range standin.Members + 1 {
			event, want := <-w.ResultChan(), watch.Added
			if i == standin.Members {
				want = watch.Bookmark
			}
			node, ok := event.Object.(*corev1.Node)
			if !ok || event.Type != want || (node.Annotations[metav1.InitialEventsAnnotationKey] == "true") != (want == watch.Bookmark) {
				t.Fatalf("in %s, event %d is %+v, want %s", mediaType, i, event, want)
			}
		}
		w.Stop()
	}
}

// httpClient resumes TLS sessions if it can.
func httpClient(c *standin.Cluster) (get func(context.Context) (*tls.ConnectionState, error)) {
	config := configOf(c)
	transport := &http.Transport{TLSClientConfig: must(rest.TLSConfigFor(config)), ForceAttemptHTTP2: true}
	transport.TLSClientConfig.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	return func(ctx context.Context) (*tls.ConnectionState, error) {
		resp, err := transport.RoundTrip(must(http.NewRequestWithContext(ctx, http.MethodHead, config.Host, nil)))
		if err != nil {
			return nil, err
		}
		return resp.TLS, resp.Body.Close()
	}
}

func TestTCPTLSAndARequestEachTakeARoundTrip(t *testing.T) {
	const rtt = 100 * time.Millisecond
	fleet, cluster, _ := start(t)
	fleet.SetRTT(rtt)
	get := httpClient(cluster)
	for _, least := range []time.Duration{3 * rtt, rtt} {
		began := time.Now()
		must(get(t.Context()))
		if took := time.Since(began); took < least {
			t.Errorf("a request took %v, want at least %v", took, least)
		}
	}
}

func TestOnlyARestartEndsTLSSessions(t *testing.T) {
	_, cluster, _ := start(t)
	for name, test := range map[string]struct {
		fault   func()
		resumes bool
	}{"cut": {cluster.Cut, true}, "restart": {cluster.Restart, false}} {
		get := httpClient(cluster)
		must(get(t.Context()))
		before := cluster.Use().Sockets
		test.fault()
		state, err := get(t.Context())
		if err != nil { // The request may have been sent before the client saw the cut.
			state = must(get(t.Context()))
		}
		if sockets := cluster.Use().Sockets - before; state.DidResume != test.resumes || sockets != 1 {
			t.Errorf("after a %s: resumed %t, with %d new sockets", name, state.DidResume, sockets)
		}
	}
}

func TestOnlyASilentClusterFailsItsHandshakes(t *testing.T) {
	_, cluster, other := start(t)
	connect := func(c *standin.Cluster, limit time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		_, err := corev1client.NewForConfigOrDie(configOf(c)).Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
		return err
	}
	cluster.Silence()
	if err := connect(cluster, 500*time.Millisecond); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the silent cluster gave the error %v, want a timeout", err)
	}
	if err := connect(other, time.Minute); err != nil || other.Use().Sockets != 1 {
		t.Errorf("the other cluster gave the error %v, with %d sockets", err, other.Use().Sockets)
	}
	cluster.Recover()
	if err := connect(cluster, time.Minute); err != nil {
		t.Errorf("after the silence: %v", err)
	}
}
