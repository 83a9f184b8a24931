//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/go-logr/logr/testr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

var key = types.NamespacedName{Namespace: "default", Name: "e2e"}

// operator is a user of the library: a pool, which has not connected yet when
// it is returned, and an Admin.
type operator struct {
	pool    *etcdpool.Pool
	admin   *etcdadmin.Admin
	traffic traffic
}

// newOperator leaves every option at its default, but for those that observe.
func newOperator(t *testing.T, c *cluster, profile etcdpool.Profile) *operator {
	t.Helper()
	o := &operator{}
	pool, err := etcdpool.New(etcdpool.Options{
		Credentials: c.secrets(t), Profile: profile,
		WrapTransport: o.traffic.wrap, Logger: testr.NewWithOptions(t, testr.Options{LogTimestamp: true}),
	})
	must(t, "make a pool", err)
	t.Cleanup(pool.Close)
	o.pool, o.admin = pool, etcdadmin.New(pool)
	return o
}

// withFallback is the profile of an operator that can also reach the members at
// their own addresses.
func withFallback(c *cluster) etcdpool.Profile {
	var direct etcdpool.Direct
	for _, n := range c.nodes {
		direct.Endpoints = append(direct.Endpoints, etcdpool.Endpoint{Node: n.name, Address: n.address + ":2379"})
	}
	return etcdpool.Profile{Route: etcdpool.PortForward{Fallback: &direct}}
}

// secrets serves the cluster's credentials as Cluster API would store them.
func (c *cluster) secrets(t *testing.T) kubeconfig.Source {
	read := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(c.nodes[0].files, name))
		must(t, "read the credentials", err)
		return data
	}
	secrets := map[string]map[string][]byte{
		key.Name + "-kubeconfig": {"value": read("super-admin.conf")},
		key.Name + "-etcd":       {corev1.TLSCertKey: read("pki/etcd/ca.crt"), corev1.TLSPrivateKeyKey: read("pki/etcd/ca.key")},
	}
	return kubeconfig.SourceFunc(func(_ context.Context, req kubeconfig.Request) (map[string][]byte, error) {
		data, ok := secrets[req.Secret.Name]
		if !ok {
			return nil, kubeconfig.ErrNotFound
		}
		return data, nil
	})
}

// awaitHealthy returns the first report that has so many members, all Healthy.
func (o *operator) awaitHealthy(t *testing.T, members int) etcdadmin.Report {
	t.Helper()
	var report etcdadmin.Report
	eventually(t, patience, "every member is Healthy", func(ctx context.Context) (err error) {
		report, err = o.admin.Inspect(ctx, key)
		if err != nil {
			return err
		}
		if len(report.Members) != members || !report.Linearizable {
			return fmt.Errorf("the report has %d members, and Linearizable is %t", len(report.Members), report.Linearizable)
		}
		for _, m := range report.Members {
			if m.Health != etcdadmin.Healthy {
				return fmt.Errorf("%s is %v: %w", m.Name, m.Health, m.Cause)
			}
		}
		return nil
	})
	return report
}

// callLive makes one call that needs etcd.
func (o *operator) callLive(ctx context.Context) error {
	live, err := o.pool.LiveClient(ctx, key)
	if err != nil {
		return err
	}
	return live.Get(ctx, client.ObjectKey{Name: metav1.NamespaceDefault}, &corev1.Namespace{})
}

// readCached looks for the account in the pool's cache.
func (o *operator) readCached(ctx context.Context, account *corev1.ServiceAccount) error {
	cached, err := o.pool.Client(ctx, key)
	if err != nil {
		return err
	}
	return cached.Get(ctx, client.ObjectKeyFromObject(account), &corev1.ServiceAccount{})
}

// writeAndRead makes a live write and a live read, and returns the node whose
// API server answered.
func (o *operator) writeAndRead(t *testing.T) string {
	t.Helper()
	ctx := bounded(t)
	live, err := o.pool.LiveClient(ctx, key)
	must(t, "get the live client", err)
	account := newAccount()
	must(t, "write live", live.Create(ctx, account))
	must(t, "read live", live.Get(ctx, client.ObjectKeyFromObject(account), &corev1.ServiceAccount{}))
	return o.traffic.snapshot().callNode
}

// saveSnapshot takes a snapshot and has etcdutl check it.
func (o *operator) saveSnapshot(t *testing.T) etcdadmin.SnapshotResult {
	t.Helper()
	ctx := bounded(t)
	file, err := os.Create(filepath.Join(t.TempDir(), "snapshot.db"))
	must(t, "create a file", err)
	defer file.Close()

	began := time.Now()
	result, err := o.admin.Snapshot(ctx, key, file)
	must(t, "take a snapshot", err)
	t.Logf("a snapshot of %d bytes from %s took %v", result.Size, result.Member.Name, since(began))

	output, err := exec.CommandContext(ctx, "etcdutl", "snapshot", "status", file.Name()).CombinedOutput()
	if err != nil {
		t.Fatalf("etcdutl refuses the snapshot: %v: %s", err, output)
	}
	t.Logf("etcdutl snapshot status: %s", output)
	return result
}

// memberNamed returns the zero Member if the report has no such one. kubeadm
// names each member after its node.
func memberNamed(report etcdadmin.Report, name string) etcdadmin.Member {
	i := slices.IndexFunc(report.Members, func(m etcdadmin.Member) bool { return m.Name == name })
	if i < 0 {
		return etcdadmin.Member{}
	}
	return report.Members[i]
}

func leaderName(report etcdadmin.Report) string {
	for _, m := range report.Members {
		if m.ID == report.Leader {
			return m.Name
		}
	}
	return ""
}
