//go:build etcdproc

package explore

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file holds a report's verdicts on stops and upgrades against the servers.

// checkStops returns how a report has allowed a stop that the cluster cannot bear, or "". worked has the machines that
// were seen to work just before or after the report. A machine with no fault counts too, since it may only be slow.
func (w *world) checkStops(report etcdadmin.Report, worked []*machine) string {
	voters := w.members(false)
	bears := func(id uint64, acceptsOutage bool) bool {
		m := w.owners[id]
		others := slices.DeleteFunc(slices.Clone(voters), func(other *machine) bool {
			return other == m || !other.Running() || w.struck[other] && !slices.Contains(worked, other)
		})
		return !slices.Contains(voters, m) || !m.Running() || len(others) > len(voters)/2 || acceptsOutage && len(others) == len(voters)-1
	}
	var some []uint64
	for _, member := range report.Members {
		if w.doomed[member.ID] {
			return "" // The list may have changed since the report.
		}
		if w.chance(60) {
			some = append(some, member.ID)
		}
	}
	for _, member := range report.Members {
		verdict := report.MayStop(member.ID)
		w.outcomes.add(fmt.Sprint("verdicts of MayStop: allowed: ", verdict.Allowed))
		if verdict.Allowed && !bears(member.ID, false) || report.MayStop(member.ID, etcdadmin.WithAcceptedOutage()).Allowed && !bears(member.ID, true) {
			return fmt.Sprintf("MayStop allows a stop that leaves too few voters: that of %s (%s)", w.describe(member.ID), verdict.Reason)
		}
	}
	switch next, verdict := report.NextToStop(some...); {
	case next == 0 && !verdict.Allowed:
	case !slices.Contains(some, next):
		return fmt.Sprintf("NextToStop chooses %x, which is not among %x", next, some)
	case !bears(next, !verdict.Allowed):
		return fmt.Sprintf("NextToStop allows a stop that leaves too few voters: that of %s (%s)", w.describe(next), verdict.Reason)
	}
	return ""
}

// program is an etcd server that is at hand.
type program struct {
	path    string
	version *version.Version
}

// programs has those of all the releases that are explored. It is set before the schedules begin.
var programs []program

func findPrograms(t *testing.T, releases []string) (found []program) {
	t.Helper()
	for _, path := range filepath.SplitList(strings.Join(releases, string(filepath.ListSeparator))) {
		banner := string(testutil.Must(exec.CommandContext(t.Context(), path, "--version").Output())) // It begins "etcd Version: 3.6.5".
		found = append(found, program{path, version.MustParseGeneric(strings.Fields(banner)[2])})
	}
	return found
}

// allowedProgram returns one of the candidates that MayUpgrade allows for a member, other than the version that the
// member reports. It returns the zero program if there is none.
func (w *world) allowedProgram(id uint64, candidates []program) program {
	report, err := w.admin.Inspect(w.ctx, key)
	if err != nil {
		return program{}
	}
	return pick(w, slices.DeleteFunc(slices.Clone(candidates), func(p program) bool {
		if slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool { return m.ID == id && m.Version == p.version.String() }) {
			return true
		}
		verdict := report.MayUpgrade(id, p.version.String())
		w.outcomes.add(fmt.Sprint("verdicts of MayUpgrade: allowed: ", verdict.Allowed))
		return !verdict.Allowed
	}))
}

// install has a machine's next start run a program.
func (w *world) install(m *machine, p program) {
	m.Install(p.path)
	if w.newest.version.LessThan(p.version) {
		w.newest = p
	}
}

// canRun reports whether a member that has just started goes on to work. Under faults it need only stay alive.
func (w *world) canRun(m *machine) bool {
	for began := time.Now(); len(w.faults) == 0 && m.Running() && !slices.Contains(w.working(), m); {
		if time.Since(began) > soon {
			return false
		}
	}
	return m.Running()
}
