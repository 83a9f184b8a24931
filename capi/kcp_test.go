package capi_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	bootstrapv1 "sigs.k8s.io/cluster-api/api/bootstrap/kubeadm/v1beta2"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/reconcilers/kubeadmcontrolplane"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/setup"
	capicache "sigs.k8s.io/cluster-api/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The two are interchangeable.
var _ = []func(context.Context, manager.Manager, clustercache.Options, controller.Options) (clustercache.ClusterCache, error){
	clustercache.SetupWithManager, capi.SetupWithManager,
}

func kcpOptions(secrets client.Reader) clustercache.Options {
	return clustercache.Options{
		SecretClient: secrets,
		Cache:        setup.ClusterCacheCacheOptions(),
		Client:       setup.ClusterCacheClientOptions("kcp", 20, 30),
	}
}

func TestManagementSurvivesAMove(t *testing.T) {
	r := newRig(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 2}})
	r.newManager(manager.Options{})
	c := testutil.Must(capi.SetupWithManager(t.Context(), r.mgr, kcpOptions(r.admin), controller.Options{}))
	r.start()
	management := &pkg.Management{
		Client: r.admin, SecretCachingClient: r.admin, ClusterCache: c,
		EtcdDialTimeout: 10 * time.Second, EtcdCallTimeout: 15 * time.Second, EtcdLogger: zap.NewNop(),
		ClientCertCache: capicache.New[pkg.ClientCertEntry](t.Context(), time.Hour),
	}
	get := func() (pkg.WorkloadCluster, error) {
		return management.GetWorkloadCluster(t.Context(), r.object, bootstrapv1.EncryptionAlgorithmECDSAP256)
	}
	handOver := func(workload pkg.WorkloadCluster) {
		t.Helper()
		from, to := r.Etcd.Member(0), r.Etcd.Member(1)
		if testutil.Must(r.Etcd.Leader(t.Context())) == to {
			from, to = to, from
		}
		testutil.NoError(t, workload.ForwardEtcdLeadership(t.Context(), from.Name, to.Name))
		testutil.EventuallyEqual(t, "the leader", func() string { return testutil.Must(r.Etcd.Leader(t.Context())).Name }, to.Name)
	}

	before := testutil.Must(get())
	handOver(before)
	r.move(c)
	handOver(testutil.Must(get()))
	if _, err := before.HasKubeadmConfig(t.Context()); err != nil {
		t.Errorf("the client from before the move: %v", err)
	}

	r.outage()
	testutil.EventuallyEqual(t, "the reason", func() remoteerr.Reason { return reason(errorOf(get())) }, remoteerr.Refused)
	if _, ok := errors.AsType[*pkg.RemoteClusterConnectionError](errorOf(get())); !ok {
		t.Error("the error is not KubeadmControlPlane's own type as well")
	}
}

