package kcpadapter_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestAChangeToAnOwnersSpecOrLabelsRunsProfileFor(t *testing.T) {
	t.Parallel()
	dropSpec := func(object any) (any, error) {
		unstructured.RemoveNestedField(object.(*unstructured.Unstructured).Object, "spec")
		return object, nil
	}
	dropGeneration := func(object any) (any, error) {
		object.(client.Object).SetGeneration(0)
		return object, nil
	}
	for name, tc := range map[string]struct {
		cache        cache.Options
		onlyMetadata bool
	}{
		"a whole owner":      {},
		"with no spec":       {cache: cache.Options{DefaultTransform: dropSpec}},
		"with no generation": {cache: cache.Options{DefaultTransform: dropGeneration}},
		"only metadata":      {onlyMetadata: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newOwnedRig(t)
			var owner client.Object = empty(r.kind)
			ignored := []string{`{"metadata": {"annotations": {"a": "b"}}}`, `{"status": {"phase": "a"}}`}
			if tc.onlyMetadata {
				r.kind.Group = r.ID + ".example.com" // Cluster API's kind needs more than metadata.
				r.install()
				owner = &metav1.PartialObjectMetadata{}
				owner.GetObjectKind().SetGroupVersionKind(r.kind)
				ignored = ignored[:1] // This kind has no status subresource.
			}
			r.ignoreSecrets()
			r.own(manager.Options{Cache: tc.cache}, owner)
			r.createOwner(true)
			r.start()
			r.awaitState(etcdpool.StateConnected)

			reads, sockets := r.reads.Load(), r.Relay().Accepted()
			for _, patch := range ignored {
				testutil.EventuallyEqual[any](t, "the update is seen", r.judged.Load, r.patch(patch))
			}
			for _, patch := range []string{`{"spec": {"a": 1}}`, `{"spec": {"a": 2}}`, `{"metadata": {"labels": {"a": "b"}}}`, `{"metadata": {"labels": null}}`} {
				r.wantReason("")
				if n := r.reads.Load(); n != reads {
					t.Fatalf("ProfileFor has run %d times before %s, want %d", n, patch, reads)
				}
				r.patch(patch)
				reads++
				testutil.EventuallyEqual(t, "runs of ProfileFor after "+patch, r.reads.Load, reads)
			}
			if n := r.Relay().Accepted() - sockets; n != 0 {
				t.Errorf("the same profile has opened %d sockets", n)
			}
		})
	}
}
