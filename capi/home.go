package capi

import (
	"context"
	"os"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// homeWorkers is how many clusters are searched for this process's pod at once. With a single worker, a few slow
// clusters would delay the search.
const homeWorkers = 4

// home finds the cluster that this process runs in, by looking for the process's pod. It forgets the result when that
// cluster disconnects. Otherwise, if the cluster's kubeconfig were changed to lead to another cluster, the pool would
// go on dialling the in-cluster address for good.
type home struct {
	pod  types.NamespacedName
	uid  types.UID
	pool *etcdpool.Pool

	mu    sync.Mutex
	found map[types.NamespacedName]bool
}

// newHome wraps options.ProfileFor so that it sets InCluster for the cluster that home finds. It returns
// nil, and changes nothing, unless the environment identifies this process's pod and the in-cluster address.
func newHome(options *etcdpool.Options) *home {
	h := &home{
		pod:   types.NamespacedName{Namespace: os.Getenv("POD_NAMESPACE"), Name: os.Getenv("POD_NAME")},
		uid:   types.UID(os.Getenv("POD_UID")),
		found: map[types.NamespacedName]bool{},
	}
	if h.pod.Namespace == "" || h.pod.Name == "" || h.uid == "" ||
		os.Getenv("KUBERNETES_SERVICE_HOST") == "" || os.Getenv("KUBERNETES_SERVICE_PORT") == "" {
		return nil
	}
	fixed, choose := options.Profile, options.ProfileFor
	options.ProfileFor = func(ctx context.Context, cluster types.NamespacedName) (profile etcdpool.Profile, err error) {
		profile = fixed
		if choose != nil {
			profile, err = choose(ctx, cluster)
		}
		h.mu.Lock()
		defer h.mu.Unlock()
		profile.InCluster = profile.InCluster || h.found[cluster]
		return profile, err
	}
	return h
}

func (h *home) setup(mgr manager.Manager, pool *etcdpool.Pool) error {
	h.pool = pool
	c, err := controller.New("clustercache", mgr, controller.Options{
		Reconciler: kcpadapter.Wrap[reconcile.Request](h), MaxConcurrentReconciles: homeWorkers, SkipNameValidation: new(true),
	})
	if err != nil {
		return err
	}
	return c.Watch(kcpadapter.MapEvents(pool, func(_ context.Context, e etcdpool.Event) []reconcile.Request {
		if e.Node != "" {
			return nil
		}
		return []reconcile.Request{{NamespacedName: e.Cluster}}
	}))
}

func (h *home) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	here, err := h.runsIn(ctx, req.NamespacedName)
	if err != nil {
		return reconcile.Result{}, err
	}
	changed := h.record(req.NamespacedName, here)
	if changed {
		h.pool.Refresh(req.NamespacedName)
	}
	return reconcile.Result{}, nil
}

func (h *home) runsIn(ctx context.Context, cluster types.NamespacedName) (bool, error) {
	if !h.pool.Status(cluster).State.Up() {
		return false, nil
	}
	clientset, err := h.pool.Clientset(ctx, cluster)
	if err != nil {
		return false, err
	}
	pod, err := clientset.CoreV1().Pods(h.pod.Namespace).Get(ctx, h.pod.Name, metav1.GetOptions{})
	if err == nil {
		return pod.UID == h.uid, nil
	}
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return false, nil
	}
	return false, err
}

// record notes whether this process runs in a cluster, and reports whether that
// differs from what was noted before.
func (h *home) record(cluster types.NamespacedName, here bool) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := h.found[cluster]
	if here {
		h.found[cluster] = true
	} else {
		delete(h.found, cluster)
	}
	return here != before
}
