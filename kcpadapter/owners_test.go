package kcpadapter_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var clusterKind = schema.GroupVersionKind{Group: "cluster.x-k8s.io", Version: "v1beta2", Kind: "Cluster"}

func parse(json string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	if err := object.UnmarshalJSON([]byte(json)); err != nil {
		panic(err)
	}
	return object
}

func empty(kind schema.GroupVersionKind) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object
}

// ownedRig is a rig whose cluster has an owner of a custom kind.
type ownedRig struct {
	*rig
	kind  schema.GroupVersionKind
	admin client.Client
	// reads counts the times that the pool has gone on to read the Secrets.
	reads atomic.Int32
	// watched are the namespaces whose Secrets are watched, or nil for all.
	watched []string
	// judged is the resourceVersion that the filter saw last.
	judged atomic.Value
}

func newOwnedRig(t *testing.T) *ownedRig {
	r := &ownedRig{rig: newRig(t, testutil.ClusterOptions{NoEtcd: true}), kind: clusterKind}
	r.admin = testutil.Must(client.New(r.API.AdminConfig(), client.Options{}))
	r.install()
	return r
}

func (r *ownedRig) install() {
	crd := parse(strings.ReplaceAll(`{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": "clusters.GROUP"},
		"spec": {"group": "GROUP", "scope": "Namespaced", "names": {"kind": "Cluster", "plural": "clusters"},
			"versions": [{"name": "v1beta2", "served": true, "storage": true,
				"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`, "GROUP", r.kind.Group))
	testutil.NoError(r.t, client.IgnoreAlreadyExists(r.admin.Create(r.t.Context(), crd)))
	testutil.Eventually(r.t, "the kind is served", func() error { return r.admin.Create(r.t.Context(), r.owner(), client.DryRunAll) })
}

// ignoreSecrets leaves the owner as the only cause of reads. The first list of the watch on Secrets sets one off too,
// and nothing shows when that is over.
func (r *ownedRig) ignoreSecrets() { r.watched = []string{metav1.NamespacePublic} }

// own makes the manager. Its filter lets in this test's owner, unless labelled away.
func (r *ownedRig) own(mgrOptions manager.Options, owner client.Object) {
	r.manage(r.API.AdminConfig(), mgrOptions, kcpadapter.Options{
		Owner: owner, Namespaces: r.watched,
		Filter: func(owner client.Object) bool {
			if owner.GetName() != r.Key.Name {
				return false
			}
			r.judged.Store(owner.GetResourceVersion())
			return owner.GetLabels()["shard"] == ""
		},
		Pool: etcdpool.Options{ProfileFor: func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			r.reads.Add(1)
			return etcdpool.Profile{NoEtcd: true}, nil
		}},
	})
}

func (r *ownedRig) owner() *unstructured.Unstructured {
	owner := empty(r.kind)
	owner.SetNamespace(r.Key.Namespace)
	owner.SetName(r.Key.Name)
	return owner
}

func (r *ownedRig) createOwner(provisioned bool) {
	owner := r.owner()
	owner.Object["status"] = map[string]any{"initialization": map[string]any{"infrastructureProvisioned": provisioned}}
	testutil.NoError(r.t, r.admin.Create(r.t.Context(), owner))
}

func (r *ownedRig) deleteOwner() { testutil.NoError(r.t, r.admin.Delete(r.t.Context(), r.owner())) }

func (r *ownedRig) patch(json string) (version string) {
	owner := r.owner()
	testutil.NoError(r.t, r.admin.Patch(r.t.Context(), owner, client.RawPatch(types.MergePatchType, []byte(json))))
	return owner.GetResourceVersion()
}

// settle returns when the pool has dealt with all earlier changes to the owner.
func (r *ownedRig) settle() {
	r.t.Helper()
	for _, json := range []string{`{"status": {"phase": "a"}}`, `{"status": {"phase": "b"}}`} {
		testutil.EventuallyEqual[any](r.t, "the owner's update is seen", r.judged.Load, r.patch(json))
	}
}

func (r *rig) awaitState(want etcdpool.State) {
	r.t.Helper()
	testutil.EventuallyEqual(r.t, "the cluster's state", func() etcdpool.State { return r.pool.Status(r.Key).State }, want)
}

func (r *rig) awaitRelease() {
	r.t.Helper()
	r.awaitState(etcdpool.StateIdle)
	testutil.EventuallyEqual(r.t, "open sockets", r.Relay().Open, 0)
}

