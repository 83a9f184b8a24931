package kcpadapter

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/metadata"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// maxEarlyReads bounds secretWatch.early, in case the watch never syncs. The
// pool's periodic read notices the deletion of any Secret that did not fit.
const maxEarlyReads = 10_000

// secretWatch follows the Secrets of one namespace, or of all.
type secretWatch struct {
	namespace string
	secrets   metadata.ResourceInterface
	log       logr.Logger
	failing   atomic.Bool

	mu sync.Mutex
	// early holds the Secrets that the pool read before the first list, and is nil after that list. A
	// Secret that is deleted between the read and the list causes no event, so run checks for each of them.
	early map[types.NamespacedName]struct{}
}

// newSecretWatches returns at least one watch. No two of them overlap.
func newSecretWatches(mgr manager.Manager, namespaces []string, log logr.Logger) ([]*secretWatch, error) {
	for _, namespace := range namespaces {
		if faults := validation.IsDNS1123Label(namespace); len(faults) > 0 {
			return nil, fmt.Errorf("%q in Options.Namespaces is no namespace's name (to watch all, list none): %s", namespace, strings.Join(faults, "; "))
		}
	}
	if len(namespaces) == 0 {
		namespaces = []string{metav1.NamespaceAll}
	}
	client, err := metadata.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return nil, fmt.Errorf("making the client that watches Secrets: %w", err)
	}
	var watches []*secretWatch
	for _, namespace := range slices.Compact(slices.Sorted(slices.Values(namespaces))) {
		w := &secretWatch{
			namespace: namespace,
			secrets:   client.Resource(corev1.SchemeGroupVersion.WithResource("secrets")).Namespace(namespace),
			log:       log,
			early:     map[types.NamespacedName]struct{}{},
		}
		if namespace != metav1.NamespaceAll {
			w.log = log.WithValues("namespace", namespace)
		}
		watches = append(watches, w)
	}
	return watches, nil
}

// run calls changed for each Secret that may have changed, until ctx ends.
func (w *secretWatch) run(ctx context.Context, changed func(types.NamespacedName)) {
	notify := func(obj any) {
		if name, err := toolscache.DeletionHandlingObjectToName(obj); err == nil {
			changed(name.AsNamespacedName())
		}
	}
	informer := toolscache.NewSharedInformer(&toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return w.secrets.List(ctx, options)
		},
		WatchFuncWithContext: w.watch,
	}, &metav1.PartialObjectMetadata{}, 0)

	// These three fail only on an informer that has been started.
	_ = informer.SetTransform(keepIdentity)
	_ = informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, _ *toolscache.Reflector, err error) { w.failed(ctx, err) })
	_, _ = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		// The adds of the first list are reported too, because a Secret may have changed since the pool read it.
		AddFunc:    notify,
		DeleteFunc: notify,
		UpdateFunc: func(before, after any) {
			// When the informer lists again, it reports an update for every Secret. Skip those that have not changed.
			b, a := before.(metav1.Object), after.(metav1.Object)
			if b.GetResourceVersion() != a.GetResourceVersion() || b.GetUID() != a.GetUID() {
				notify(after)
			}
		},
	})

	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { informer.RunWithContext(logr.NewContext(ctx, w.log.V(4))) })
	if !toolscache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return
	}
	for secret := range w.takeEarly() {
		if _, listed, _ := informer.GetStore().GetByKey(secret.String()); !listed {
			changed(secret)
		}
	}
}

// keepIdentity drops all of a Secret's metadata except its namespace, name, UID and version. The rest could hold
// credentials: kubectl apply, for example, copies a Secret's data into an annotation.
func keepIdentity(obj any) (any, error) {
	if secret, ok := obj.(*metav1.PartialObjectMetadata); ok {
		secret.ObjectMeta = metav1.ObjectMeta{
			Namespace: secret.Namespace, Name: secret.Name, UID: secret.UID, ResourceVersion: secret.ResourceVersion,
		}
	}
	return obj, nil
}

func (w *secretWatch) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	events, err := w.secrets.Watch(ctx, options)
	if err != nil {
		return events, err
	}
	wasFailing := w.failing.Swap(false)
	if wasFailing {
		w.log.Info("Watching Secrets again")
	}
	return events, nil
}

// failed logs the first of a run of failures. The informer backs off and retries.
func (w *secretWatch) failed(ctx context.Context, err error) {
	if ctx.Err() != nil || apierrors.IsResourceExpired(err) {
		return
	}
	wasFailing := w.failing.Swap(true)
	if wasFailing {
		return
	}
	details := []any{"cause", err.Error()}
	if apierrors.IsForbidden(err) {
		details = append(details, "remedy", "allow list and watch on Secrets, or set kcpadapter.Options.Namespaces to where they are allowed")
	}
	w.log.Info("Cannot watch Secrets: changes are found when a connection fails, and by the periodic read", details...)
}

func (w *secretWatch) noteRead(secret types.NamespacedName) {
	if w.namespace != metav1.NamespaceAll && w.namespace != secret.Namespace {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.early != nil && len(w.early) < maxEarlyReads {
		w.early[secret] = struct{}{}
	}
}

func (w *secretWatch) takeEarly() map[types.NamespacedName]struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	early := w.early
	w.early = nil
	return early
}

// notingSource tells the watches which Secrets the pool reads.
type notingSource struct {
	source  kubeconfig.Source
	watches []*secretWatch
}

func (s notingSource) Read(ctx context.Context, req kubeconfig.Request) (map[string][]byte, error) {
	for _, w := range s.watches {
		w.noteRead(req.Secret)
	}
	return s.source.Read(ctx, req)
}
