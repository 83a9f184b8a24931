//go:build etcdproc

package explore

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first schedule's seed; the others count on from it")
	calls     = flag.Int("calls", 100, "how many calls to make under faults")
	releases  = flag.String("releases", "", "the etcd programs of each release as TEST_ETCD_SERVERS has them, with commas between releases")
	trace     = flag.Bool("trace", false, "print each schedule, also if it passes")
	stop      = flag.Bool("stop", false, "end all schedules once one has failed")
)

const (
	// callsPerSchedule counts those under faults, of which an abandoned restart is one. Each schedule has a cluster of its own.
	callsPerSchedule = 25
	// schedulesAtOnce is more than there may be CPUs, since they mostly wait.
	schedulesAtOnce = 4
)

func TestMain(m *testing.M) { testutil.Main(m) }

func TestExplore(t *testing.T) {
	var next atomic.Uint64
	var outcomes tally
	t.Cleanup(func() { t.Log(outcomes.String()) })
	servers, schedules := strings.Split(*releases, ","), uint64((*calls+callsPerSchedule-1)/callsPerSchedule)
	programs = findPrograms(t, servers)
	for worker := range schedulesAtOnce {
		t.Run(fmt.Sprint("worker", worker), func(t *testing.T) {
			t.Parallel()
			for n := next.Add(1); n <= schedules && (!*stop || !outcomes.failed.Load()); n = next.Add(1) {
				seed := *firstSeed + n - 1
				if !t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { newWorld(t, seed, servers[seed%uint64(len(servers))], &outcomes).run() }) {
					outcomes.failed.Store(true)
				}
			}
		})
	}
}

// run takes the world through its schedule.
func (w *world) run() {
	for made := 0; made < callsPerSchedule; {
		switch roll := w.rand.IntN(100); {
		case w.outcomes.failed.Load() && *stop:
			return
		case len(w.faults) == 0 && len(w.members(true)) == 0 && (roll >= 80 || len(w.list) == 1 && roll >= 15):
			w.replaceOldFirst()
		case len(w.faults) == 0 && len(w.list) > 1 && w.chance(20):
			w.abandonARestart()
			made++
		case len(w.faults) == 0 && w.chance(35), w.hasUnstruckLearner() && w.chance(60):
			if w.ambush() {
				made++
			}
		case len(w.faults) == 0 && roll < 60, w.hasUnstruckLearner() && roll < 50, w.split == nil && w.writable && roll < 15:
			w.strike(faults)
		case len(w.faults) > 0 && (roll >= 92 || !w.writable && roll >= 50):
			w.heal()
			if !w.writable || w.chance(50) {
				w.followRecipes(w.replaceAMember)
			}
		default:
			if len(w.faults) > 0 {
				made++
			}
			w.makeACall()
		}
	}
	w.heal()
	w.followRecipes(w.rollingRestart)
}

// tally counts how often each thing has happened, which shows what a run has covered.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
	failed atomic.Bool
}

func (t *tally) add(what string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int{}
	}
	t.counts[what]++
}

func (t *tally) String() (text string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, what := range slices.Sorted(maps.Keys(t.counts)) {
		text += fmt.Sprintf("\n%5d %s", t.counts[what], what)
	}
	return text
}
