package etcdpool_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// load makes calls, mutations among them, on clients that it gets once. The
// function that it returns stops it, and fails the test if any call failed.
func (f *fixture) load(pinned ...*etcdpool.EtcdClient) (stop func()) {
	ctx, live, etcd := context.WithoutCancel(f.t.Context()), f.live(), f.etcd()
	note := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: f.ID}}
	testutil.NoError(f.t, live.Create(ctx, note))
	calls := []func() error{
		func() error { return readAPI(ctx, live) },
		func() error { return live.Update(ctx, note) },
		func() error { return errOf(etcd.Put(ctx, "key", "value")) },
	}
	for _, member := range pinned {
		calls = append(calls, func() error { return readEtcd(ctx, member) })
	}
	var wg sync.WaitGroup
	var stopped atomic.Bool
	for _, call := range calls {
		wg.Go(func() {
			for last := false; !last; time.Sleep(20 * time.Millisecond) {
				last = stopped.Load()
				if err := call(); err != nil {
					f.t.Errorf("a call failed: %v", err)
					return
				}
			}
		})
	}
	stop = func() {
		stopped.Store(true)
		wg.Wait()
	}
	f.t.Cleanup(stop)
	return stop
}

// rotation holds what a test's Secrets say now.
type rotation struct {
	*fixture
	config  testutil.Kubeconfig
	bundle  []byte            // of etcd
	pair    *testutil.KeyPair // supplied; nil to mint
	relays  [2]*testutil.Relay
	proxies [2]*testutil.Proxy
	serving *testutil.CA // that the API server uses next
}

func (r *rotation) publishAll() {
	secrets := []*corev1.Secret{r.kubeconfig(r.config), testutil.TLSSecret(r.Key, "etcd", r.bundle, r.Etcd.CA().KeyPEM)}
	if r.pair != nil {
		secrets[1] = testutil.TLSSecret(r.Key, "etcd", r.bundle, nil)
		secrets = append(secrets, testutil.TLSSecret(r.Key, "apiserver-etcd-client", r.pair.CertPEM, r.pair.KeyPEM))
	}
	r.publish(secrets...)
}

// inUse waits until the pool uses what was published last.
func (r *rotation) inUse(tunnels int) {
	testutil.Eventually(r.t, "the rotation", func() error {
		config, err := r.pool.RESTConfig(r.t.Context(), r.Key)
		want := r.config.RESTConfig()
		switch {
		case err != nil:
			return err
		case config.Host != want.Host, config.BearerToken != want.BearerToken,
			!slices.Equal(config.CertData, want.CertData), !bytes.Contains(config.CAData, r.serving.CertPEM):
			return errors.New("the old kubeconfig is in use")
		case r.Node(0).Member.Relay.Accepted() < tunnels || r.Node(0).Member.Relay.Open() != 1:
			return errors.New("the old tunnel is in use")
		}
		return nil
	})
}

func (r *rotation) sockets() int { return r.relays[0].Open() + r.relays[1].Open() }

type rotate = func(r *rotation, i int)

func rotateToken(r *rotation, _ int) {
	r.config.Client, r.config.Token = nil, r.TokenKubeconfig().Token
}

func rotateClientCertificate(r *rotation, _ int) {
	r.config.Client = testutil.Must(r.API.CA.Client(r.User, testutil.MastersGroup))
}

// rotateAPICA has the server change CA while the kubeconfig trusts both.
func rotateAPICA(r *rotation, _ int) {
	testutil.NoError(r.t, r.Front.SetCAs(r.serving, r.API.CA))
	previous := r.serving
	r.serving = newCA()
	r.config.CA = testutil.Bundle(previous, r.serving)
}

func rotateAddress(r *rotation, i int) { r.config.Server = r.relays[i%2].URL() }
func rotateProxy(r *rotation, i int)   { r.config.ProxyURL = r.proxies[i%2].URL() }
func rotateEtcdCA(r *rotation, _ int)  { r.bundle = testutil.Bundle(newCA(), r.Etcd.CA()) }

func rotateEtcdPair(r *rotation, i int) {
	r.pair = testutil.Must(r.Etcd.CA().Client("client-" + strconv.Itoa(i)))
}

