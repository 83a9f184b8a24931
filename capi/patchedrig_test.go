//go:build kcppatch

// The files with this tag need a Cluster API that has patches/inject.patch:
// make test-cluster-api runs them.

package capi_test

import (
	"errors"
	"fmt"
	"reflect"
	"testing"
	"time"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapv1 "sigs.k8s.io/cluster-api/api/bootstrap/kubeadm/v1beta2"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd"
	capicache "sigs.k8s.io/cluster-api/util/cache"
	"sigs.k8s.io/cluster-api/util/collections"
	"sigs.k8s.io/cluster-api/util/conditions"
	"sigs.k8s.io/controller-runtime/pkg/controller"

	"github.com/goetcdpool/go-etcdpool/capi"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const (
	memberHealthy  = controlplanev1.KubeadmControlPlaneMachineEtcdMemberHealthyCondition
	clusterHealthy = controlplanev1.KubeadmControlPlaneEtcdClusterHealthyCondition
)

// inject sets the fields that the patch adds to a struct. It goes by name, so that
// the linters can read these files without the patch.
func inject[T any](t testing.TB, target *T, c *capi.ClusterCache) *T {
	set := func(name string, function reflect.Value) {
		field := reflect.ValueOf(target).Elem().FieldByName(name)
		if !field.IsValid() {
			t.Fatalf("%T has no %s: run this with make test-cluster-api", target, name)
		}
		field.Set(function)
	}
	set("EtcdClientFunc", reflect.ValueOf(c.EtcdClient))
	set("EtcdHealthFunc", reflect.ValueOf(c.EtcdMemberConditions))
	return target
}

// pair is KubeadmControlPlane's code twice on one cluster, with its default
// timeouts: stock on Cluster API's own cache, and patched on the pool.
type pair struct {
	*rig
	cache          *capi.ClusterCache
	stock, patched *pkg.Management
}

func newPair(t testing.TB, members int) *pair {
	r := newRig(t, voters(members))
	pooled := r.manage(kcpOptions(r.admin), quickRetries)
	own := testutil.Must(clustercache.SetupWithManager(t.Context(), r.mgr, kcpOptions(r.admin), controller.Options{}))
	t.Cleanup(own.(interface{ Shutdown() }).Shutdown)
	r.start()
	testutil.Eventually(t, "Cluster API's cache connects", func() error { return errorOf(own.GetClient(t.Context(), r.Key)) })
	r.awaitMembers(pooled)

	management := func(c clustercache.ClusterCache) *pkg.Management {
		return &pkg.Management{
			Client: r.admin, SecretCachingClient: r.admin, ClusterCache: c,
			EtcdDialTimeout: 10 * time.Second, EtcdCallTimeout: etcd.DefaultCallTimeout, EtcdLogger: zap.NewNop(),
			ClientCertCache: capicache.New[pkg.ClientCertEntry](t.Context(), time.Hour),
		}
	}
	return &pair{rig: r, cache: pooled, stock: management(own), patched: inject(t, management(pooled), pooled)}
}

func (p *pair) workload(m *pkg.Management) pkg.WorkloadCluster {
	return testutil.Must(m.GetWorkloadCluster(p.t.Context(), p.object, bootstrapv1.EncryptionAlgorithmECDSAP256))
}

// pass is the etcd part of a reconcile, with a Machine for each node. It asks
// first before the others, as KubeadmControlPlane does with the only member that
// was healthy last time.
func (p *pair) pass(m *pkg.Management, first *testutil.Node) *pkg.ControlPlane {
	plane := &pkg.ControlPlane{KCP: &controlplanev1.KubeadmControlPlane{}, Cluster: p.object, Machines: collections.New()}
	for _, n := range p.Nodes() {
		machine := &clusterv1.Machine{ObjectMeta: p.meta(n.Name)}
		// Without a provider ID, its Unknown would not reach the control plane's condition.
		machine.Spec.ProviderID, machine.Status.NodeRef.Name = "test://"+n.Name, n.Name
		if n == first {
			machine.Status.Conditions = []metav1.Condition{{Type: memberHealthy, Status: metav1.ConditionTrue, Reason: "Before"}}
		}
		plane.Machines.Insert(machine)
		plane.Nodes = append(plane.Nodes, &pkg.Node{ObjectMeta: pkg.ObjectMeta{Name: n.Name}})
	}
	p.workload(m).UpdateEtcdConditions(p.t.Context(), plane)
	return plane
}

func healthy(plane *pkg.ControlPlane) error {
	if len(plane.EtcdMembers) != len(plane.Machines) {
		return fmt.Errorf("%d members for %d Machines: %s", len(plane.EtcdMembers), len(plane.Machines), conditions.GetMessage(plane.KCP, clusterHealthy))
	}
	if !conditions.IsTrue(plane.KCP, clusterHealthy) {
		return errors.New(conditions.GetMessage(plane.KCP, clusterHealthy))
	}
	return nil
}
