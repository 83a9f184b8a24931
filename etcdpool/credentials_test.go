package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func fronted(n int) testutil.ClusterOptions {
	cluster := members(n)
	cluster.Front = true
	return cluster
}

func (f *fixture) expiry(credential string) time.Time {
	expiries := f.status().Expiries
	if i := slices.IndexFunc(expiries, func(e kubeconfig.Expiry) bool { return e.Credential == credential }); i >= 0 {
		return expiries[i].NotAfter
	}
	return time.Time{}
}

func TestA401SetsOffOneSharedRead(t *testing.T) {
	t.Parallel()
	f := newFixture(t, fronted(0), noTrials)
	old := f.TokenKubeconfig()
	f.secrets.Set(f.kubeconfig(old))
	live := f.live()
	testutil.NoError(t, errors.Join(readAPI(t.Context(), live), live.List(t.Context(), &corev1.ConfigMapList{})))

	f.secrets.Set(f.kubeconfig(f.TokenKubeconfig()))
	f.API.RevokeToken(old.Token)
	var wg sync.WaitGroup
	for i := range 20 {
		wg.Go(func() {
			if err := live.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: fmt.Sprint(f.ID, "-", i)}}); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	// One may be under way when a late 401 asks for the next.
	if reads := f.secrets.Reads() - 1; reads < 1 || reads > 2 {
		t.Errorf("the Secret was read %d times", reads)
	}
}

func TestAnExpiringClientCertificate(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	k := f.Kubeconfig()
	k.Client = testutil.Must(f.API.CA.Issue(testutil.CertOptions{CommonName: f.User, Organizations: []string{testutil.MastersGroup}, Lifetime: 4 * time.Second}))
	f.secrets.Set(f.kubeconfig(k))
	live := f.live()
	wantEqual(t, "expiry", f.expiry("api-client-certificate").Equal(k.Client.Cert.NotAfter), true)

	testutil.Eventually(t, "the rejection", func() error {
		return hasReason(readAPI(t.Context(), live), remoteerr.Unauthorized, "-kubeconfig")
	})
	testutil.Eventually(t, "the cause", func() error { return hasReason(f.status().RefreshErr, remoteerr.CredentialsInvalid, "expired") })
	testutil.Eventually(t, "word of the re-read", func() error { return hasReason(f.status().Err, remoteerr.Unauthorized, "nothing newer") })

	f.secrets.Set(f.KubeconfigSecret())
	f.awaitState(etcdpool.StateConnected)
	f.Relay().Cut()
	testutil.NoError(t, readAPI(t.Context(), live))
	wantEqual(t, "expiry", f.expiry("api-client-certificate").Equal(f.Kubeconfig().Client.Cert.NotAfter), true)
}

func TestAMintedCertificateIsRenewedBeforeItExpires(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), func(o *etcdpool.Options) { o.Profile.Certificate.Lifetime = 4 * time.Second })
	etcd := f.etcd()
	first, stop := f.expiry("etcd-client-certificate"), f.load(etcd)
	testutil.EventuallyEqual(t, "the first certificate to expire", func() bool { return time.Now().After(first.Add(time.Second)) }, true)
	stop()
	f.Node(0).Member.Relay.Cut()
	testutil.NoError(t, readEtcd(t.Context(), etcd))
	wantEqual(t, "renewed", f.expiry("etcd-client-certificate").After(first), true)
}

func TestAStaleCAIsNamedAndNeverTrusted(t *testing.T) {
	t.Parallel()
	f := newFixture(t, fronted(0))
	live, ca := f.live(), newCA()
	testutil.NoError(t, f.Front.SetCAs(ca, f.API.CA))
	f.Relay().Cut()
	f.awaitState(etcdpool.StateDown)
	wantReason(t, readAPI(t.Context(), live), remoteerr.Untrusted, f.KubeconfigSecret().Name)

	k := f.Kubeconfig()
	k.CA = ca.CertPEM
	f.secrets.Set(f.kubeconfig(k))
	f.awaitState(etcdpool.StateConnected)
	testutil.NoError(t, readAPI(t.Context(), live))
}

