//go:build soak

package soak

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const defaultRig, defaultSeed, defaultFaults = "standalone", 1, 40

var (
	rigNames   = flag.String("rigs", defaultRig, "standalone, stacked or both, separated by commas")
	seeds      = flag.String("seeds", strconv.Itoa(defaultSeed), "the seeds of the schedules, separated by commas")
	faultCount = flag.Int("faults", defaultFaults, "the number of faults in each schedule")
	trace      = flag.Bool("trace", false, "log each fault, and the pool's changes of state")
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	testutil.Main(m)
}

// A change to the faults or their weights changes every schedule.
func TestDefaultScheduleHasOverloadAndChurn(t *testing.T) {
	steps := schedule(rigs[defaultRig].faults, defaultSeed, defaultFaults)
	for _, name := range []string{overload, secretChurn} {
		if !slices.ContainsFunc(steps, func(s step) bool { return s.fault.name == name }) {
			t.Errorf("the default schedule lacks the fault %q: change a weight", name)
		}
	}
}

func TestSoak(t *testing.T) {
	for text := range strings.SplitSeq(*seeds, ",") {
		seed, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
		testutil.NoError(t, err)
		for name := range strings.SplitSeq(*rigNames, ",") {
			r, ok := rigs[name]
			if !ok {
				t.Fatalf("there is no rig %q: choose standalone or stacked", name)
			}
			t.Run(fmt.Sprint(name, " seed ", seed), func(t *testing.T) { soak(t, r, seed) })
		}
	}
}

func soak(t *testing.T, r rig, seed uint64) {
	w := newWorld(t, r.start(t))
	goroutines := testutil.GoroutineBaseline(testutil.CoreFrames("go-etcdpool/etcdadmin", "client-go/tools/cache")...)
	w.startLoad(seed)
	defer func() {
		w.stopLoad()
		t.Log(w.summary())
	}()
	w.awaitRecovery()
	w.disturb(schedule(r.faults, seed, *faultCount))

	if !t.Failed() {
		w.awaitShedding()
		w.awaitRecovery()
	}
	w.stopLoad()
	w.countWrites()
	w.accounts.check(t)
	w.keys.check(t)
	if err := w.history.check(checkLimit, enoughSuccesses); err != nil {
		t.Error(err)
	}
	if t.Failed() {
		return
	}
	w.awaitWatchers()

	w.stopWatchers()
	w.pool.Close()
	for _, e := range w.endpoints {
		testutil.EventuallyEqual(t, "sockets to "+e.name, e.relay.Open, 0)
	}
	testutil.Eventually(t, "goroutines to end", goroutines.Check)
}
