package follow_test

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/follow"
)

// objects is a collection. No value is used twice, in any history.
type objects map[string]int

// change sets a key at a version. The value 0 deletes it, and id tells deletions apart.
type change struct {
	version   uint64
	key       string
	value, id int
}

func (o objects) apply(c change) {
	if o[c.key] = c.value; c.value == 0 {
		delete(o, c.key)
	}
}

// server is a model of an API server, and of what stands in front of it.
type server struct {
	now     time.Time
	version uint64
	changes []change // of the present history
	ids     int

	// compacted is the oldest version from which a watch can begin.
	compacted uint64
	// lagsAt is the version at which watches stand still, or 0.
	lagsAt                              uint64
	dropsBookmarks, refusesWatches      bool
	holdsHeaders, refusesMarks, trickle bool
	// Until upAt, requests fail or, if holdsRequests is set, wait.
	upAt          time.Time
	holdsRequests bool

	lists, marks []follow.Job
	watches      map[follow.Job]*serverWatch
	// listed counts the lists that it has answered.
	listed int
}

type serverWatch struct {
	follow.Watch
	sent                           uint64
	ends                           time.Time // zero until it has been taken on
	opened, bookmarked, gone, dead bool
	sentAt                         time.Time
}

// reply is an event, and what it stands for.
type reply struct {
	event  follow.Event
	list   objects
	change change
}

func (s *server) objects() objects {
	all := objects{}
	for _, c := range s.changes {
		all.apply(c)
	}
	return all
}

// write sets a key, or deletes it if it is there and remove is set.
func (s *server) write(key string, remove bool) change {
	s.version, s.ids = s.version+1, s.ids+1
	c := change{version: s.version, key: key, value: s.ids, id: s.ids}
	if remove && s.objects()[key] != 0 {
		c.value = 0
	}
	s.changes = append(s.changes, c)
	return c
}

func (s *server) restore(version uint64) {
	s.changes = slices.DeleteFunc(s.changes, func(c change) bool { return c.version > version })
	s.version, s.compacted, s.lagsAt = version, min(s.compacted, version), 0
}

func (s *server) cancel(job follow.Job) {
	is := func(other follow.Job) bool { return other == job }
	s.lists, s.marks = slices.DeleteFunc(s.lists, is), slices.DeleteFunc(s.marks, is)
	delete(s.watches, job)
}

// answer returns what the server sends now.
func (s *server) answer() (replies []reply) {
	down := s.now.Before(s.upAt)
	fail := func(job follow.Job, text string) {
		replies = append(replies, reply{event: follow.Ended{Job: job, Err: errors.New(text), Unreached: down, Unresumable: text == "gone"}})
		delete(s.watches, job)
	}
	if !down || !s.holdsRequests {
		for _, job := range slices.Concat(s.lists, s.marks) {
			isList := slices.Contains(s.lists, job)
			if down || !isList && s.refusesMarks {
				fail(job, "no answer")
				continue
			}
			if isList {
				s.listed++
			}
			replies = append(replies, reply{event: follow.Answered{Job: job, Version: text(s.version)}, list: s.objects()})
		}
		s.lists, s.marks = nil, nil
	}
	for _, job := range slices.Sorted(maps.Keys(s.watches)) {
		switch w := s.watches[job]; {
		case w.dead, down && s.holdsRequests && w.ends.IsZero():
		case w.gone:
			replies = append(replies, reply{event: follow.Ended{Job: job}})
			delete(s.watches, job)
		case down, s.refusesWatches && w.ends.IsZero():
			fail(job, "no watch")
		case w.ends.IsZero() && w.sent < s.compacted:
			fail(job, "gone")
		default:
			replies = append(replies, s.stream(w)...)
		}
	}
	return replies
}

func (s *server) stream(w *serverWatch) (replies []reply) {
	if w.ends.IsZero() {
		w.ends = s.now.Add(w.Life)
	}
	visible := s.version
	if s.lagsAt != 0 {
		visible = s.lagsAt
	}
	behind := false
	for _, c := range s.changes {
		if c.version <= w.sent || c.version > visible {
			continue
		}
		if behind = s.trickle && s.now.Sub(w.sentAt) < 2*time.Second; behind {
			break
		}
		w.sent, w.sentAt = c.version, s.now
		replies = append(replies, reply{event: follow.Changed{Job: w.Job, Change: follow.Change{Version: text(c.version), Digest: uint64(c.id)}}, change: c})
	}
	if !behind && !w.bookmarked && !s.now.Before(w.ends.Add(-2*time.Second)) {
		w.bookmarked = true
		if !s.dropsBookmarks && visible > w.sent {
			replies = append(replies, reply{event: follow.Bookmarked{Job: w.Job, Version: text(visible)}})
		}
	}
	if !s.now.Before(w.ends) {
		replies = append(replies, reply{event: follow.Ended{Job: w.Job}})
		delete(s.watches, w.Job)
	}
	if !w.opened && (len(replies) > 0 || !s.holdsHeaders) {
		w.opened = true
		replies = slices.Insert(replies, 0, reply{event: follow.Opened{Job: w.Job, At: s.now}})
	}
	return replies
}

func text(version uint64) string { return strconv.FormatUint(version, 10) }
