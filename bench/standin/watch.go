package standin

import (
	"cmp"
	"net/http"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/watch"
)

// These are kube-apiserver's.
const (
	bookmarkInterval = time.Minute
	// lastBookmarkLead is how long before its end a watch gets one more bookmark.
	lastBookmarkLead    = 2 * time.Second
	defaultWatchSeconds = 1800
)

func isWatch(r *http.Request) bool { return r.URL.Query().Get("watch") == "true" }

// serveWatch sends the objects if the client lacks them, and then only bookmarks,
// until the client leaves or its timeout passes. bookmark is an empty object.
func serveWatch[T any, P object[T]](c *Cluster, w http.ResponseWriter, r *http.Request, objects []T, bookmark P) {
	query, events := r.URL.Query(), newEventWriter(w, r)
	mark := func(annotations map[string]string) {
		bookmark.SetResourceVersion(c.listMeta().ResourceVersion)
		bookmark.SetAnnotations(annotations)
		events.write(watch.Bookmark, bookmark)
	}
	isWatchList := query.Get("sendInitialEvents") == "true"
	if from := query.Get("resourceVersion"); isWatchList || from == "" || from == "0" {
		for i := range objects {
			events.write(watch.Added, P(&objects[i]))
		}
	}
	if isWatchList {
		mark(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
	}

	seconds, _ := strconv.Atoi(query.Get("timeoutSeconds")) // None is 0.
	life := time.Duration(cmp.Or(seconds, defaultWatchSeconds)) * time.Second
	timeout, last, tick := time.After(life), time.After(life-lastBookmarkLead), time.Tick(bookmarkInterval)
	for events.flush() == nil {
		select {
		case <-tick:
		case <-last:
		case <-timeout:
			return
		case <-r.Context().Done():
			return
		}
		if query.Get("allowWatchBookmarks") == "true" {
			mark(nil)
		}
	}
}

// eventWriter keeps its first error for flush.
type eventWriter struct {
	response *http.ResponseController
	objects  runtime.Encoder
	events   streaming.Encoder
	err      error
}

func newEventWriter(w http.ResponseWriter, r *http.Request) *eventWriter {
	info := encoding(r)
	if info.MediaType == runtime.ContentTypeProtobuf {
		info.MediaType += ";stream=watch"
	}
	w.Header().Set("Content-Type", info.MediaType)
	return &eventWriter{
		response: http.NewResponseController(w), objects: info.Serializer,
		events: streaming.NewEncoder(info.StreamSerializer.NewFrameWriter(w), info.StreamSerializer),
	}
}

func (e *eventWriter) write(kind watch.EventType, object runtime.Object) {
	raw, err := runtime.Encode(e.objects, object)
	if err == nil {
		err = e.events.Encode(&metav1.WatchEvent{Type: string(kind), Object: runtime.RawExtension{Raw: raw}})
	}
	e.err = cmp.Or(e.err, err)
}

func (e *eventWriter) flush() error { return cmp.Or(e.err, e.response.Flush()) }