func (r *rig) wantReason(want remoteerr.Reason) {
	r.t.Helper()
	if got := r.reason(); got != want {
		r.t.Fatalf("a call failed with the reason %q, want %q", got, want)
	}
}

func (r *rig) awaitClosed(kept kubernetes.Interface) {
	r.t.Helper()
	testutil.EventuallyEqual(r.t, "the old client's reason", func() remoteerr.Reason {
		_, err := kept.CoreV1().Namespaces().Get(r.t.Context(), "default", metav1.GetOptions{})
		if failure, ok := remoteerr.Find(err); ok {
			return failure.Reason
		}
		return ""
	}, remoteerr.Closed)
}

func TestClusterLivesFromProvisioningUntilItsOwnerIsGone(t *testing.T) {
	t.Parallel()
	r := newOwnedRig(t)
	r.ignoreSecrets()
	r.own(manager.Options{}, empty(r.kind))
	r.start()

	r.createOwner(false)
	r.settle()
	r.wantReason(remoteerr.NotReady)
	if dials, reads, failures := r.Relay().Accepted(), r.reads.Load(), r.pool.Status(r.Key).Failures; dials != 0 || reads != 0 || failures != 0 {
		t.Fatalf("%d dials, %d reads and %d failures behind the gate", dials, reads, failures)
	}
	r.patch(`{"status": {"initialization": {"infrastructureProvisioned": true}}}`)
	r.awaitState(etcdpool.StateConnected)
	r.patch(`{"status": {"initialization": {"infrastructureProvisioned": false}}}`)
	r.awaitState(etcdpool.StateNotReady)
	r.patch(`{"status": {"initialization": {"infrastructureProvisioned": true}}}`)
	r.awaitState(etcdpool.StateConnected)

	r.patch(`{"metadata": {"labels": {"shard": "other"}}}`)
	r.awaitRelease()
	r.patch(`{"metadata": {"labels": null}}`)
	r.awaitState(etcdpool.StateConnected)

	reads := r.reads.Load()
	r.patch(`{"metadata": {"finalizers": ["example.com/hold"]}}`)
	r.deleteOwner()
	r.settle()
	r.wantReason("")
	if n := r.reads.Load() - reads; n != 0 {
		t.Errorf("ordinary updates caused %d reads of the Secrets", n)
	}

	r.patch(`{"metadata": {"finalizers": null}}`)
	r.awaitRelease()
	dials := r.Relay().Accepted()
	r.wantReason(remoteerr.Closed)
	r.awaitRelease()
	if r.Relay().Accepted() != dials {
		t.Error("a late call dialled")
	}
	r.createOwner(true)
	r.awaitState(etcdpool.StateConnected)
}

func TestNonLeaderConnectsOnlyWhenAskedOrElected(t *testing.T) {
	t.Parallel()
	r := newOwnedRig(t)
	leases := r.API.Client.CoordinationV1().Leases("default")
	testutil.Must(leases.Create(t.Context(), &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: r.ID},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("another"), LeaseDurationSeconds: new(int32(3600))},
	}, metav1.CreateOptions{}))
	r.own(manager.Options{LeaderElection: true, LeaderElectionID: r.ID, LeaderElectionNamespace: "default"}, empty(r.kind))
	r.createOwner(true)
	r.start()
	r.settle()
	if state := r.pool.Status(r.Key).State; state != etcdpool.StateIdle {
		t.Fatalf("the cluster is %s before anyone has asked", state)
	}
	r.wantReason("")
	r.deleteOwner()
	r.awaitRelease()

	r.createOwner(true)
	r.settle()
	testutil.NoError(t, leases.Delete(t.Context(), r.ID, metav1.DeleteOptions{}))
	r.awaitState(etcdpool.StateConnected)
}

func TestNewUIDInAnUpdateStartsAfresh(t *testing.T) {
	t.Parallel()
	r := newOwnedRig(t)
	// Only a new list shows a replacement as an update. The transform does so on demand.
	r.own(manager.Options{Cache: cache.Options{DefaultTransform: func(object any) (any, error) {
		if owner := object.(client.Object); owner.GetLabels()["uid"] != "" {
			owner.SetUID(types.UID(owner.GetLabels()["uid"]))
		}
		return object, nil
	}}}, empty(r.kind))
	r.createOwner(true)
	r.start()
	r.awaitState(etcdpool.StateConnected)
	kept := testutil.Must(r.pool.Clientset(t.Context(), r.Key))
	r.patch(`{"metadata": {"labels": {"uid": "second"}}}`)
	r.awaitClosed(kept)
	r.awaitState(etcdpool.StateConnected)
}

