package apiclient

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// writeLog sums up the writes of a cluster's clients, for ReadOwnWrites.
type writeLog struct {
	mu sync.Mutex
	// breaks is the API link's count of breaks when the logged writes ended. The first write after a later break
	// empties the log. The old entries are not needed, since any proof from after the break is newer than they are.
	// They could also do harm: after a restore, their versions may be higher than any that the server has.
	breaks  int
	byScope map[writeScope]follow.Writes
}

// maxWriteScopes is how many entries a writeLog has before it drops old ones.
const maxWriteScopes = 64

// writeScope is a resource in one namespace, or in all namespaces if namespace is empty. It leaves out the API group,
// since two groups can serve the same objects, as the core group and events.k8s.io do.
type writeScope struct{ resource, namespace string }

// Writes returns the writes to a resource, in one namespace or in all, that a cached read must see.
func (c *Client) Writes(resource, namespace string) follow.Writes {
	if !c.options.ReadOwnWrites { // Nothing is logged, so spare cached reads the lock.
		return follow.Writes{}
	}
	c.writes.mu.Lock()
	defer c.writes.mu.Unlock()
	return c.writes.byScope[writeScope{resource, namespace}]
}

// noteWrite records a request that has ended, if it may have changed something.
func (c *Client) noteWrite(req *http.Request, resp *http.Response, err error) {
	if req.Method == http.MethodGet {
		return
	}
	path := parsePath(req.URL.Path)
	if path.resource() == "" || req.URL.Query().Has("dryRun") {
		return
	}
	deletesAll := req.Method == http.MethodDelete && len(path.rest) == 1
	var version string
	switch failure, unreached := remoteerr.Find(err); {
	case unreached && !failure.MaybeSent:
		return
	case err != nil:
	case resp.StatusCode/100 == 4 && !deletesAll:
		// A 4xx means that nothing has changed, except that the delete of a collection may have failed halfway.
		return
	case resp.StatusCode/100 == 2 && req.Method != http.MethodDelete:
		version = writtenVersion(resp)
	}

	breaks := c.cluster.Snapshot().API.Breaks
	c.writes.mu.Lock()
	defer c.writes.mu.Unlock()
	if c.writes.byScope == nil || breaks > c.writes.breaks {
		c.writes.breaks, c.writes.byScope = breaks, map[writeScope]follow.Writes{}
	}
	now := time.Now()
	// Drop the writes that are older than MaxStaleness. Every cached read must see those anyway.
	if len(c.writes.byScope) >= maxWriteScopes {
		maps.DeleteFunc(c.writes.byScope, func(_ writeScope, w follow.Writes) bool { return now.Sub(w.Latest) > c.options.MaxStaleness })
	}
	for _, scope := range []writeScope{{path.resource(), path.namespace}, {path.resource(), ""}} {
		c.writes.byScope[scope] = c.writes.byScope[scope].With(now, version)
	}
}

// protobufMagic begins a body in Kubernetes' protobuf encoding.
const protobufMagic = "k8s\x00"

// writtenVersion returns the version of the object in a response, or "" if that version may not be the one that the
// write made. For example, an update that removes the last finalizer deletes the object, and the response has the
// version from before the update.
func writtenVersion(resp *http.Response) string {
	var object metav1.PartialObjectMetadata
	// The response of the scale subresource has no DeletionTimestamp, even if its object is being deleted. Its version
	// can be used all the same, because a write to that subresource cannot remove a finalizer.
	if !decodeMetadata(bodyOf(resp), &object) || object.Kind == "Status" || object.DeletionTimestamp != nil {
		return ""
	}
	return object.ResourceVersion
}

// bodyOf returns the body of a response that is already in memory, and leaves the body to be read again.
func bodyOf(resp *http.Response) []byte {
	body, _ := io.ReadAll(resp.Body)
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return body
}

// metadata is a type that holds the metadata of any object, or of any list.
type metadata interface {
	runtime.Object
	Unmarshal(protobuf []byte) error
}

// decodeMetadata reads JSON or protobuf, and reports whether the data was either.
func decodeMetadata(data []byte, into metadata) bool {
	message, isProtobuf := bytes.CutPrefix(data, []byte(protobufMagic))
	if !isProtobuf {
		return json.Unmarshal(data, into) == nil
	}
	var envelope runtime.Unknown
	if envelope.Unmarshal(message) != nil {
		return false
	}
	into.GetObjectKind().SetGroupVersionKind(envelope.GroupVersionKind())
	return into.Unmarshal(envelope.Raw) == nil
}
