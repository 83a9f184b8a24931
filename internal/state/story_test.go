package state_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/testutil/stories"
)

// TestStories plays the files in testdata, with the sentences in *sentences_test.go.
// They show what the machine does, and how its view changes.
//
// At first the kubeconfig is A, the etcd Secret is X, and the route leads to
// pods. Reads are answered at once, unless the story holds them. Connections are
// named c1, c2 and so on, in the order of their dials.
func TestStories(t *testing.T) {
	stories.Run(t, func(t *testing.T) stories.Tell {
		s := newStory(t)
		return func(sentence string) string {
			s.lines = nil
			s.tell(sentence)
			return strings.Join(s.lines, "")
		}
	})
}

// story is one machine and its surroundings.
type story struct {
	*driver
	*secrets
	holdingReads bool
	// holdingAdmission has re-reads queue for the pool's budget, and shows that in the lines.
	holdingAdmission bool
	// passingProbes has each probe pass at once, and leaves it out of the lines.
	passingProbes bool
	// renewIn is how long etcd's certificates last from their load, or 0.
	renewIn time.Duration

	dials    []state.Dial             // c1 is the first
	probes   map[state.ID]state.Probe // the latest of each connection
	statuses map[string]string        // as last noted
	lines    []string
	prefix   string
}

func newStory(t *testing.T) *story {
	s := &story{secrets: newSecrets("A", "X"), probes: map[state.ID]state.Probe{}, statuses: map[string]string{}}
	s.driver = newDriver(t, s.noteAction)
	return s
}

func (s *story) tell(text string) {
	for _, sentence := range slices.Concat(sentences, memberSentences) {
		if words := sentence.pattern.FindStringSubmatch(text); words != nil {
			sentence.play(s, words)
			s.settle()
			return
		}
	}
	s.t.Fatalf("no sentence matches %q", text)
}

// settle finishes the jobs that the story does not finish itself.
func (s *story) settle() {
	s.noteStatuses()
	for _, id := range sortedIDs(s.jobs) {
		if result := s.resultOf(s.jobs[id]); result != nil && !s.ended {
			s.finish(id, result)
			s.settle()
			return
		}
	}
}

func (s *story) resultOf(job state.Action) state.Event {
	if turn, ok := job.(state.AwaitAdmission); ok && !s.holdingAdmission {
		return state.Admitted{ID: turn.ID}
	}
	if probe, ok := job.(state.Probe); ok && s.passingProbes {
		return s.passed(probe, "")
	}
	if s.holdingReads {
		return nil
	}
	return s.readNow(job)
}

func (s *story) readNow(job state.Action) state.Event {
	result := s.read(job)
	if loaded, ok := result.(state.EtcdLoaded); ok && s.renewIn != 0 {
		loaded.RenewAt = s.now.Add(s.renewIn)
		return loaded
	}
	return result
}

func (s *story) note(format string, args ...any) {
	s.lines = append(s.lines, "  "+s.prefix+fmt.Sprintf(format, args...)+"\n")
}
