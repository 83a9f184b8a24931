//go:build etcdproc

package main

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// "make test-etcd" runs the tests in this file, which it finds by "GreyFault" and "RealEtcd".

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

// As in k0s, where each member listens only on its own machine.
func TestRealEtcdWhoseMembersAllAdvertiseOneAddress(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	c := etcdproc.New(t, etcdproc.Options{Configure: func(m *etcdproc.Member) {
		if m.Node == "cp-1" {
			sh.machine.etcd = m.Relay.Addr()
		}
		m.Flags = []string{"--advertise-client-urls", "https://" + sh.machine.etcd}
	}})
	writePKI(t, sh.machine.pkiDirs[0], c.CA, "ca", "healthcheck-client")
	report, _ := sh.run(exitUnhealthy, "doctor --standalone", "ok quorum a linearizable read", "ok member cp-1", "UNKNOWN member cp-2 it cannot be asked from here")
	status, _ := sh.run(exitUnhealthy, "status --standalone", "standalone/etcd is Unknown.", "member cp-3 is Unknown: it cannot be asked from here")
	for _, untrue := range []string{"BROKEN", "remove", "agree", "can fail"} {
		if strings.Contains(report+status, untrue) {
			t.Errorf("%q is in:\n%s%s", untrue, report, status)
		}
	}
}

func TestRealEtcdAtTheWrongPort(t *testing.T) {
	t.Parallel()
	sh, metrics, proxy := newShell(t), testutil.ClosedAddr(t), testutil.ClosedAddr(t)
	c := etcdproc.New(t, etcdproc.Options{Members: 1, Flags: []string{"--listen-metrics-urls", "http://" + metrics}})
	m := c.Member(0)
	cacert, _, _ := writePKI(t, sh.machine.pkiDirs[0], c.CA, "ca", "healthcheck-client")
	for _, scheme := range []string{"http://", "https://"} {
		sh.run(exitUnreachable, "doctor --endpoints "+scheme+strings.TrimPrefix(m.PeerURL(), "http://"), "is a member's peer port", "--endpoints="+m.Relay.URL())
		sh.run(exitUnreachable, "doctor --endpoints "+scheme+metrics, "is a member's metrics port")
	}

	nameless := testutil.Must(c.CA.Issue(testutil.CertOptions{})) // The proxy takes no certificate that has a common name.
	cert, key := writeFile(t, t.TempDir(), "crt", nameless.CertPEM), writeFile(t, t.TempDir(), "key", nameless.KeyPEM)
	child := testutil.Must(testutil.StartChild(m.Program(), []string{
		"grpc-proxy", "start", "--endpoints", m.Relay.Addr(), "--listen-addr", proxy, "--data-dir", t.TempDir(), "--cacert", cacert, "--cert", cert, "--key", key,
	}, filepath.Join(t.TempDir(), "log"), nil))
	defer child.Kill()
	testutil.Eventually(t, "the proxy listens", func() error {
		conn, err := net.Dial("tcp", proxy)
		if err != nil {
			return fmt.Errorf("%w: %s", err, child.LogTail())
		}
		return conn.Close()
	})
	for _, command := range []string{"doctor", "status", "snapshot -"} {
		sh.run(exitUnreachable, command+" --endpoints http://"+proxy, "grpc-proxy")
	}
}

// Before etcd 3.6 the quota is only in a member's metrics.
func TestRealEtcdNearItsQuota(t *testing.T) {
	t.Parallel()
	const quota = 4 << 20
	sh, c := newShell(t), etcdproc.New(t, etcdproc.Options{Members: 1, Flags: []string{"--quota-backend-bytes", fmt.Sprint(quota)}})
	m := c.Member(0)
	sh.machine.etcd = m.Relay.Addr()
	writePKI(t, sh.machine.pkiDirs[0], c.CA, "ca", "healthcheck-client")
	sh.run(exitHealthy, "doctor --standalone", "ok quota the fullest member, cp-1, takes 0% of 4.0 MiB")
	for testutil.Must(m.Admin.Status(t.Context(), "")).DbSize < quota*85/100 {
		testutil.Must(m.Admin.Put(t.Context(), "key", strings.Repeat("x", 100<<10)))
		m.Snapshot() // It writes the file.
	}
	sh.run(exitHealthy, "doctor --standalone", "WARNING quota", "% of 4.0 MiB; at 100% etcd refuses writes", " defrag")
}
