package kcpadapter_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

type requestSpy struct {
	next http.RoundTripper
	see  func(*http.Request)
}

func (s requestSpy) RoundTrip(req *http.Request) (*http.Response, error) {
	s.see(req)
	return s.next.RoundTrip(req)
}

func TestWatchAsksOnlyForMetadataInItsNamespaces(t *testing.T) {
	t.Parallel()
	r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
	collection := "/api/v1/namespaces/" + r.Key.Namespace + "/secrets"
	var watches atomic.Int32
	config := r.API.AdminConfig()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return requestSpy{next, func(req *http.Request) {
			path, query, accept := req.URL.Path, req.URL.Query(), req.Header.Get("Accept")
			switch {
			case !strings.Contains(path, "/secrets"), path == collection+"/"+r.KubeconfigSecret().Name:
			case path != collection, query.Has("labelSelector"), !strings.Contains(accept, "as=PartialObjectMetadata"):
				t.Errorf("asked for %s as %s", req.URL, accept)
			case query.Has("watch"):
				watches.Add(1)
			}
		}}
	})
	r.manage(config, manager.Options{}, kcpadapter.Options{Namespaces: []string{r.Key.Namespace}})
	r.start()
	testutil.NoError(t, r.callAPI(t.Context()))
	testutil.EventuallyEqual(t, "a watch has begun", func() bool { return watches.Load() > 0 }, true)
	_, to := r.move()
	r.awaitEndpoint(to)
}
