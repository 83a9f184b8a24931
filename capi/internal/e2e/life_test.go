//go:build e2e

package e2e

import (
	"context"
	"flag"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

var programs = flag.String("programs", "pool", "how the programs were built: pool, or stock for the control")

// key names the Cluster and its KubeadmControlPlane in testdata.
var key = client.ObjectKey{Namespace: metav1.NamespaceDefault, Name: "workload"}

const roundTrip = 50 * time.Millisecond

// life is one cluster's life. Each stage begins where the last one ended.
type life struct {
	// ctx ends early if a node cannot be made or destroyed.
	ctx        context.Context
	management *management
	provider   *provider
	// relay leads the programs to the cluster. The kubeconfig moves to spare.
	relay, spare *testutil.Relay
	// workload goes to the balancer, past the relays.
	workload    corev1client.CoreV1Interface
	writer      *writer
	figures     figures
	unavailable atomic.Int64 // a time.Duration
}

func TestLife(t *testing.T) {
	if os.Getenv("E2E_DIR") == "" {
		t.Fatal("this test runs inside a network of its own: use make e2e-cluster-api")
	}
	log.SetLogger(logr.Discard()) // The provider reports its failures through fail.
	ctx, fail := context.WithCancelCause(t.Context())
	defer fail(nil)
	l := &life{ctx: ctx, relay: newRelay(t), spare: newRelay(t), management: startManagement(t)}
	l.provider = startProvider(t, l.management, fail)
	defer func() { t.Logf("the %s programs:\n%v", *programs, &l.figures) }()

	began := l.cost(t)
	from, longestPause := began, time.Duration(0)
	for _, stage := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"Create", l.create},
		{"ScaleUp", l.scaleUp},
		{"Upgrade", l.upgrade},
		{"Crash", l.crash},
		{"Move", l.move},
		{"Cut", l.cut},
		{"Delete", l.delete},
	} {
		if !t.Run(stage.name, stage.run) {
			return
		}
		var pause time.Duration
		if l.writer != nil {
			l.await(t, time.Minute, "every acknowledged write is found", l.writer.checkNothingLost)
			pause = l.writer.takeLongestPause()
		}
		to := l.cost(t)
		l.figures.add(stage.name, from, to, pause)
		from, longestPause = to, max(longestPause, pause)
	}
	l.figures.add("All", began, from, longestPause)
}

func newRelay(t *testing.T) *testutil.Relay {
	relay := testutil.NewTestRelay(t, balancer)
	relay.Delay(roundTrip / 2)
	return relay
}

// pointAt changes the server in the cluster's kubeconfig Secret, and returns the new kubeconfig.
func (l *life) pointAt(t *testing.T, relay *testutil.Relay) []byte {
	secret := &corev1.Secret{}
	l.await(t, time.Minute, "there is a kubeconfig", func(ctx context.Context) error {
		return l.management.Get(ctx, client.ObjectKey{Namespace: key.Namespace, Name: key.Name + "-kubeconfig"}, secret)
	})
	before := client.MergeFrom(secret.DeepCopy())
	config := testutil.Must(clientcmd.Load(secret.Data["value"]))
	config.Clusters[key.Name].Server = relay.URL()
	secret.Data["value"] = testutil.Must(clientcmd.Write(*config))
	testutil.NoError(t, l.management.Patch(l.ctx, secret, before))
	return secret.Data["value"]
}

// connect makes the test's own client of the workload cluster.
func (l *life) connect(kubeconfig []byte) {
	config := testutil.Must(clientcmd.RESTConfigFromKubeConfig(kubeconfig))
	// With HTTP/1.1, a request that times out takes its connection with it, so the next may find a better server.
	config.Host, config.NextProtos = "https://"+balancer, []string{"http/1.1"}
	config.Timeout, config.QPS = 10*time.Second, -1
	l.workload = testutil.Must(corev1client.NewForConfig(config))
}

// change merges JSON into the spec of the KubeadmControlPlane.
func (l *life) change(t *testing.T, spec string) {
	kcp := &controlplanev1.KubeadmControlPlane{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}
	testutil.NoError(t, l.management.Patch(l.ctx, kcp, mergePatch(`{"spec": %s}`, spec)))
}
