package apiclient

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/follow"
)

// This file keeps a caller's own watch from resuming across a restore, after which the server reuses versions. If a
// watch stops, and a break follows that is long enough for a restore, a new watch from the same version is told that
// the version has expired. Every client understands that answer, and lists again.

// maxStops bounds how many positions are remembered, since some watches are never resumed.
const maxStops = 1024

// refusalSpan is how long watches from a doubtful position are told that their version has expired, counted from the
// first refusal. It is longer than client-go's longest backoff, so that a retry is refused too. It is finite so that a
// caller who keeps getting the same version from a cache is not refused for ever.
const refusalSpan = 2 * time.Minute

// position is a point from which a watch can resume: a resource, and a resourceVersion.
type position struct{ groupVersion, resource, version string }

func positionOf(req *http.Request, version string) position {
	path := parsePath(req.URL.Path)
	return position{path.groupVersion, path.resource(), version}
}

// resumesFrom returns the position from which a watch request resumes. The version is empty for a watch that begins
// with the present state.
func resumesFrom(req *http.Request) position {
	query := req.URL.Query()
	if query.Get("resourceVersion") == "0" || query.Get("sendInitialEvents") == "true" {
		return positionOf(req, "")
	}
	return positionOf(req, query.Get("resourceVersion"))
}

// stop records that a watch ended at a position, or failed to begin there.
type stop struct {
	// heard is when the server was last heard from before the watch stopped.
	heard time.Time
	// breaks is the API link's count of breaks at that time.
	breaks int
	// refused is when a watch from the position was first turned away, or zero.
	refused time.Time
}

// stops holds the positions from which callers' watches may resume.
type stops struct {
	mu sync.Mutex
	at map[position]stop
}

// record remembers a stop at p. An earlier stop at p is overwritten only if replace is set. If there are then more than
// maxStops, the oldest stop is dropped.
func (s *stops) record(p position, latest stop, replace bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.at[p]; p.version == "" || known && !replace {
		return
	}
	s.at[p] = latest
	if len(s.at) > maxStops {
		for other, earlier := range s.at {
			if earlier.heard.Before(s.at[p].heard) {
				p = other
			}
		}
		delete(s.at, p)
	}
}

func (s *stops) forget(p position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.at, p)
}

// inDoubt reports whether a watch from p must be refused, because the cluster may have been restored since a watch
// stopped there. breaks is the API link's present count of breaks, and resumed is the end of this process's latest long
// pause. The refusals end after refusalSpan.
func (s *stops) inDoubt(p position, breaks int, resumed time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	last, known := s.at[p]
	longBreak := last.breaks != breaks && time.Since(last.heard) >= follow.ShortestRestore
	// What was heard just after a pause may have been sent before it, so that counts as before the pause too.
	paused := last.heard.Before(resumed.Add(follow.ShortestRestore))
	if !known || !longBreak && !paused {
		return false
	}
	last.refused = cmp.Or(last.refused, time.Now())
	s.at[p] = last
	return time.Since(last.refused) < refusalSpan
}

// noteRead forgets the stops at all versions in the response to a get or a list. The server has just given out those
// versions, so they belong to the present history, whatever the same numbers meant before a restore.
func (s *stops) noteRead(req *http.Request, resp *http.Response) {
	s.mu.Lock()
	awaited := false
	for p := range s.at {
		awaited = awaited || p == positionOf(req, p.version)
	}
	s.mu.Unlock()
	if !awaited {
		return
	}
	list := metav1.PartialObjectMetadataList{}
	if len(parsePath(req.URL.Path).rest) == 1 {
		decodeMetadata(bodyOf(resp), &list)
	} else {
		list.Items = make([]metav1.PartialObjectMetadata, 1)
		decodeMetadata(bodyOf(resp), &list.Items[0])
	}
	s.forget(positionOf(req, list.ResourceVersion))
	for _, item := range list.Items {
		s.forget(positionOf(req, item.ResourceVersion))
	}
}

// expired returns the response of a watch that ends with 410 Gone, as a watch from a compacted version does.
func expired(req *http.Request) *http.Response {
	status := apierrors.NewResourceExpired("the cluster was out of reach, and may have been restored: list again").Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	event, _ := json.Marshal(metav1.WatchEvent{Type: string(watch.Error), Object: runtime.RawExtension{Object: &status}}) // Encoding this cannot fail.
	return &http.Response{
		StatusCode: http.StatusOK, Request: req, ContentLength: -1,
		Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}}, Body: io.NopCloser(bytes.NewReader(event)),
	}
}

// track wraps the response of a caller's watch, so as to record the position at which the watch stops.
func (s *stops) track(req *http.Request, resp *http.Response, call *cluster.Call) {
	from := resumesFrom(req)
	s.forget(from)
	body := &trackedWatch{ReadCloser: resp.Body, protobuf: isProtobuf(resp)}
	if events, framed := resp.Body.(*eventStream); framed {
		events.passed = body.note
	}
	body.ended = func() {
		from.version = cmp.Or(body.lastVersion(), from.version)
		s.record(from, stop{heard: call.Conn.API.LastRead(), breaks: call.Breaks}, true)
	}
	resp.Body = body
}

// trackedWatch is the body of a watch. It keeps the last whole event that it has passed on.
type trackedWatch struct {
	io.ReadCloser
	protobuf      bool
	last, partial []byte
	ended         func()
}

func (w *trackedWatch) Read(p []byte) (int, error) {
	n, err := w.ReadCloser.Read(p)
	if err != nil {
		w.ended()
	}
	return n, err
}

func (w *trackedWatch) note(piece []byte, whole bool) {
	if w.partial = append(w.partial, piece...); whole {
		w.last, w.partial = w.partial, nil
	}
}

// lastVersion returns the version of the last event, or "" if there is no event or it has no version.
func (w *trackedWatch) lastVersion() string {
	var event metav1.WatchEvent
	if w.protobuf {
		_ = event.Unmarshal(w.last[min(lengthPrefix, len(w.last)):])
	} else {
		_ = json.Unmarshal(w.last, &event)
	}
	var object metav1.PartialObjectMetadata
	decodeMetadata(event.Object.Raw, &object)
	return object.ResourceVersion
}
