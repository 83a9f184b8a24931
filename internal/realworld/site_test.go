//go:build real

package realworld

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"
	utilexec "k8s.io/utils/exec"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	testutil.Main(m)
}

// A release is a build of kube-apiserver.
type release struct{ version, binary string }

// releases reads a list such as 1.33.4=/path:1.34.3=/path.
func releases(t *testing.T) (all []release) {
	for entry := range strings.SplitSeq(located(t, "TEST_APISERVERS"), ":") {
		version, binary, _ := strings.Cut(entry, "=")
		all = append(all, release{version, binary})
	}
	return all
}

func lastRelease(t *testing.T) release {
	all := releases(t)
	return all[len(all)-1]
}

// A site is a cluster with an API server of its own, and an operator on each route to it. The
// gateways' backend is the cluster's relay. The site's own methods go past the gateways and the relay.
type site struct {
	*testutil.Cluster
	operators []*operator

	mu   sync.Mutex
	runs map[string]int // how often each command has started, by its name
}

func newSite(t *testing.T, r release, members int, flags ...string) *site {
	api := testutil.NewTestAPIServer(t, testutil.APIServerOptions{Binary: r.binary, Args: flags})
	wantEqual(t, "the API server's version", testutil.Must(api.Client.ServerVersion()).GitVersion, "v"+r.version)
	s := &site{runs: map[string]int{}, Cluster: testutil.NewTestCluster(t, testutil.ClusterOptions{
		APIServer: api, Etcd: testutil.EtcdOptions{Members: members},
	})}
	for _, n := range s.Nodes() {
		n.Kubelet.SetShell(s.shell)
	}
	return s
}

// each runs a subtest for every operator at the same time, so that they share their waits.
func (s *site) each(t *testing.T, test func(*testing.T, *operator)) {
	var running sync.WaitGroup
	for _, o := range s.operators {
		running.Go(func() { t.Run(o.route, func(t *testing.T) { test(t, o) }) })
	}
	running.Wait()
}

// shell runs a command, whose last argument is a name by which its runs are counted.
func (s *site) shell(ctx context.Context, p testutil.Process) (err error) {
	name := p.Args[len(p.Args)-1]
	s.mu.Lock()
	s.runs[name]++
	s.mu.Unlock()
	switch p.Args[0] {
	case "echo":
		_, err = fmt.Fprint(p.Stdout, name)
	case "cat":
		_, err = io.Copy(p.Stdout, p.Stdin)
	case "false":
		err = utilexec.CodeExitError{Err: errors.New("exit"), Code: 3}
	case "hang":
		<-ctx.Done()
	}
	return err
}

func (s *site) runsOf(name string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.runs[name]
}

// The tests' objects are ServiceAccounts, which nothing else creates here, and etcd keys under a prefix.
const keyPrefix = "/realworld/"

func newName() string { return strings.ToLower(rand.Text()) }

func account(name string) *corev1.ServiceAccount {
	return &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name}}
}

func (s *site) accounts() typedcorev1.ServiceAccountInterface {
	return s.API.Client.CoreV1().ServiceAccounts(metav1.NamespaceDefault)
}

func (s *site) addAccount(t *testing.T) (name string) {
	t.Helper()
	name = newName()
	testutil.NoError(t, errOf(s.accounts().Create(t.Context(), account(name), metav1.CreateOptions{})))
	return name
}

func (s *site) addKey(t *testing.T) {
	t.Helper()
	testutil.NoError(t, errOf(s.Etcd.Admin().Put(t.Context(), keyPrefix+newName(), "")))
}

// errOf drops a call's result.
func errOf[T any](_ T, err error) error { return err }

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