func TestRotationsUnderLoadFailNoCallAndLeaveNothing(t *testing.T) {
	const rotationsPerPart = 15 // Over 100 for all together.
	for name, tc := range map[string]struct {
		parts      []rotate
		newTunnels bool
	}{
		"token":              {[]rotate{rotateToken}, false},
		"client certificate": {[]rotate{rotateClientCertificate}, false},
		"API CA":             {[]rotate{rotateAPICA}, false},
		"address":            {[]rotate{rotateAddress}, true},
		"proxy":              {[]rotate{rotateProxy}, true},
		"etcd CA":            {[]rotate{rotateEtcdCA}, true},
		"etcd pair":          {[]rotate{rotateEtcdPair}, true},
		"all together":       {[]rotate{rotateToken, rotateClientCertificate, rotateAPICA, rotateAddress, rotateProxy, rotateEtcdCA, rotateEtcdPair}, true},
	} {
		t.Run(name, func(t *testing.T) {
			cluster := members(1)
			cluster.Front = true
			f := newFixture(t, cluster)
			r := &rotation{fixture: f, config: f.Kubeconfig(), bundle: f.Etcd.CA().CertPEM, serving: f.API.CA}
			r.relays[0] = f.Relay()
			r.relays[1] = testutil.Must(f.MoveEndpoint())
			r.proxies = [2]*testutil.Proxy{testutil.NewTestProxy(t), testutil.NewTestProxy(t)}
			step := func(i int) {
				for _, part := range tc.parts {
					part(r, i)
				}
				r.publishAll()
			}
			step(0)
			member := f.member(0)
			testutil.EventuallyEqual(t, "the watch on pods", func() int { return f.API.Count(testutil.Request{User: f.User, Verb: "watch"}) }, 1)
			goroutines, stop := clientGoroutines(), f.load(member)

			for i := 1; i <= rotationsPerPart*len(tc.parts) && !t.Failed(); i++ {
				tunnels := f.Node(0).Member.Relay.Accepted()
				if step(i); tc.newTunnels {
					tunnels++
				}
				r.inUse(tunnels)
			}
			stop()
			testutil.EventuallyEqual(t, "sockets", r.sockets, 2)
			testutil.Eventually(t, "goroutines to end", goroutines.Check)
			lists := f.API.Count(testutil.Request{User: f.User, Verb: "list", Resource: "pods"})
			wantEqual(t, "there is at most a list of pods for each rotation", lists <= 1+rotationsPerPart*len(tc.parts), true)
			if !tc.newTunnels {
				wantEqual(t, "tunnels", f.Node(0).Member.Relay.Accepted(), 1)
			}
			if name == "token" || name == "etcd CA" || name == "etcd pair" {
				wantEqual(t, "lists of pods", lists, 1)
				wantEqual(t, "watches on pods", f.API.Count(testutil.Request{User: f.User, Verb: "watch"}), 1)
			}
			wantEqual(t, "log lines", len(f.logs.Lines()), 1)
		})
	}
}

func TestIdenticalContentDisturbsNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1))
	f.etcd()
	opened := f.settledSockets()
	for i := range 5 {
		secret := f.KubeconfigSecret()
		secret.Data["value"] = fmt.Appendf(secret.Data["value"], "\n# edit %d\n", i)
		reads := f.secrets.Reads(f.EtcdSecret().Name)
		f.publish(secret)
		testutil.EventuallyEqual(t, "reads", func() int { return f.secrets.Reads(f.EtcdSecret().Name) }, reads+1)
	}
	testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
	wantEqual(t, "connections", f.Relay().Accepted(), opened)
}

func TestACallInFlightFinishesOnTheOldConnection(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(1), func(o *etcdpool.Options) { o.ProbeTimeout = time.Minute })
	live, etcd, old := f.live(), f.etcd(), f.Relay()
	note := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: f.ID}}
	testutil.NoError(t, live.Create(t.Context(), note))
	note.Data = map[string]string{"new": "value"}

	old.Delay(time.Second)
	results := make(chan error)
	go func() { results <- live.Update(t.Context(), note) }()
	go func() { results <- errOf(etcd.Put(t.Context(), "key", "value")) }()
	testutil.EventuallyEqual(t, "the etcd write", func() int64 { return testutil.Must(f.Etcd.Admin().Get(t.Context(), "key")).Count }, 1)
	testutil.EventuallyEqual(t, "the API write", func() int { return f.API.Count(testutil.Request{User: f.User, Verb: "update"}) }, 1)
	old.FreezeExisting() // with both replies on their way

	moved := testutil.Must(f.MoveEndpoint())
	f.publish(f.KubeconfigSecret())
	testutil.EventuallyEqual(t, "new sockets", moved.Open, 2)
	testutil.NoError(t, readAPI(t.Context(), live))
	wantEqual(t, "old sockets", old.Open(), 2)
	old.Heal()
	testutil.NoError(t, errors.Join(<-results, <-results))
	testutil.EventuallyEqual(t, "old sockets", old.Open, 0)
}

