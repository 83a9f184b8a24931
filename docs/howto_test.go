package docs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// The code of each how-to, and a test that runs it on real servers.

func TestMain(m *testing.M) { testutil.Main(m) }

func newPool(management client.Reader) (*etcdpool.Pool, error) {
	return etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: management}})
}

func count(ctx context.Context, pool *etcdpool.Pool, key types.NamespacedName) (nodes, members int, err error) {
	api, err := pool.Client(ctx, key)
	if err != nil {
		return 0, 0, err
	}
	var list corev1.NodeList
	if err := api.List(ctx, &list); err != nil {
		return 0, 0, err
	}
	etcd, err := pool.Etcd(ctx, key)
	if err != nil {
		return 0, 0, err
	}
	answer, err := etcd.MemberList(ctx)
	if err != nil {
		return 0, 0, err
	}
	return len(list.Items), len(answer.Members), nil
}

func TestGettingClients(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{APIServer: true, Members: 2})
	c.Publish(c.RESTConfig())
	pool := testutil.Must(newPool(testutil.Must(client.New(c.RESTConfig(), client.Options{}))))
	defer pool.Close()
	if nodes, members, err := count(t.Context(), pool, c.Key); nodes != 2 || members != 2 || err != nil {
		t.Errorf("got %d nodes, %d members and %v", nodes, members, err)
	}
}

// problems returns what is wrong with a cluster's etcd, which is nothing if it is healthy.
func problems(ctx context.Context, admin *etcdadmin.Admin, key types.NamespacedName) (found []string, err error) {
	report, err := admin.Inspect(ctx, key)
	if err != nil {
		return nil, err // No member could be asked.
	}
	if !report.Quorum {
		found = append(found, "no quorum was seen")
	}
	for _, m := range report.Members {
		if m.Health != etcdadmin.Healthy {
			found = append(found, fmt.Sprintf("%s is %v: %v", m.Name, m.Health, m.Cause))
		}
	}
	for _, alarm := range report.Alarms {
		found = append(found, string(alarm.Type))
	}
	for _, d := range report.Disagreements {
		found = append(found, d.Message)
	}
	return found, nil
}

// tidy takes one step to end a NOSPACE alarm or, with none, to defragment.
func tidy(ctx context.Context, admin *etcdadmin.Admin, key types.NamespacedName) (done bool, err error) {
	space, err := admin.RecoverSpace(ctx, key, etcdadmin.WithCompaction(100), etcdadmin.WithQuota(2<<30))
	if err != nil || !space.Done {
		return false, err
	}
	result, err := admin.Defragment(ctx, key, etcdadmin.WithHandover())
	return err == nil && result.Remaining == 0, err
}

func TestHealthAndSpace(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), pooltest.New(t, pooltest.Options{})
	admin := etcdadmin.New(c.Pool)
	want := func(text string) {
		t.Helper()
		testutil.EventuallyEqual(t, "the problems", func() string {
			found, _ := problems(ctx, admin, c.Key)
			first, _, _ := strings.Cut(strings.Join(found, ": "), ":")
			return first
		}, text)
	}
	c.RaiseAlarm("cp-1", etcdadmin.AlarmNoSpace)
	want("NOSPACE")
	for done := false; !done; {
		done = testutil.Must(tidy(ctx, admin, c.Key))
	}
	testutil.Must(c.Etcd().Put(ctx, "it", "serves"))
	want("")
	c.StopMember("cp-2")
	want("cp-2 is Unhealthy")
}

// replace puts a new member in the place of the one with the ID old. Call it again until it gives nil.
func replace(ctx context.Context, admin *etcdadmin.Admin, key types.NamespacedName, old uint64,
	name, peerURL string, start func(initialCluster string) error,
) error {
	report, err := admin.Inspect(ctx, key)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool { return m.ID == old && m.Health != etcdadmin.Healthy }) {
		if err := admin.Remove(ctx, key, old); err != nil { // A broken member goes first.
			return err
		}
	}
	id, err := admin.AddLearner(ctx, key, peerURL)
	if err != nil {
		return err
	}
	if report, err = admin.Inspect(ctx, key); err != nil {
		return err
	}
	initialCluster, err := report.InitialCluster(id, name)
	if err != nil {
		return err
	}
	if err := start(initialCluster); err != nil {
		return err
	}
	if err := admin.Promote(ctx, key, id); err != nil {
		return err
	}
	return admin.Remove(ctx, key, old)
}

