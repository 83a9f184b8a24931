package kcpadapter

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
)

func TestTombstoneIsADeleteOfUnknownState(t *testing.T) {
	t.Parallel()
	var got event.TypedDeleteEvent[*corev1.Node]
	w := NewWatcher(nil, "nodes", &corev1.Node{}, func(types.NamespacedName) handler.TypedEventHandler[*corev1.Node, string] {
		return handler.TypedFuncs[*corev1.Node, string]{
			DeleteFunc: func(_ context.Context, e event.TypedDeleteEvent[*corev1.Node], _ workqueue.TypedRateLimitingInterface[string]) {
				got = e
			},
		}
	})
	w.ctx = t.Context()
	node := &corev1.Node{}
	(&feed[*corev1.Node, string]{watcher: w}).OnDelete(toolscache.DeletedFinalStateUnknown{Obj: node})
	if got.Object != node || !got.DeleteStateUnknown {
		t.Errorf("the handler got %+v", got)
	}
}