func TestEtcdIsRecreatedUnderTheSameKey(t *testing.T) {
	t.Parallel()
	for name, ca := range map[string]*testutil.CA{"with a new CA": newCA(), "with the same CA": nil} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(3))
			f.allMembers()
			etcd := f.etcd()
			before := testutil.Must(etcd.Put(t.Context(), "key", "value")).Header.ClusterId
			events := etcd.Watch(t.Context(), "other")
			testutil.NoError(t, f.Etcd.Replace(t.Context(), ca))
			f.secrets.Set(f.EtcdSecret())

			last := <-events
			wantReason(t, last.Err(), remoteerr.Closed, "replaced")
			got, err := etcd.Get(t.Context(), "key")
			testutil.NoError(t, err)
			if got.Count != 0 || got.Header.ClusterId == before {
				t.Errorf("the old cluster answered: %v", got)
			}
			events = etcd.Watch(t.Context(), "other")
			testutil.NoError(t, errOf(etcd.Put(t.Context(), "other", "value")))
			wantEqual(t, "events on a new watch", len((<-events).Events), 1)
		})
	}
}

func TestADeletedSecretClosesWhatDependsOnIt(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		secret   func(*testutil.Cluster) *corev1.Secret
		apiWorks bool
	}{
		"kubeconfig": {(*testutil.Cluster).KubeconfigSecret, false},
		"etcd CA":    {(*testutil.Cluster).EtcdSecret, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1), noTrials)
			live, etcd, secret := f.live(), f.etcd(), tc.secret(f.Cluster)
			tunnel := testutil.Must(f.pool.DialPod(t.Context(), f.Key, f.pod(0), testutil.EtcdPort))
			defer tunnel.Close()
			if tc.apiWorks {
				testutil.NoError(t, tunnel.Close())
			}
			f.secrets.Delete(secret)
			f.pool.SecretChanged(types.NamespacedName{Namespace: secret.Namespace, Name: secret.Name})
			testutil.EventuallyEqual(t, "tunnels", f.Node(0).Member.Relay.Open, 0)
			wantReason(t, readEtcd(t.Context(), etcd), remoteerr.CredentialsMissing, secret.Name)
			if err := readAPI(t.Context(), live); tc.apiWorks {
				testutil.NoError(t, err)
			} else {
				wantReason(t, err, remoteerr.CredentialsMissing, secret.Name)
				testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
			}

			f.publish(secret)
			f.awaitMemberState(0, etcdpool.StateConnected)
			testutil.NoError(t, errors.Join(readAPI(t.Context(), live), readEtcd(t.Context(), etcd)))
		})
	}
}

func TestANewClusterConnectsWhenItsSecretsArrive(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), noTrials)
	f.secrets.Delete(f.Secrets()...)
	wantReason(t, errOf(f.pool.Etcd(t.Context(), f.Key)), remoteerr.CredentialsMissing)
	await := func(reason remoteerr.Reason, says string) {
		t.Helper()
		testutil.Eventually(t, says, func() error { return hasReason(errOf(f.pool.Etcd(t.Context(), f.Key)), reason, says) })
	}
	f.publish(f.KubeconfigSecret())
	await(remoteerr.CredentialsMissing, "-etcd")
	f.publish(testutil.TLSSecret(f.Key, "etcd", []byte("not PEM"), nil))
	await(remoteerr.CredentialsInvalid, "tls.crt")
	f.publish(testutil.TLSSecret(f.Key, "etcd", f.Etcd.CA().CertPEM, newCA().KeyPEM))
	await(remoteerr.CredentialsInvalid, "tls.key")
	f.publish(f.EtcdSecret())
	testutil.Eventually(t, "etcd", func() error { return errOf(f.pool.Etcd(t.Context(), f.Key)) })
}

func TestACacheIsNotTakenAtItsWord(t *testing.T) {
	t.Parallel()
	for name, stale := range map[string]func(*fixture) []*corev1.Secret{
		"it lacks the Secret": func(*fixture) []*corev1.Secret { return nil },
		"it lacks the key": func(f *fixture) []*corev1.Secret {
			secret := f.KubeconfigSecret()
			secret.Data = map[string][]byte{"other": {1}}
			return []*corev1.Secret{secret}
		},
		"it has an old address": func(f *fixture) []*corev1.Secret {
			k := f.Kubeconfig()
			k.Server = "https://" + testutil.ClosedAddr(f.t)
			return []*corev1.Secret{f.kubeconfig(k)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, cached := newFixture(t, members(0)), testutil.NewSecretStore()
			cached.Set(stale(f)...)
			pool := newPool(t, nil, logr.Discard(), noTrials, func(o *etcdpool.Options) {
				o.Credentials = kubeconfig.Secrets{Reader: f.secrets, Cached: cached}
			})
			testutil.NoError(t, errOf(pool.LiveClient(t.Context(), f.Key)))
			wantEqual(t, "cached reads", cached.Reads(), 1)
		})
	}
}

