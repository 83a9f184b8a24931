//go:build oldetcd

package compat

import (
	"bytes"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestMain(m *testing.M) { testutil.Main(m) }

func freeAddress(t *testing.T) string {
	listener := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

// startEtcd runs the server that OLD_ETCD names, with mutual TLS. It founds a
// cluster, or joins the one that has the members "name=peer URL".
func startEtcd(t *testing.T, name, peer string, ca *testutil.CA, members ...string) (address string, stop func()) {
	dir, pair := t.TempDir(), testutil.Must(ca.Server())
	file := func(name string, data []byte) string {
		testutil.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	address, state := freeAddress(t), "new"
	if len(members) > 0 {
		state = "existing"
	}
	server := exec.Command(os.Getenv("OLD_ETCD"), "--name", name, "--data-dir", filepath.Join(dir, "data"),
		"--listen-client-urls", "https://"+address, "--advertise-client-urls", "https://"+address,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer,
		"--initial-cluster", strings.Join(append(members, name+"="+peer), ","), "--initial-cluster-state", state,
		"--client-cert-auth", "--trusted-ca-file", file("ca.crt", ca.CertPEM),
		"--cert-file", file("tls.crt", pair.CertPEM), "--key-file", file("tls.key", pair.KeyPEM))
	if err := server.Start(); err != nil {
		t.Fatalf("OLD_ETCD must name an etcd 3.4 server: %v", err)
	}
	stop = func() {
		_ = server.Process.Kill() // It may have been stopped already.
		_ = server.Wait()
	}
	t.Cleanup(stop)
	return address, stop
}

func TestEtcd34ThroughATunnel(t *testing.T) {
	ctx, c := t.Context(), testutil.NewTestCluster(t, testutil.ClusterOptions{})
	node := c.Node(0)
	address, stop := startEtcd(t, node.Name, "http://"+freeAddress(t), c.Etcd.CA())
	node.Kubelet.Route(node.Pod, testutil.EtcdPort, address)
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)}}))
	defer pool.Close()
	admin := etcdadmin.New(pool)

	var report etcdadmin.Report
	testutil.Eventually(t, "a quorum", func() (err error) {
		if report, err = admin.Inspect(ctx, c.Key); err == nil && !report.Quorum {
			err = errors.New("none yet")
		}
		return err
	})
	if m := report.Members[0]; m.Health != etcdadmin.Healthy || m.Node != node.Name || !strings.HasPrefix(m.Version, "3.4.") {
		t.Fatalf("got %+v", m)
	}
	t.Log("etcd", report.Members[0].Version)

	etcd := testutil.Must(pool.Etcd(ctx, c.Key))
	events := etcd.Watch(ctx, "key")
	revision := testutil.Must(etcd.Put(ctx, "key", string(make([]byte, 1<<20)))).Header.Revision
	if got := (<-events).Events[0].Kv.ModRevision; got != revision {
		t.Errorf("watched revision %d, want %d", got, revision)
	}
	session := testutil.Must(concurrency.NewSession(etcd.Client()))
	testutil.NoError(t, errors.Join(concurrency.NewMutex(session, "lock").Lock(ctx), session.Close()))
	testutil.Must(etcd.Defragment(ctx, node.Name))

	var snapshot bytes.Buffer
	if saved := testutil.Must(admin.Snapshot(ctx, c.Key, &snapshot)); saved.Size < 1<<20 {
		t.Errorf("a snapshot of %d bytes", saved.Size)
	}
	learner := testutil.Must(admin.AddLearner(ctx, c.Key, "http://"+freeAddress(t)))
	testutil.NoError(t, admin.Remove(ctx, c.Key, learner))

	stop()
	testutil.EventuallyEqual(t, "the reason", func() remoteerr.Reason {
		_, err := etcd.Get(ctx, "key")
		return remoteerr.Classify(err)
	}, remoteerr.Refused)
}
