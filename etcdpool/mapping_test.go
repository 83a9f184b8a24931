package etcdpool_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestALateDiscoveryAnswerFromAReplacedClusterIsNotKept(t *testing.T) {
	t.Parallel()
	const discoveryPath = "/apis/example.com/v1"
	widget := schema.GroupKind{Group: "example.com", Kind: "Widget"}
	// Each cluster has its own name for the resource.
	serving := func(uid string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != discoveryPath {
				clusterWithUID(uid)(w, r)
				return
			}
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"kind": "APIResourceList", "groupVersion": "example.com/v1", "resources": [{"name": "%swidgets", "kind": "Widget"}]}`, uid)
		}
	}
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t)
		b.handle("old", serving("old"))
		b.handle("new", serving("new"))
		b.publish(b.secret("old"))
		mapper := b.live().RESTMapper()
		discovery := b.stallAnswer(discoveryPath)
		late := inBackground(t, func() error { return errOf(mapper.RESTMapping(widget, "v1")) })
		discovery.await("discovery")

		b.publish(b.secret("new"))
		b.settle()
		wantEqual(t, "the token in use", testutil.Must(b.pool.RESTConfig(t.Context(), b.Key)).BearerToken, "new")
		discovery.release()
		_ = late() // It began before the change, so either cluster may answer it.

		mapping, err := mapper.RESTMapping(widget, "v1")
		testutil.NoError(t, err)
		wantEqual(t, "resource", mapping.Resource.Resource, "newwidgets")
	})
}