func TestOwnerIsReadLiveBeforeTheManagerStarts(t *testing.T) {
	t.Parallel()
	for name, replaced := range map[string]bool{"then deleted": false, "then replaced": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newOwnedRig(t)
			r.own(manager.Options{}, empty(r.kind))
			r.wantReason(remoteerr.Closed)
			r.createOwner(true)
			r.wantReason("")
			kept := testutil.Must(r.pool.Clientset(t.Context(), r.Key))

			r.deleteOwner()
			if replaced {
				r.createOwner(true)
			}
			stop := r.start()
			r.awaitClosed(kept)
			if replaced {
				r.awaitState(etcdpool.StateConnected)
			}
			stop()
			r.wantReason(remoteerr.Closed)
		})
	}
}

func TestOwnerOfAnyKindAndForm(t *testing.T) {
	t.Parallel()
	kind := corev1.SchemeGroupVersion.WithKind("ConfigMap")
	metadata := &metav1.PartialObjectMetadata{}
	metadata.SetGroupVersionKind(kind)
	for name, owner := range map[string]client.Object{"typed": &corev1.ConfigMap{}, "metadata": metadata} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newOwnedRig(t)
			r.kind = kind
			r.own(manager.Options{}, owner)
			testutil.NoError(t, r.admin.Create(t.Context(), r.owner()))
			r.wantReason("")
			r.start()
			r.patch(`{"metadata": {"labels": {"shard": "other"}}}`)
			testutil.EventuallyEqual(t, "a call's reason", r.reason, remoteerr.NotManaged)
			r.patch(`{"metadata": {"labels": null}}`)
			r.awaitState(etcdpool.StateConnected)
			r.deleteOwner()
			r.awaitRelease()
		})
	}
}

func TestOwnerKindMayBeInstalledLater(t *testing.T) {
	t.Parallel()
	r := newOwnedRig(t)
	r.kind.Group = r.ID + ".example.com"
	r.own(manager.Options{}, empty(r.kind))
	r.start()
	testutil.Eventually(t, "the missing kind is logged", func() error {
		if len(r.logs.Lines("Cannot watch the clusters' owners")) != 1 {
			return errors.New(r.logs.String())
		}
		return nil
	})
	r.install()
	r.createOwner(false) // Only Cluster API's kind has a gate by default.
	r.awaitState(etcdpool.StateConnected)
}

func TestUnusableOwnerOptionsAreRefused(t *testing.T) {
	t.Parallel()
	metadata := &metav1.PartialObjectMetadata{}
	metadata.SetGroupVersionKind(clusterKind)
	mgrOptions := manager.Options{}
	mgrOptions.Metrics.BindAddress = "0"
	mgr := testutil.Must(manager.New(testutil.SharedAPIServer(t).AdminConfig(), mgrOptions))
	for want, options := range map[string]kcpadapter.Options{
		"set Options.Owner":    {Ready: kcpadapter.InfrastructureProvisioned},
		"the manager's scheme": {Owner: &typedCluster{}},
		"set Options.Ready":    {Owner: metadata},
	} {
		if _, err := kcpadapter.NewPool(mgr, options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error that says %q", err, want)
		}
	}
}

type typedCluster struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Status            struct {
		Initialization struct {
			InfrastructureProvisioned *bool `json:"infrastructureProvisioned,omitempty"`
		} `json:"initialization,omitzero"`
	} `json:"status,omitzero"`
}

func (c *typedCluster) DeepCopyObject() runtime.Object { return new(*c) }

func TestInfrastructureProvisioned(t *testing.T) {
	t.Parallel()
	typed := &typedCluster{}
	typed.Status.Initialization.InfrastructureProvisioned = new(true)
	withStatus := func(json string) client.Object { return parse(`{"kind": "Cluster", "status": ` + json + `}`) }
	for name, c := range map[string]struct {
		cluster client.Object
		want    bool
	}{
		"typed":                  {typed, true},
		"typed, no status":       {&typedCluster{}, false},
		"unstructured":           {withStatus(`{"initialization": {"infrastructureProvisioned": true}}`), true},
		"v1beta1":                {withStatus(`{"infrastructureReady": true}`), true},
		"only the control plane": {withStatus(`{"initialization": {"controlPlaneInitialized": true}}`), false},
		"malformed":              {withStatus(`{"initialization": "yes"}`), false},
	} {
		if got := kcpadapter.InfrastructureProvisioned(c.cluster); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
