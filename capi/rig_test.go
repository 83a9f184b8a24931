package capi_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	bootstrapv1 "sigs.k8s.io/cluster-api/api/bootstrap/kubeadm/v1beta2"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var testScheme = runtime.NewScheme()

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	builder := runtime.NewSchemeBuilder(scheme.AddToScheme, apiextensionsv1.AddToScheme, clusterv1.AddToScheme, bootstrapv1.AddToScheme, controlplanev1.AddToScheme)
	if err := builder.AddToScheme(testScheme); err != nil {
		panic(err)
	}
	testutil.Main(m,
		testutil.ManagerLeftover,
		// In controller-runtime v0.24.1, a cache that is limited to namespaces, as the
		// manager's is here, leaves these if it stops before an informer or a handler
		// has synced. The pool's caches start neither.
		goleak.IgnoreTopFunction("sigs.k8s.io/controller-runtime/pkg/cache.newMultiNamespaceInformer.func1"),
		goleak.IgnoreTopFunction("sigs.k8s.io/controller-runtime/pkg/cache.newMultiNamespaceInformerHandlerRegistration.func1"),
		// KubeadmControlPlane's reconciler has no way to stop this one.
		goleak.IgnoreAnyFunction("sigs.k8s.io/cluster-api/internal/util/ssa.NewCache.func2"),
		// Its tunnels never read their error stream, so one that gets a message there
		// cannot close. The pool's tunnels use no SPDY in these tests.
		goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).handleDataFrame"),
		goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).Serve"),
		goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).shutdown"),
		goleak.IgnoreAnyFunction("github.com/moby/spdystream.(*Connection).shutdown.func1"),
	)
}

// rig is a workload cluster with its Cluster and Secrets, in a namespace of its
// own. One API server plays both clusters, and Cluster API looks at all its Nodes,
// so the tests do not run in parallel.
type rig struct {
	*testutil.Cluster
	t      testing.TB
	admin  client.Client
	object *clusterv1.Cluster
	mgr    manager.Manager
	logs   testutil.Logs
}

var (
	installCRDs sync.Once
	rigs        int
)

func newRig(t testing.TB, options testutil.ClusterOptions) *rig {
	rigs++
	options.Key = types.NamespacedName{Namespace: fmt.Sprint("test-", rigs), Name: "workload"}
	r := &rig{t: t, Cluster: testutil.NewTestCluster(t, options)}
	r.admin = testutil.Must(client.New(r.API.AdminConfig(), client.Options{Scheme: testScheme}))
	installCRDs.Do(r.installCRDs)
	t.Cleanup(func() {
		if t.Failed() {
			lines := r.logs.Lines()
			t.Log(strings.Join(lines[max(0, len(lines)-20):], "\n"))
		}
	})

	r.create(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: r.Key.Namespace}})
	for _, secret := range r.Secrets() {
		r.create(secret)
	}
	r.createCluster()
	return r
}

const infrastructureCRD = `
metadata:
  name: testmachines.infrastructure.cluster.x-k8s.io
  labels: {cluster.x-k8s.io/v1beta2: v1beta2}
spec:
  group: infrastructure.cluster.x-k8s.io
  names: {kind: TestMachine, listKind: TestMachineList, plural: testmachines}
  scope: Namespaced
  versions: [{name: v1beta2, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`

func (r *rig) installCRDs() {
	module := strings.TrimSpace(string(testutil.Must(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/cluster-api").Output())))
	manifests := [][]byte{[]byte(infrastructureCRD)}
	for _, file := range []string{
		"core/config/crd/bases/cluster.x-k8s.io_clusters.yaml",
		"core/config/crd/bases/cluster.x-k8s.io_machines.yaml",
		"bootstrap/kubeadm/config/crd/bases/bootstrap.cluster.x-k8s.io_kubeadmconfigs.yaml",
		"controlplane/kubeadm/config/crd/bases/controlplane.cluster.x-k8s.io_kubeadmcontrolplanes.yaml",
	} {
		manifests = append(manifests, testutil.Must(os.ReadFile(filepath.Join(module, file))))
	}
	for _, manifest := range manifests {
		crd := &apiextensionsv1.CustomResourceDefinition{}
		testutil.NoError(r.t, yaml.Unmarshal(manifest, crd))
		r.create(crd)
		testutil.Eventually(r.t, crd.Name+" is served", func() error {
			list := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: crd.Spec.Group + "/v1beta2", Kind: crd.Spec.Names.ListKind}}
			return r.admin.List(r.t.Context(), list)
		})
	}
}

func (r *rig) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: r.Key.Namespace, Name: name}
}

func (r *rig) create(object client.Object) {
	r.t.Helper()
	testutil.NoError(r.t, r.admin.Create(r.t.Context(), object))
}