func TestThePeriodicReadFindsAChangeThatNothingAnnounced(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0), func(o *etcdpool.Options) { o.RefreshInterval = 300 * time.Millisecond })
	f.live()
	old := f.Relay()
	testutil.Must(f.MoveEndpoint())
	f.secrets.Set(f.KubeconfigSecret())
	testutil.EventuallyEqual(t, "the host", func() string { return testutil.Must(f.pool.RESTConfig(t.Context(), f.Key)).Host }, f.Relay().URL())
	testutil.EventuallyEqual(t, "old sockets", old.Open, 0)
}

func TestAFailingFleetCannotFloodTheManagementCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const clusters, qps, period = 500, 2, 2 * time.Minute
		var reads atomic.Int64
		pool := newPool(t, nil, logr.Discard(), func(o *etcdpool.Options) {
			o.RefreshQPS, o.Breaker = qps, breaker.Options{}
			o.Credentials = kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
				reads.Add(1)
				return nil, kubeconfig.ErrNotFound
			})
		})
		for second := range int(period.Seconds()) {
			for i := second % 5; i < clusters; i += 5 {
				wantReason(t, errOf(pool.LiveClient(t.Context(), types.NamespacedName{Name: fmt.Sprint(i)})), remoteerr.CredentialsMissing)
			}
			time.Sleep(time.Second)
		}
		// Each cluster's first read, and two allowances with their bursts.
		if got, limit := reads.Load(), int64(clusters+2*qps*(period.Seconds()+2)); got > limit || got < clusters+qps*int64(period.Seconds()) {
			t.Errorf("%d reads, want re-reads at %d a second or more, and at most %d in all", got, qps, limit)
		}
	})
}

func TestALaggingCacheCannotRollCredentialsBack(t *testing.T) {
	t.Parallel()
	cached := testutil.NewSecretStore()
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		o.Credentials = kubeconfig.Secrets{Reader: o.Credentials.(kubeconfig.Secrets).Reader, Cached: cached}
	})
	cached.Set(f.Secrets()...)
	f.live()
	old := f.Relay()
	testutil.Must(f.MoveEndpoint())
	f.publish(f.KubeconfigSecret())
	testutil.EventuallyEqual(t, "old sockets", old.Open, 0)
	f.etcd()
	wantEqual(t, "cached reads", cached.Reads(), 1)
	wantEqual(t, "dials of the old address", old.Accepted(), 1)
}

func TestAGateThatHasOpenedLeavesNoTrace(t *testing.T) {
	t.Parallel()
	var open atomic.Bool
	f := newFixture(t, members(1), func(o *etcdpool.Options) {
		profile := o.Profile
		o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			if !open.Load() {
				return profile, remoteerr.New(remoteerr.APIServer, remoteerr.NotReady, errors.New("provisioning"))
			}
			return profile, nil
		}
	})
	wantReason(t, errOf(f.pool.LiveClient(t.Context(), f.Key)), remoteerr.NotReady)
	f.awaitState(etcdpool.StateNotReady)
	wantEqual(t, "failures, reads and dials", f.status().Failures+f.secrets.Reads()+f.Relay().Accepted(), 0)
	open.Store(true)
	f.awaitState(etcdpool.StateConnected)
	testutil.NoError(t, errors.Join(f.status().EtcdErr, errOf(f.pool.Etcd(t.Context(), f.Key))))
}

func TestAGatewayCannotEchoTheTokenIntoAnError(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	k := f.TokenKubeconfig()
	f.secrets.Set(f.kubeconfig(k))
	f.serve(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Audit-Id", "1")
		if r.URL.Path == "/api/v1/nodes" {
			http.Error(w, r.Header.Get("Authorization"), http.StatusInternalServerError)
		}
	})
	_, err := testutil.Must(f.pool.Clientset(t.Context(), f.Key)).CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	if err == nil || !strings.Contains(err.Error(), "Bearer [redacted]") {
		t.Errorf("got %v", err)
	}
}
