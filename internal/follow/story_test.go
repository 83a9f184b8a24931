package follow_test

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/testutil/stories"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func timings(bound time.Duration) follow.Timings {
	return follow.Timings{Bound: bound, Backoff: func(n int) time.Duration { return min(time.Second<<min(n-1, 5), 30*time.Second) }}
}

// TestStories plays the files in testdata, with the sentences below. A story begins with a
// bound of 25 s, and its times count from its start.
func TestStories(t *testing.T) {
	stories.Run(t, func(t *testing.T) stories.Tell {
		s := &story{t: t, machine: follow.New(timings(25 * time.Second)), now: start, kinds: map[follow.Job]string{}, latest: map[string]follow.Job{}}
		return func(sentence string) string {
			s.lines = ""
			for part := range strings.SplitSeq(sentence, "; ") {
				s.tell(part)
			}
			return s.lines
		}
	})
}

type story struct {
	t       *testing.T
	machine *follow.Machine
	now     time.Time
	kinds   map[follow.Job]string
	latest  map[string]follow.Job // of each kind
	writes  follow.Writes

	lines, prefix string
}

func (s *story) tell(text string) {
	var w []string
	is := func(pattern string) bool {
		w = regexp.MustCompile("^" + pattern + "$").FindStringSubmatch(text)
		return w != nil
	}
	switch watch := s.latest["watch"]; {
	case is(`the bound is (\S+)`):
		s.machine = follow.New(timings(s.duration(w[1])))
	case is(`it connects`):
		s.send(follow.Connected{})
	case is(`it follows from (\d+)`):
		for _, part := range []string{"it connects", "the list gives " + w[1], "the watch opens"} {
			s.tell(part)
		}
	case is(`the connection breaks`):
		s.send(follow.Disconnected{})
		s.send(follow.Connected{})
	case is(`the (list|mark) gives (\S+)`):
		s.send(follow.Answered{Job: s.latest[w[1]], Version: w[2]})
	case is(`the (list|mark|watch) fails with (\w+)`):
		s.send(follow.Ended{Job: s.latest[w[1]], Err: errors.New(w[2]), Unreached: w[2] == "Unreachable", TooLarge: w[2] == "TooLarge", Unresumable: w[2] == "Gone"})
	case is(`the watch opens`):
		s.send(follow.Opened{Job: watch, At: s.now})
	case is(`the watch ends`):
		s.send(follow.Ended{Job: watch})
	case is(`change (\w) comes at (\S+)`):
		s.send(follow.Changed{Job: watch, Change: follow.Change{Version: w[2], Digest: uint64(w[1][0])}})
	case is(`a bookmark comes at (\d+)`):
		s.send(follow.Bookmarked{Job: watch, Version: w[1]})
	case is(`the copy rejects it`):
		s.send(follow.Rejected{Err: errors.New("the transform's error")})
	case is(`a reader awaits a (?:delete|write at (\d+))`):
		s.writes = s.writes.With(s.now, w[1])
		s.send(follow.Awaited{Writes: s.writes})
	case is(`(\S+) pass(?:es)?`):
		s.wait(s.duration(w[1]))
	default:
		s.t.Fatalf("no sentence matches %q", text)
	}
}

func (s *story) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	if err != nil {
		s.t.Fatal(err)
	}
	return d
}

func (s *story) wait(span time.Duration) {
	end := s.now.Add(span)
	for due := s.machine.Deadline(); !due.IsZero() && !due.After(end); due = s.machine.Deadline() {
		s.now, s.prefix = due, fmt.Sprintf("at %v: ", due.Sub(start))
		s.send(follow.Tick{})
		if s.machine.Deadline().Equal(due) {
			s.t.Fatalf("a tick at %v does nothing", due.Sub(start))
		}
	}
	s.now, s.prefix = end, ""
}

func (s *story) send(event follow.Event) {
	for _, action := range s.machine.Step(s.now, event) {
		s.lines += "  " + s.prefix + s.describe(action) + "\n"
	}
}

func (s *story) describe(action follow.Action) string {
	begin := func(kind string, job follow.Job) string {
		s.kinds[job], s.latest[kind] = kind, job
		return kind
	}
	switch a := action.(type) {
	case follow.List:
		return begin("list", a.Job)
	case follow.Mark:
		return begin("mark", a.Job)
	case follow.Watch:
		return fmt.Sprintf("%s from %s for %v", begin("watch", a.Job), a.From, a.Life)
	case follow.Cancel:
		return "cancel the " + s.kinds[a.Job]
	case follow.Deliver:
		return "deliver it"
	case follow.ReportPolling:
		return "log that " + a.Cause
	case follow.Publish:
		switch {
		case a.Err != nil:
			return "reads fail with " + a.Err.Error()
		case a.Proof.At.IsZero():
			return "reads wait"
		}
		return "proof as of " + a.Proof.At.Sub(start).String() + ", up to " + strconv.FormatUint(a.Proof.Version, 10)
	default:
		return fmt.Sprintf("%T", action)
	}
}