func TestTheEtcdCAIsReplacedOneMemberAtATime(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(3))
	f.allMembers()
	old, next := f.Etcd.CA(), newCA()
	restartAll := func(serving *testutil.CA, trusted ...*testutil.CA) {
		for i, n := range f.Nodes() {
			n.Member.SetCAs(serving, trusted...)
			testutil.NoError(t, n.Member.Restart(t.Context()))
			f.leader()
			testutil.NoError(t, readEtcd(t.Context(), f.etcd()))
			testutil.Eventually(t, "the member", func() error { return errOf(f.pool.EtcdMember(t.Context(), f.Key, f.Node(i).Name)) })
		}
	}
	f.publish(testutil.TLSSecret(f.Key, "etcd", testutil.Bundle(next, old), old.KeyPEM))
	restartAll(next, old, next)
	f.publish(testutil.TLSSecret(f.Key, "etcd", testutil.Bundle(next, old), next.KeyPEM))
	restartAll(next, next)
	f.publish(testutil.TLSSecret(f.Key, "etcd", next.CertPEM, next.KeyPEM))
	for i, member := range f.allMembers() {
		f.Node(i).Member.Relay.Cut()
		testutil.NoError(t, readEtcd(t.Context(), member))
	}
}

func TestAnUpdateThatDoesNotWorkIsReportedAndRetried(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		// spoil publishes the update, and returns what makes it work.
		spoil  func(*fixture) (mend func())
		reason remoteerr.Reason
	}{
		"an address where nothing listens yet": {func(f *fixture) func() {
			moved := testutil.Must(f.MoveEndpoint())
			moved.Refuse()
			f.publish(f.KubeconfigSecret())
			return moved.Heal
		}, remoteerr.Refused},
		"a token that is not valid yet": {func(f *fixture) func() {
			k := f.Kubeconfig()
			k.Client, k.Token = nil, "early-"+f.ID
			f.publish(f.kubeconfig(k))
			return func() { f.API.AcceptToken(k.Token, f.User, testutil.MastersGroup) }
		}, remoteerr.Unauthorized},
		"a CA that the server does not use yet": {func(f *fixture) func() {
			k, ca := f.Kubeconfig(), newCA()
			k.CA = ca.CertPEM
			f.publish(f.kubeconfig(k))
			return func() { testutil.NoError(f.t, f.Front.SetCAs(ca, f.API.CA)) }
		}, remoteerr.Untrusted},
		"a wrong path in the address": {func(f *fixture) func() {
			k := f.Kubeconfig()
			k.Server += "/k8s/clusters/typo"
			f.publish(f.kubeconfig(k))
			return func() { f.secrets.Set(f.KubeconfigSecret()) }
		}, remoteerr.Unreachable},
		"a source that is not ready": {func(f *fixture) func() {
			f.secrets.Fail(remoteerr.New(remoteerr.APIServer, remoteerr.NotReady, errors.New("sealed")))
			f.pool.Refresh(f.Key)
			return func() { f.secrets.Fail(nil) }
		}, remoteerr.NotReady},
		"a kubeconfig that does not parse": {func(f *fixture) func() {
			secret := f.KubeconfigSecret()
			secret.Data["value"] = []byte("{")
			f.publish(secret)
			return func() { f.secrets.Set(f.KubeconfigSecret()) }
		}, remoteerr.CredentialsInvalid},
		"a kubeconfig Secret that has lost its key": {func(f *fixture) func() {
			secret := f.KubeconfigSecret()
			secret.Data = map[string][]byte{"other": nil}
			f.publish(secret)
			return func() { f.secrets.Set(f.KubeconfigSecret()) }
		}, remoteerr.CredentialsMissing},
		"another cluster's etcd CA": {func(f *fixture) func() {
			ca := newCA()
			f.publish(testutil.TLSSecret(f.Key, "etcd", ca.CertPEM, ca.KeyPEM))
			return func() { f.secrets.Set(f.EtcdSecret()) }
		}, remoteerr.Untrusted},
		"an etcd key that does not match": {func(f *fixture) func() {
			f.publish(testutil.TLSSecret(f.Key, "etcd", f.Etcd.CA().CertPEM, newCA().KeyPEM))
			return func() { f.secrets.Set(f.EtcdSecret()) }
		}, remoteerr.CredentialsInvalid},
		"an unreachable management cluster": {func(f *fixture) func() {
			f.secrets.Fail(errors.New("the management cluster is down"))
			f.pool.Refresh(f.Key)
			return func() { f.secrets.Fail(nil) }
		}, remoteerr.CredentialsMissing},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster := members(1)
			cluster.Front = true
			f := newFixture(t, cluster)
			stop := f.load(f.member(0))
			mend := tc.spoil(f)
			testutil.Eventually(t, "the report", func() error { return hasReason(f.status().RefreshErr, tc.reason) })
			wantEqual(t, "state", f.status().State, etcdpool.StateConnected)
			testutil.EventuallyEqual(t, "log lines", func() int { return len(f.logs.Lines("Keeping the credentials")) }, 1)
			mend()
			testutil.Eventually(t, "the report to end", func() error { return f.status().RefreshErr })
			stop()
		})
	}
}