func (r *rig) createCluster() {
	r.object = &clusterv1.Cluster{ObjectMeta: r.meta(r.Key.Name), Spec: clusterv1.ClusterSpec{
		ControlPlaneEndpoint: clusterv1.APIEndpoint{Host: "127.0.0.1", Port: 6443},
		ControlPlaneRef:      clusterv1.ContractVersionedObjectReference{APIGroup: controlplanev1.GroupVersion.Group, Kind: "KubeadmControlPlane", Name: r.Key.Name},
	}}
	r.create(r.object)
	r.provision(true)
}

func (r *rig) provision(done bool) {
	r.object.Status.Initialization.InfrastructureProvisioned = &done
	testutil.NoError(r.t, r.admin.Status().Update(r.t.Context(), r.object))
}

func (r *rig) label(labels map[string]string) {
	r.object.Labels = labels
	testutil.NoError(r.t, r.admin.Update(r.t.Context(), r.object))
}

func (r *rig) newManager(options manager.Options) {
	options.Scheme, options.Logger, options.Metrics.BindAddress = testScheme, r.logs.Logger(0), "0"
	options.Controller.SkipNameValidation = new(true)
	options.Cache.DefaultNamespaces = map[string]cache.Config{r.Key.Namespace: {}}
	r.mgr = testutil.Must(manager.New(r.API.AdminConfig(), options))
}

// manage makes a manager and its ClusterCache.
func (r *rig) manage(options clustercache.Options, adjust ...func(*kcpadapter.Options)) *capi.ClusterCache {
	r.newManager(manager.Options{})
	c := testutil.Must(capi.New(r.mgr, options, adjust...))
	r.t.Cleanup(c.Pool().Close)
	return c
}

// start runs the manager. stop returns when it has stopped.
func (r *rig) start() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func(mgr manager.Manager) { done <- mgr.Start(ctx) }(r.mgr)
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Errorf("the manager: %v", err)
		}
	})
	r.t.Cleanup(stop)
	return stop
}

// move changes the endpoint in the Secret, and kills the old one once it is out
// of use. Until then nothing fails, so only following the Secret gets this far.
func (r *rig) move(c clustercache.ClusterCache) {
	r.t.Helper()
	from, to := r.Relay(), testutil.Must(r.MoveEndpoint())
	testutil.NoError(r.t, r.admin.Update(r.t.Context(), r.KubeconfigSecret()))
	r.awaitHost(c, to.URL())
	from.Refuse()
	from.Cut()
}

func (r *rig) awaitHost(c clustercache.ClusterCache, host string) {
	r.t.Helper()
	testutil.Eventually(r.t, "the address is "+host, func() error {
		config, err := c.GetRESTConfig(r.t.Context(), r.Key)
		if err == nil && config.Host != host {
			return fmt.Errorf("it is %s", config.Host)
		}
		return err
	})
}

// addLearner tells etcd of a learner, which is not started and has no node.
func (r *rig) addLearner() *testutil.Member {
	r.t.Helper()
	m := testutil.Must(r.Etcd.Prepare())
	testutil.Must(r.Etcd.Member(0).Admin().MemberAddAsLearner(r.t.Context(), []string{m.PeerURL()}))
	return m
}

func (r *rig) startLearner() *testutil.Node {
	r.t.Helper()
	m := r.addLearner()
	testutil.NoError(r.t, m.Start(r.t.Context()))
	return testutil.Must(r.AddNode(r.t.Context(), m))
}

func (r *rig) raiseNoSpace(m *testutil.Member) {
	request := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID(), Alarm: pb.AlarmType_NOSPACE}
	testutil.Must(pb.NewMaintenanceClient(m.Admin().ActiveConnection()).Alarm(r.t.Context(), request))
}

func (r *rig) leader() *testutil.Member { return testutil.Must(r.Etcd.Leader(r.t.Context())) }

// awaitMembers has the pool connect to the member on each node.
func (r *rig) awaitMembers(c *capi.ClusterCache) {
	r.t.Helper()
	for _, n := range r.Nodes() {
		testutil.Eventually(r.t, "a connection to "+n.Name, func() error { return errorOf(c.Pool().EtcdMember(r.t.Context(), r.Key, n.Name)) })
	}
}

// connections counts those ever made to the cluster's endpoint. Each tunnel is one.
func (r *rig) connections() int { return r.Relay().Accepted() }

func (r *rig) outage() {
	r.Relay().Refuse()
	r.Relay().Cut()
}

func (r *rig) awaitState(c *capi.ClusterCache, want etcdpool.State) {
	r.t.Helper()
	testutil.EventuallyEqual(r.t, "the state", func() etcdpool.State { return c.Pool().Status(r.Key).State }, want)
}

// reason returns that of an error which matches both the sentinel and the type,
// and which is requeued.
func reason(err error) remoteerr.Reason {
	if _, left := kcpadapter.Result(reconcile.Result{}, err); left != nil {
		return ""
	}
	if typed, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err); ok && errors.Is(err, clustercache.ErrClusterNotConnected) {
		return typed.Reason
	}
	return ""
}

func errorOf[T any](_ T, err error) error { return err }
