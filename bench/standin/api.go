package standin

import (
	"net/http"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	systemPath = "/api/v1/namespaces/" + metav1.NamespaceSystem
	podsPath   = systemPath + "/pods"
	nodesPath  = "/api/v1/nodes"
)

func (c *Cluster) serveAPI(w http.ResponseWriter, r *http.Request) {
	path := r.URL.Path
	if member, ok := tunnelTarget(path); ok && r.Method == http.MethodGet {
		c.fleet.count("get pods/portforward")
		c.serveTunnel(w, r, member)
		return
	}
	setServerHeaders(w.Header())
	document, isDocument := c.fleet.documents[path]
	switch {
	case r.Method != http.MethodGet:
		c.refuse(w, r, http.StatusMethodNotAllowed, metav1.StatusReasonMethodNotAllowed)
	case isDocument:
		c.fleet.count("get " + path)
		w.Header().Set("Content-Type", document.ContentType)
		_, _ = w.Write(document.Body) // A failed write means that the client has left.
	case path == systemPath:
		c.fleet.count("get namespaces")
		respond(w, r, http.StatusOK, new(c.systemNamespace()))
	case path == nodesPath:
		c.serveNodes(w, r)
	case path == podsPath:
		c.servePods(w, r)
	default:
		c.refuse(w, r, http.StatusNotFound, metav1.StatusReasonNotFound)
	}
}

// setServerHeaders adds what kube-apiserver does, which a client has to decode.
func setServerHeaders(header http.Header) {
	header.Set("Audit-Id", string(uuid.NewUUID()))
	header.Set("Cache-Control", "no-cache, private")
	header.Set("X-Kubernetes-Pf-Flowschema-Uid", "00000000-0000-4000-8000-000000000001")
	header.Set("X-Kubernetes-Pf-Prioritylevel-Uid", "00000000-0000-4000-8000-000000000002")
}

func (c *Cluster) serveNodes(w http.ResponseWriter, r *http.Request) {
	nodes, err := selected(r, c.fleet.objects.nodes)
	switch {
	case err != nil:
		c.refuse(w, r, http.StatusBadRequest, metav1.StatusReasonBadRequest)
	case isWatch(r):
		c.fleet.count("watch nodes")
		c.nodeWatches.Add(1)
		serveWatch(c, w, r, nodes, &corev1.Node{TypeMeta: coreKind("Node")})
	default:
		c.fleet.count(listVerb(r) + " nodes")
		respond(w, r, http.StatusOK, &corev1.NodeList{TypeMeta: coreKind("NodeList"), ListMeta: c.listMeta(), Items: nodes})
	}
}

func (c *Cluster) servePods(w http.ResponseWriter, r *http.Request) {
	pods, err := selected(r, c.fleet.objects.pods)
	switch {
	case err != nil:
		c.refuse(w, r, http.StatusBadRequest, metav1.StatusReasonBadRequest)
	case isWatch(r):
		c.fleet.count("watch pods")
		serveWatch(c, w, r, pods, &corev1.Pod{TypeMeta: coreKind("Pod")})
	default:
		c.fleet.count(listVerb(r) + " pods")
		respond(w, r, http.StatusOK, &corev1.PodList{TypeMeta: coreKind("PodList"), ListMeta: c.listMeta(), Items: pods})
	}
}

// object is a pointer to a Node or a Pod.
type object[T any] interface {
	*T
	metav1.Object
	runtime.Object
}

// isMark reports whether a request is a follower's list that matches nothing.
func isMark(r *http.Request) bool {
	return strings.Contains(r.URL.Query().Get("fieldSelector"), "metadata.name=etcdpool-mark")
}

// listVerb names a list as the rig's audit log does.
func listVerb(r *http.Request) string {
	if isMark(r) {
		return "mark"
	}
	return "list"
}

// selected returns the objects that match a request's label selector. A mark matches none.
func selected[T any, P object[T]](r *http.Request, all []T) (matching []T, _ error) {
	selector, err := labels.Parse(r.URL.Query().Get("labelSelector"))
	if err != nil || isMark(r) {
		return nil, err
	}
	for i := range all {
		if selector.Matches(labels.Set(P(&all[i]).GetLabels())) {
			matching = append(matching, all[i])
		}
	}
	return matching, nil
}

func (c *Cluster) listMeta() metav1.ListMeta {
	return metav1.ListMeta{ResourceVersion: strconv.FormatInt(c.fleet.revision(), 10)}
}

// refuse counts the request too, so that whatever a stand-in lacks comes to light.
func (c *Cluster) refuse(w http.ResponseWriter, r *http.Request, code int, reason metav1.StatusReason) {
	c.fleet.count("refused " + r.Method + " " + r.URL.Path)
	respond(w, r, code, &metav1.Status{
		TypeMeta: coreKind("Status"), Status: metav1.StatusFailure, Code: int32(code), Reason: reason,
		Message: "a stand-in cannot serve " + r.Method + " " + r.URL.RequestURI(),
	})
}

// encoding chooses protobuf if that is the client's first choice, and else JSON.
func encoding(r *http.Request) runtime.SerializerInfo {
	mediaType := runtime.ContentTypeJSON
	if strings.HasPrefix(r.Header.Get("Accept"), runtime.ContentTypeProtobuf) {
		mediaType = runtime.ContentTypeProtobuf
	}
	info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), mediaType) // client-go has both.
	return info
}

func respond(w http.ResponseWriter, r *http.Request, code int, body runtime.Object) {
	info := encoding(r)
	w.Header().Set("Content-Type", info.MediaType)
	w.WriteHeader(code)
	_ = info.Serializer.Encode(body, w) // A failed write means that the client has left.
}
