// Package stories tests a state machine against text files. Their lines are of four kinds:
//
//	== A title    begins a story, on a new machine
//	# A comment
//	> An event    a sentence that the test knows
//	  an action   what the machine does then
//
// What an event that begins with "given" leads to is not shown.
package stories

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "write what the machine does into the stories, for review")

// Tell gives a machine an event, and returns the lines of its actions.
type Tell func(sentence string) string

// Run plays the files in testdata. begin makes each story's machine.
func Run(t *testing.T, begin func(*testing.T) Tell) {
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatalf("found no stories: %v", err)
	}
	for _, file := range files {
		t.Run(strings.TrimSuffix(filepath.Base(file), ".txt"), func(t *testing.T) {
			script, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			transcript := play(t, string(script), begin)
			if *update {
				if err := os.WriteFile(file, []byte(transcript), 0o644); err != nil {
					t.Fatal(err)
				}
			} else if diff := cmp.Diff(string(script), transcript); diff != "" {
				t.Errorf("the machine departs from %s (-story +machine):\n%s", file, diff)
			}
		})
	}
}

// play returns a script with the actions that the machine gives for its events.
func play(t *testing.T, script string, begin func(*testing.T) Tell) string {
	var transcript strings.Builder
	var tell Tell
	for line := range strings.Lines(script) {
		if strings.HasPrefix(line, "  ") {
			continue
		}
		transcript.WriteString(line)
		if strings.HasPrefix(line, "== ") {
			tell = begin(t)
		}
		if sentence, isEvent := strings.CutPrefix(strings.TrimSpace(line), "> "); isEvent {
			sentence, given := strings.CutPrefix(sentence, "given ")
			if actions := tell(sentence); !given {
				transcript.WriteString(actions)
			}
		}
	}
	return transcript.String()
}