func TestKubeadmControlPlaneAcrossRestarts(t *testing.T) {
	r := newRig(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 1}})
	kcp, machine := r.createControlPlane()
	run := func() (*capi.ClusterCache, func()) {
		r.newManager(manager.Options{Client: setup.ManagerClientOptions()})
		secrets := testutil.Must(setup.CreateSecretCachingClient(r.mgr))
		c := testutil.Must(capi.New(r.mgr, kcpOptions(secrets), quickRetries))
		testutil.NoError(t, (&kubeadmcontrolplane.Reconciler{
			Client: r.mgr.GetClient(), APIReader: r.mgr.GetAPIReader(), SecretCachingClient: secrets, ClusterCache: c,
			EtcdDialTimeout: 10 * time.Second, EtcdCallTimeout: 15 * time.Second, EtcdLogger: zap.NewNop(),
			RemoteConditionsGracePeriod: 5 * time.Minute,
		}).SetupWithManager(t.Context(), r.mgr, controller.Options{}))
		return c, r.start()
	}
	healthy := func() error {
		testutil.NoError(t, r.admin.Get(t.Context(), client.ObjectKeyFromObject(kcp), kcp))
		testutil.NoError(t, r.admin.Get(t.Context(), client.ObjectKeyFromObject(machine), machine))
		for _, condition := range []*metav1.Condition{
			meta.FindStatusCondition(kcp.Status.Conditions, kcpadapter.ConditionEtcdClusterHealthy),
			meta.FindStatusCondition(machine.Status.Conditions, kcpadapter.ConditionEtcdMemberHealthy),
		} {
			if condition == nil || condition.Status != metav1.ConditionTrue {
				return fmt.Errorf("a condition is %v", condition)
			}
		}
		return nil
	}
	erase := func() {
		_ = healthy() // It reads both objects.
		meta.RemoveStatusCondition(&kcp.Status.Conditions, kcpadapter.ConditionEtcdClusterHealthy)
		meta.RemoveStatusCondition(&machine.Status.Conditions, kcpadapter.ConditionEtcdMemberHealthy)
		testutil.NoError(t, errors.Join(r.admin.Status().Update(t.Context(), kcp), r.admin.Status().Update(t.Context(), machine)))
	}

	_, stop := run()
	testutil.Eventually(t, "the first manager sets the conditions", healthy)
	stop()

	// A restart in an outage leaves the conditions alone, however often the pool fails.
	r.outage()
	c, stop := run()
	testutil.Eventually(t, "the pool has failed five times", func() error {
		if n := c.Pool().Status(r.Key).Failures; n < 5 {
			return fmt.Errorf("%d times", n)
		}
		return nil
	})
	r.logs.Reset()
	testutil.Eventually(t, "a whole pass has run since", func() error {
		if lines := r.logs.Lines("Reconciler error", "connection to the workload cluster"); len(lines) < 2 {
			r.touch(kcp)
			return errors.New("not yet")
		}
		return nil
	})
	stop()
	testutil.NoError(t, healthy())

	// The next one finds the cluster at another address, and sets them afresh.
	erase()
	testutil.Must(r.MoveEndpoint())
	testutil.NoError(t, r.admin.Update(t.Context(), r.KubeconfigSecret()))
	c, _ = run()
	testutil.Eventually(t, "the third manager sets the conditions", healthy)
	r.awaitState(c, etcdpool.StateConnected)
}

// touch has an object reconciled.
func (r *rig) touch(object client.Object) {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"touched":"%d"}}}`, time.Now().UnixNano())
	testutil.NoError(r.t, r.admin.Patch(r.t.Context(), object, client.RawPatch(types.MergePatchType, patch)))
}

// createControlPlane describes the one node as a control plane that was
// initialized longer ago than the grace period.
func (r *rig) createControlPlane() (*controlplanev1.KubeadmControlPlane, *clusterv1.Machine) {
	const version = "v1.34.3"
	infrastructure := clusterv1.ContractVersionedObjectReference{APIGroup: "infrastructure.cluster.x-k8s.io", Kind: "TestMachine", Name: "machine"}
	kcp := &controlplanev1.KubeadmControlPlane{ObjectMeta: r.meta(r.Key.Name)}
	kcp.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(r.object, clusterv1.GroupVersion.WithKind("Cluster"))}
	kcp.Spec.Replicas, kcp.Spec.Version, kcp.Spec.MachineTemplate.Spec.InfrastructureRef = new(int32(1)), version, infrastructure
	r.create(kcp)
	kcp.Status.Initialization.ControlPlaneInitialized = new(true)
	kcp.Status.Conditions = []metav1.Condition{{
		Type: controlplanev1.KubeadmControlPlaneInitializedCondition, Status: metav1.ConditionTrue,
		Reason: controlplanev1.KubeadmControlPlaneInitializedReason, LastTransitionTime: metav1.NewTime(time.Now().Add(-time.Hour)),
	}}
	testutil.NoError(r.t, r.admin.Status().Update(r.t.Context(), kcp))

	machine := &clusterv1.Machine{ObjectMeta: r.meta("machine"), Spec: clusterv1.MachineSpec{
		ClusterName: r.Key.Name, Version: version, InfrastructureRef: infrastructure,
		Bootstrap: clusterv1.Bootstrap{ConfigRef: clusterv1.ContractVersionedObjectReference{APIGroup: bootstrapv1.GroupVersion.Group, Kind: "KubeadmConfig", Name: "machine"}},
	}}
	machine.Labels = map[string]string{clusterv1.ClusterNameLabel: r.Key.Name, clusterv1.MachineControlPlaneLabel: ""}
	machine.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(kcp, controlplanev1.GroupVersion.WithKind("KubeadmControlPlane"))}
	r.create(machine)
	machine.Status.NodeRef.Name = r.Node(0).Name
	testutil.NoError(r.t, r.admin.Status().Update(r.t.Context(), machine))
	return kcp, machine
}
