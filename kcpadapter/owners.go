package kcpadapter

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// ownerRetry is how long to wait before asking again for the owners' informer, and before checkOwner repeats a Connect
// that its own refusal may have undone. It is also the delay before dropHidden forgets a cluster, during which callers
// can still learn why the cluster is refused.
const ownerRetry = time.Second

// owners ties each cluster's life in the pool to that of its owner.
//
// A change to an owner is recorded in known before the pool is told of it, and the pool
// calls checkOwner before it dials. So a call that races with the change cannot undo it.
type owners struct {
	mgr     manager.Manager
	options Options
	kind    string
	pool    *etcdpool.Pool // set before the pool is used
	synced  atomic.Bool    // set once the informer has delivered its first list

	mu    sync.Mutex
	known map[types.NamespacedName]ownerState
}

// ownerState is all that matters about an owner. The zero value is "no owner".
type ownerState struct {
	uid     types.UID
	refusal remoteerr.Reason // NotReady, NotManaged or none
	listed  bool             // set if the informer has shown the owner, and so will report its changes
	spec    ownerSpec        // zero if there is no ProfileFor
}

func newOwners(mgr manager.Manager, options Options) (*owners, error) {
	gvk, err := apiutil.GVKForObject(options.Owner, mgr.GetScheme())
	if err != nil {
		return nil, fmt.Errorf("finding the kind of Options.Owner (add its type to the manager's scheme, or set its apiVersion and kind): %w", err)
	}
	if options.Ready == nil && gvk.GroupKind() == clusterAPICluster {
		if _, ok := options.Owner.(*metav1.PartialObjectMetadata); ok {
			return nil, errors.New("a Cluster's metadata does not say whether it is provisioned: make Options.Owner typed or unstructured, or set Options.Ready")
		}
		options.Ready = InfrastructureProvisioned
	}
	options.Owner = options.Owner.DeepCopyObject().(client.Object)
	return &owners{mgr: mgr, options: options, kind: gvk.Kind, known: map[types.NamespacedName]ownerState{}}, nil
}

func (o *owners) judge(owner client.Object) ownerState {
	s := ownerState{uid: owner.GetUID()}
	if o.options.Pool.ProfileFor != nil {
		s.spec = specOf(owner)
	}
	switch {
	case o.options.Filter != nil && !o.options.Filter(owner):
		s.refusal = remoteerr.NotManaged
	case o.options.Ready != nil && !o.options.Ready(owner):
		s.refusal = remoteerr.NotReady
	}
	return s
}

// run adds a handler for changes to the owners, waits until this replica is the leader, and then connects the clusters
// that are ready. It returns early if ctx ends. The handler outlives run, and stays for as long as the manager's cache
// runs.
func (o *owners) run(ctx context.Context, log logr.Logger) {
	// Add the owners' informer only after the manager's cache has started. The manager waits at start-up for every
	// informer that was added earlier, so it would hang if the owners could not be listed.
	if !o.mgr.GetCache().WaitForCacheSync(ctx) {
		return
	}
	registration, err := o.register(ctx)
	if err != nil && ctx.Err() == nil {
		log.Error(err, "Cannot watch the clusters' owners, and will keep trying: is their kind installed?", "kind", o.kind)
	}
	for delay := ownerRetry; err != nil; delay = min(2*delay, 10*ownerRetry) {
		task.Pause(ctx, delay, nil)
		if ctx.Err() != nil {
			return
		}
		registration, err = o.register(ctx)
	}
	if !toolscache.WaitForCacheSync(ctx.Done(), registration.HasSynced) {
		return
	}
	o.synced.Store(true)
	for key, s := range o.snapshot() {
		if !s.listed {
			// readLive has seen this owner, but the informer has not. If the owner was deleted before the first list,
			// no event will say so. A refresh makes checkOwner look for the owner again.
			o.pool.Refresh(key)
		}
	}
	if task.Pause(ctx, task.Never, o.mgr.Elected()) {
		for key := range o.snapshot() {
			o.connect(key)
		}
	}
}

func (o *owners) register(ctx context.Context) (toolscache.ResourceEventHandlerRegistration, error) {
	informer, err := o.mgr.GetCache().GetInformer(ctx, o.options.Owner, cache.BlockUntilSynced(false))
	if err != nil {
		return nil, err
	}
	return informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    o.changed,
		UpdateFunc: func(_, owner any) { o.changed(owner) },
		DeleteFunc: o.deleted,
	})
}

func (o *owners) snapshot() map[types.NamespacedName]ownerState {
	o.mu.Lock()
	defer o.mu.Unlock()
	return maps.Clone(o.known)
}

func (o *owners) stateOf(key types.NamespacedName) ownerState {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.known[key]
}

func (o *owners) changed(object any) {
	owner, ok := object.(client.Object)
	if !ok {
		return
	}
	key, now := client.ObjectKeyFromObject(owner), o.judge(owner)
	now.listed = true
	o.mu.Lock()
	before, had := o.known[key]
	o.known[key] = now
	o.mu.Unlock()

	switch {
	case now == before:
		return
	case !had:
	case now.uid == before.uid && now.refusal == before.refusal:
		if now.refusal == "" && now.spec.changedFrom(before.spec) {
			o.pool.Refresh(key)
		}
		if before.listed {
			return
		}
	case now.uid != before.uid, now.refusal == remoteerr.NotManaged:
		o.pool.Forget(key)
	default:
		o.pool.Refresh(key)
	}
	o.connect(key)
}