func TestReplacingAMember(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"healthy", "dead"} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			ctx, c := t.Context(), pooltest.New(t, pooltest.Options{})
			admin, old := etcdadmin.New(c.Pool), c.MemberID("cp-1")
			if state == "dead" {
				c.Crash("cp-1")
			}
			testutil.NoError(t, c.CreateMachine(ctx, "cp-4"))
			testutil.Eventually(t, "the member is replaced", func() error {
				return replace(ctx, admin, c.Key, old, "cp-4", c.Machines()[3].PeerURL, func(initialCluster string) error { return c.StartMachine(ctx, "cp-4", initialCluster) })
			})
			var voters []string
			for _, m := range testutil.Must(c.Etcd().MemberList(ctx)).Members {
				if !m.IsLearner {
					voters = append(voters, m.Name)
				}
			}
			if slices.Sort(voters); !slices.Equal(voters, []string{"cp-2", "cp-3", "cp-4"}) {
				t.Errorf("the voters are %v", voters)
			}
		})
	}
}

func setUp(mgr ctrl.Manager, owner client.Object) (*etcdpool.Pool, *etcdadmin.Admin, error) {
	locker, err := kcpadapter.NewLeaseLocker(mgr.GetConfig(), kcpadapter.LeaseOptions{})
	if err != nil {
		return nil, nil, err
	}
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: owner})
	if err != nil {
		return nil, nil, err
	}
	return pool, etcdadmin.New(pool, etcdadmin.WithMetrics(metrics.Registry), etcdadmin.WithLocker(locker)), nil
}

func TestTheSetUpForProduction(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), pooltest.New(t, pooltest.Options{APIServer: true, Members: 2})
	c.Publish(c.RESTConfig())
	mgr := testutil.Must(ctrl.NewManager(c.RESTConfig(), ctrl.Options{Metrics: server.Options{BindAddress: "0"}}))
	owner := &corev1.ConfigMap{}
	owner.Namespace, owner.Name = c.Key.Namespace, c.Key.Name
	testutil.NoError(t, mgr.GetClient().Create(ctx, owner))
	pool, admin, err := setUp(mgr, &corev1.ConfigMap{})
	testutil.NoError(t, err)
	defer pool.Close()

	follower := slices.DeleteFunc(c.Nodes(), func(node string) bool { return node == c.Leader() })[0]
	testutil.NoError(t, admin.MoveLeader(ctx, c.Key, c.MemberID(follower)))
	testutil.Must(admin.Inspect(ctx, c.Key))
	if found := fmt.Sprint(testutil.Must(metrics.Registry.Gather())); !strings.Contains(found, "etcdpool_etcd_quorum") || c.Leader() != follower {
		t.Errorf("got the leader %s, and the metrics %s", c.Leader(), found)
	}
}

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

func newPlainPool(address string) (*etcdpool.Pool, error) {
	var noSecrets kubeconfig.SourceFunc = func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
		return nil, kubeconfig.ErrNotFound
	}
	return etcdpool.New(etcdpool.Options{Credentials: noSecrets, Profile: etcdpool.Profile{
		Route:  etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: "http://" + address}}, Discover: true},
		Policy: kubeconfig.Policy{AllowInsecureEtcd: true},
		Layout: func(types.NamespacedName) kubeconfig.Layout { return kubeconfig.Layout{} },
	}})
}

func TestAnOperatorThatHasOnlyEtcd(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{APIServer: true, Auth: true, Members: 1})
	inPods := testutil.Must(newEtcdPool(c.RESTConfig(), c.Credentials(), "kube-system", "component=etcd"))
	defer inPods.Close()
	plain := testutil.NewTestEtcd(t, testutil.EtcdOptions{Plain: true})
	direct := testutil.Must(newPlainPool(plain.Member(0).Relay.Addr()))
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
