//go:build etcdproc

package main

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// "make test-etcd" runs the tests in this file, which it finds by "GreyFault".

// besideProcesses returns a cluster whose first member leads, and a shell on its last one's node.
func besideProcesses(t *testing.T) (*etcdproc.Cluster, *shell) {
	c, sh := etcdproc.New(t, etcdproc.Options{}), newShell(t)
	c.MoveLeader(c.Member(0))
	sh.machine.etcd, sh.common = c.Member(2).Relay.Addr(), []string{"--standalone"}
	writePKI(t, sh.machine.pkiDirs[0], c.CA, "ca", "healthcheck-client")
	return c, sh
}

func TestGreyFaultOfAStalledFollower(t *testing.T) {
	t.Parallel()
	c, sh := besideProcesses(t)
	sh.run(exitHealthy, "doctor")
	c.Member(1).Snapshot() // It has nothing left to write.
	c.Member(1).StallDisk(etcdproc.LogFiles)
	testutil.Must(c.Member(0).Admin.Put(t.Context(), "key", "value"))
	sh.run(exitUnhealthy, "doctor", "BROKEN member cp-2", "check its disk", "voters that can fail: 0")
	sh.run(exitUnhealthy, "status", "member cp-2 is Unknown")
}

func TestGreyFaultOfASplit(t *testing.T) {
	t.Parallel()
	c, sh := besideProcesses(t)
	c.Member(0).ForceNewCluster()
	c.MoveLeader(c.Member(1))
	file := filepath.Join(t.TempDir(), "db")
	for range 3 { // Which side a new pool hears first is a matter of chance.
		sh.run(exitUnhealthy, "doctor", "etcd has split into two clusters", "--member")
		sh.run(exitUnhealthy, "snapshot "+file, "split", "--member")
	}
	sh.run(exitHealthy, "snapshot --member cp-1 "+file, "from member cp-1", "warning")
}

func TestGreyFaultOfRottenData(t *testing.T) {
	t.Parallel()
	const value = "a value that was acknowledged"
	c, sh := besideProcesses(t)
	testutil.Must(c.Member(0).Admin.Put(t.Context(), "key", value))
	c.Member(1).Rot(value)

	advice, _ := sh.run(exitUnhealthy, "doctor --compare-data", "differ from the majority: cp-2", "--member")
	for flags, sound := range map[string]bool{
		"": true, regexp.MustCompile(`--member \w+`).FindString(advice): true, "--member CP-3": true, "--member cp-2": false,
	} {
		file := filepath.Join(t.TempDir(), "db")
		_, stderr := sh.run(exitHealthy, "snapshot "+file+" "+flags, "at revision 2")
		if saved, err := os.ReadFile(file); err != nil || bytes.Contains(saved, []byte(value)) != sound || strings.Contains(stderr, "warning") == sound {
			t.Errorf("with %q, want a sound snapshot: %v, and got: %s", flags, sound, stderr)
		}
	}
	file := filepath.Join(t.TempDir(), "db")
	sh.run(exitError, "snapshot --member cp-9 "+file, "stands for 0 members", "cp-1 (")
	sh.refuses(exitError, "snapshot --member= "+file, "--member is empty")
}
