package docs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// The code of each how-to, and a test that runs it on real servers.

func TestMain(m *testing.M) { testutil.Main(m) }

func newEtcdPool(config *rest.Config, secrets kubeconfig.Source, namespace, selector string) (*etcdpool.Pool, error) {
	return etcdpool.New(etcdpool.Options{Credentials: secrets, Profile: etcdpool.Profile{
		RESTConfig: config,
		Route:      etcdpool.PortForward{ByPod: true, Namespace: namespace, Selector: selector},
		Layout: func(key types.NamespacedName) kubeconfig.Layout {
			item := func(suffix, name string) kubeconfig.Item {
				return kubeconfig.Item{Secret: types.NamespacedName{Namespace: key.Namespace, Name: key.Name + suffix}, Key: name}
			}
			return kubeconfig.Layout{
				EtcdCA: item("-etcd", "tls.crt"), EtcdCAKey: item("-etcd", "tls.key"),
				EtcdUser: item("-etcd-auth", "username"), EtcdPassword: item("-etcd-auth", "password"),
			}
		},
	}})
}

func plainProfile(address string) etcdpool.Profile {
	return etcdpool.Profile{
		Route:  etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: "http://" + address}}, Discover: true},
		Policy: kubeconfig.Policy{AllowInsecureEtcd: true},
	}
}

func TestAnOperatorThatHasOnlyEtcd(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{APIServer: true, Auth: true, Members: 1})
	inPods := testutil.Must(newEtcdPool(c.RESTConfig(), c.Credentials(), "kube-system", "component=etcd"))
	defer inPods.Close()
	plain := testutil.NewTestEtcd(t, testutil.EtcdOptions{Plain: true})
	direct := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: c.Credentials(), Profile: plainProfile(plain.Member(0).Relay.Addr())}))
	defer direct.Close()

	for pool, stored := range map[*etcdpool.Pool]*clientv3.Client{inPods: c.Etcd(), direct: plain.Admin()} {
		testutil.Must(testutil.Must(pool.Etcd(t.Context(), c.Key)).Put(t.Context(), "key", "value"))
		report := testutil.Must(etcdadmin.New(pool).Inspect(t.Context(), c.Key))
		if testutil.Must(stored.Get(t.Context(), "key")).Count != 1 || report.Members[0].Health != etcdadmin.Healthy {
			t.Errorf("got %+v", report)
		}
	}
}

// rollOne restarts the next member that is due with a version of etcd, and reports whether the rollout is over.
func rollOne(ctx context.Context, admin *etcdadmin.Admin, key types.NamespacedName, version string,
	isDue func(etcdadmin.Member) bool, restart func(context.Context, etcdadmin.Member) error,
) (done bool, err error) {
	report, err := admin.Inspect(ctx, key)
	if err != nil {
		return false, err
	}
	var ids []uint64
	due := map[uint64]etcdadmin.Member{}
	for _, m := range report.Members {
		if isDue(m) {
			ids, due[m.ID] = append(ids, m.ID), m
		}
	}
	if len(ids) == 0 { // The last one may still be on its way back.
		return !slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool { return m.Health != etcdadmin.Healthy }), nil
	}
	id, verdict := report.NextToStop(ids...)
	if verdict.Allowed {
		verdict = report.MayUpgrade(id, version)
	}
	if !verdict.Allowed {
		return false, errors.New(verdict.Reason)
	}
	return false, admin.Restart(ctx, key, id, func(ctx context.Context) error { return restart(ctx, due[id]) })
}

func TestARollingRestart(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{})
	admin, leader := etcdadmin.New(c.Pool), c.Leader()
	var restarted []string
	isDue := func(m etcdadmin.Member) bool { return !slices.Contains(restarted, m.Name) }
	restart := func(ctx context.Context, m etcdadmin.Member) error {
		restarted = append(restarted, m.Name)
		return c.RestartMember(ctx, m.Node)
	}
	if _, err := rollOne(t.Context(), admin, c.Key, "3.9.0", isDue, restart); err == nil || len(restarted) > 0 {
		t.Fatalf("with a version that is too far ahead: got %v", err)
	}
	for done := false; !done; {
		done = testutil.Must(rollOne(t.Context(), admin, c.Key, version.Version, isDue, restart))
	}
	if len(restarted) != 3 || restarted[2] != leader {
		t.Errorf("restarted %v, while %s led", restarted, leader)
	}
	testutil.Must(c.Etcd().Put(t.Context(), "it", "serves"))
}

// backUp saves a snapshot at path. An earlier file there is replaced only by a whole snapshot that a quorum confirmed.
func backUp(ctx context.Context, admin *etcdadmin.Admin, key types.NamespacedName, path string) error {
	file, err := os.CreateTemp(filepath.Dir(path), "snapshot-") // Only its owner can read it.
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }() // After the rename there is none.
	result, err := admin.Snapshot(ctx, key, file)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if !result.Linearizable {
		return fmt.Errorf("no quorum confirmed the snapshot at revision %d", result.Revision)
	}
	return os.Rename(file.Name(), path)
}

// acceptRestored is for an operator that has itself restored the cluster. It reports whether changes can go on.
func acceptRestored(ctx context.Context, pool *etcdpool.Pool, admin *etcdadmin.Admin, key types.NamespacedName) (bool, error) {
	report, err := admin.Inspect(ctx, key)
	if err != nil {
		return false, err
	}
	if slices.ContainsFunc(report.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterReplaced }) {
		return false, pool.AcceptEtcd(key, report.ClusterID)
	}
	return report.Linearizable, nil
}

func TestBackupAndRestore(t *testing.T) {
	t.Parallel()
	ctx, c, folder := t.Context(), pooltest.New(t, pooltest.Options{}), t.TempDir()
	admin, path := etcdadmin.New(c.Pool), filepath.Join(folder, "backup.db")
	testutil.Must(c.Etcd().Put(ctx, "key", "saved"))
	testutil.NoError(t, backUp(ctx, admin, c.Key, path))
	testutil.Must(c.Etcd().Put(ctx, "key", "lost"))

	c.LoseQuorum()
	if err := backUp(ctx, admin, c.Key, path); err == nil || len(testutil.Must(os.ReadDir(folder))) != 1 {
		t.Errorf("with no quorum: got %v", err)
	}
	c.Restore(testutil.Must(os.ReadFile(path)), "cp-1")
	testutil.EventuallyEqual(t, "changes can go on", func() bool {
		ready, _ := acceptRestored(ctx, c.Pool, admin, c.Key)
		return ready
	}, true)
	if got := testutil.Must(testutil.Must(c.Pool.Etcd(ctx, c.Key)).Get(ctx, "key")).Kvs[0].Value; string(got) != "saved" {
		t.Errorf("got %q", got)
	}
	testutil.Must(admin.AddLearner(ctx, c.Key, "https://127.0.0.1:1"))
}