func TestOldSocketsDoNotHideThatNeitherAddressWorks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	live, old := f.live(), f.Relay()
	moved := testutil.Must(f.MoveEndpoint())
	old.Refuse()
	moved.Refuse()
	f.publish(f.KubeconfigSecret())
	f.awaitState(etcdpool.StateDown)
	wantReason(t, readAPI(t.Context(), live), remoteerr.Refused, moved.Addr())
	testutil.EventuallyEqual(t, "old sockets", old.Open, 0)
	moved.Heal()
	f.awaitState(etcdpool.StateConnected)
}

func TestWorkingCredentialsOutlastABadUpdate(t *testing.T) {
	t.Parallel()
	badCA := func(f *fixture) *corev1.Secret {
		ca := newCA()
		return testutil.TLSSecret(f.Key, "etcd", ca.CertPEM, ca.KeyPEM)
	}
	for name, tc := range map[string]struct {
		update  func(*fixture) *corev1.Secret
		disturb func(*fixture)
	}{
		"through an outage": {
			func(f *fixture) *corev1.Secret {
				k := f.Kubeconfig()
				k.Server = "https://" + testutil.ClosedAddr(f.t)
				return f.kubeconfig(k)
			},
			func(f *fixture) {
				f.cutOff()
				f.awaitState(etcdpool.StateDown)
				f.Relay().Heal()
			},
		},
		"for a pod that is recreated": {badCA, func(f *fixture) {
			n := f.Node(0)
			testutil.NoError(f.t, n.DeletePod(f.t.Context(), n.Pod))
			testutil.EventuallyEqual(f.t, "tunnels", n.Member.Relay.Open, 0)
			testutil.NoError(f.t, n.CreatePod(f.t.Context(), n.Pod, map[string]string{"component": "etcd"}))
		}},
		"when the kubeconfig goes and comes back": {
			func(f *fixture) *corev1.Secret { return testutil.TLSSecret(f.Key, "etcd", []byte("not PEM"), nil) },
			func(f *fixture) {
				f.secrets.Delete(f.KubeconfigSecret())
				f.pool.Refresh(f.Key)
				f.awaitState(etcdpool.StateDown)
				f.publish(f.KubeconfigSecret())
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1))
			live, etcd := f.live(), f.etcd()
			reported := func() bool { return f.status().RefreshErr != nil }
			f.publish(tc.update(f))
			testutil.EventuallyEqual(t, "the report", reported, true)
			tc.disturb(f)
			testutil.Eventually(t, "calls to work", func() error { return errors.Join(readAPI(t.Context(), live), readEtcd(t.Context(), etcd)) })
			testutil.EventuallyEqual(t, "the report", reported, true)
		})
	}
}
