package apiconn

import (
	"context"
	"errors"
	"net/http"
	"net/url"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

var errNoSharedSocket = errors.New("the list would not share the socket of the proof")

// ListPods lists a route's pods from the server's memory, during [Conn.Prove] and
// on the same socket, so that the proof holds for the list too.
func (c *Conn) ListPods(ctx context.Context, route state.PodRoute) (*corev1.PodList, error) {
	select {
	case <-c.secured:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if !c.OneSocket() {
		return nil, errNoSharedSocket
	}
	target := url.URL{
		Path:     "/api/v1/namespaces/" + route.Namespace + "/pods",
		RawQuery: url.Values{"labelSelector": {route.Selector}, "resourceVersion": {"0"}}.Encode(),
	}
	resp, body, err := c.get(ctx, target.String(), runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON) //nolint:bodyclose // get does.
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK || !Describe(resp, body).Kubernetes {
		return nil, errors.New(resp.Status)
	}
	list := &corev1.PodList{}
	return list, runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), body, list)
}