func (o *owners) deleted(object any) {
	name, err := toolscache.DeletionHandlingObjectToName(object)
	if err != nil {
		return
	}
	o.mu.Lock()
	delete(o.known, name.AsNamespacedName())
	o.mu.Unlock()
	o.pool.Forget(name.AsNamespacedName())
}

// connect has the pool keep a cluster connected, if the cluster's owner is ready and this replica is the leader.
func (o *owners) connect(key types.NamespacedName) {
	select {
	case <-o.mgr.Elected():
		if s := o.stateOf(key); s.listed && s.refusal == "" {
			_ = o.pool.Connect(key) // It fails only if the cluster or the pool has just ended.
		}
	default:
	}
}

// profileFor fails if checkOwner refuses the cluster. Otherwise it returns the profile that the user has chosen.
func (o *owners) profileFor(ctx context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
	if err := o.checkOwner(ctx, key); err != nil {
		return etcdpool.Profile{}, err
	}
	if choose := o.options.Pool.ProfileFor; choose != nil {
		return choose(ctx, key)
	}
	return o.options.Pool.Profile, nil
}

// checkOwner returns why a cluster may not be dialled, or nil.
func (o *owners) checkOwner(ctx context.Context, key types.NamespacedName) (err error) {
	s := o.stateOf(key)
	if !s.listed {
		s, err = o.readLive(ctx, key)
		if err != nil {
			return err
		}
	}
	switch {
	case s == ownerState{}:
		// The reason Closed makes the pool end the cluster. If an owner has appeared meanwhile, ending
		// the cluster undoes the Connect that was made for that owner, so connect again a little later.
		time.AfterFunc(ownerRetry, func() { o.connect(key) })
		return remoteerr.New(remoteerr.APIServer, remoteerr.Closed, fmt.Errorf("the %s that owns it is gone", o.kind))
	case s.refusal == remoteerr.NotManaged:
		if !s.listed && o.synced.Load() {
			time.AfterFunc(ownerRetry, func() { o.dropHidden(key) })
		}
		return remoteerr.New(remoteerr.APIServer, s.refusal, fmt.Errorf("this replica's filter leaves out the %s that owns it", o.kind))
	case s.refusal == remoteerr.NotReady:
		return remoteerr.New(remoteerr.APIServer, s.refusal, fmt.Errorf("the %s that owns it is not ready yet", o.kind))
	}
	return nil
}

// dropHidden forgets a cluster that was asked for although its owner is outside both the filter and
// the manager's cache. That happens if a reconcile was under way when the owner's label changed. No
// informer event would end such a cluster, and the pool would go on reading its owner from the server.
func (o *owners) dropHidden(key types.NamespacedName) {
	o.mu.Lock()
	s := o.known[key]
	hidden := !s.listed && s.refusal == remoteerr.NotManaged
	if hidden {
		delete(o.known, key)
	}
	o.mu.Unlock()
	if hidden {
		o.pool.Forget(key)
		o.connect(key) // The owner may have come back meanwhile.
	}
}

// readLive asks the server about an owner that the informer has not shown: the owner may be gone, or the informer may
// lag or not have started.
func (o *owners) readLive(ctx context.Context, key types.NamespacedName) (ownerState, error) {
	var now ownerState
	owner := o.options.Owner.DeepCopyObject().(client.Object)
	if err := o.mgr.GetAPIReader().Get(ctx, key, owner); err == nil {
		now = o.judge(owner)
	} else if !apierrors.IsNotFound(err) {
		return now, fmt.Errorf("reading the %s that owns the cluster: %w", o.kind, err)
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	switch before, had := o.known[key]; {
	case ctx.Err() != nil: // Record nothing: the cluster may have been forgotten since the server answered.
		return now, ctx.Err()
	case before.listed:
		return before, nil
	case now == ownerState{}, had && before.uid != now.uid:
		delete(o.known, key)
		return ownerState{}, nil
	}
	o.known[key] = now
	return now, nil
}

var clusterAPICluster = schema.GroupKind{Group: "cluster.x-k8s.io", Kind: "Cluster"}

// InfrastructureProvisioned reports whether a Cluster API Cluster, typed or
// unstructured, has status.initialization.infrastructureProvisioned set, or
// status.infrastructureReady as v1beta1 calls it. It is the default of
// [Options.Ready] for that kind.
//
// It does not wait for the control plane to be initialized, because a control plane provider needs a connection to the
// cluster to find out whether it is.
func InfrastructureProvisioned(cluster client.Object) bool {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(cluster)
	if err != nil {
		return false
	}
	// A field that is missing, or is no bool, reads as false.
	provisioned, _, _ := unstructured.NestedBool(fields, "status", "initialization", "infrastructureProvisioned")
	ready, _, _ := unstructured.NestedBool(fields, "status", "infrastructureReady")
	return provisioned || ready
}
