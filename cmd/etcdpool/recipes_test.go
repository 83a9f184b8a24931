//go:build etcdproc

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// "make test-remedies" runs the tests in this file, which it finds by "Remedy" and "Works".

// paste returns a shell that runs the commands in a report, as they are printed, and stops at the first that fails.
func (sh *shell) paste(report string) *exec.Cmd {
	sh.t.Helper()
	script := strings.Join(regexp.MustCompile(`(?m)^    .*\n`).FindAllString(report, -1), "")
	if script == "" {
		sh.t.Fatalf("there is no command in:\n%s", report)
	}
	dir := sh.t.TempDir()
	testutil.NoError(sh.t, os.Symlink(testutil.Must(os.Executable()), filepath.Join(dir, "etcdpool")))
	// crictl needs a container runtime, and nc would find the dead members. Both only look.
	command := exec.CommandContext(sh.t.Context(), "bash", "-ec", "crictl() { :; }; nc() { :; }\n"+regexp.MustCompile(`(?m)[^|&\n]$`).ReplaceAllString(script, "$0 || exit"))
	command.Dir, command.Env = dir, []string{"PATH=" + dir + ":" + os.Getenv("PATH"), "HOME=" + dir, "TMPDIR=" + dir}
	for name, value := range sh.env {
		command.Env = append(command.Env, name+"="+value)
	}
	command.Stdout, command.Stderr = sh.t.Output(), sh.t.Output()
	sh.t.Log(report)
	return command
}

const smallQuota = 2 << 20

// fill overwrites a key until etcd is out of space.
func fill(t *testing.T, client *clientv3.Client) {
	t.Helper()
	testutil.Must(client.Put(t.Context(), "kept", "value"))
	for {
		_, err := client.Put(t.Context(), "key", strings.Repeat("x", 100<<10))
		if errors.Is(err, rpctypes.ErrNoSpace) {
			return
		}
		testutil.NoError(t, err)
	}
}

func wantKeptAndWritable(t *testing.T, client *clientv3.Client) {
	t.Helper()
	if kept := testutil.Must(client.Get(t.Context(), "kept")).Kvs; len(kept) != 1 || string(kept[0].Value) != "value" {
		t.Errorf("etcd holds %v", kept)
	}
	_, err := client.Put(t.Context(), "new", "value")
	testutil.NoError(t, err)
}

func TestTheRemedyForNoSpaceWorksOnANode(t *testing.T) {
	t.Parallel()
	sh, c := newShell(t), etcdproc.New(t, etcdproc.Options{Flags: []string{"--quota-backend-bytes", fmt.Sprint(smallQuota)}})
	sh.machine.etcd, sh.machine.pkiDirs[0] = c.Member(0).Relay.Addr(), sh.machine.pkiDirs[0]+`/it's a $(false) "folder"`
	sh.env["ETCDCTL_CACERT"], _, _ = writePKI(t, sh.machine.pkiDirs[0], c.CA, "ca", "healthcheck-client")
	fill(t, c.Member(0).Admin)

	report, _ := sh.run(exitUnhealthy, "doctor --standalone", "NOSPACE")
	testutil.NoError(t, sh.paste(report).Run())
	for _, m := range c.Members() {
		wantKeptAndWritable(t, m.Admin)
		if size := testutil.Must(m.Admin.Status(t.Context(), "")).DbSize; size > smallQuota/4 {
			t.Errorf("%s still takes %d bytes", m.Name, size)
		}
	}
}

func TestTheRemedyForNoSpaceWorksFromAManagementCluster(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"tunnels", "addresses"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, testutil.EtcdOptions{QuotaBytes: smallQuota})
			sh, args, m := s.shell(), "doctor prod", s.Node(0).Member
			if route == "addresses" {
				sh.common, args = sh.common[:4], args+" --etcd-endpoints "+m.Relay.Addr()
			}
			// This stands in for the pod's network and its files.
			cacert, cert, key := writePKI(t, t.TempDir(), s.Etcd.CA(), "ca", "server")
			inPod := strings.NewReplacer("localhost:2379", m.Relay.Addr(),
				"/etc/kubernetes/pki/etcd/ca.crt", cacert, "/etc/kubernetes/pki/etcd/server.crt", cert, "/etc/kubernetes/pki/etcd/server.key", key)
			s.Node(0).Kubelet.SetShell(func(ctx context.Context, p testutil.Process) error {
				command := exec.CommandContext(ctx, p.Args[0], strings.Split(inPod.Replace(strings.Join(p.Args[1:], "\n")), "\n")...)
				command.Stdout, command.Stderr = p.Stdout, p.Stderr
				return command.Run()
			})
			fill(t, m.Admin())

			report, _ := sh.run(exitUnhealthy, args, "NOSPACE", "mktemp")
			testutil.NoError(t, sh.paste(report).Run())
			wantKeptAndWritable(t, m.Admin())
		})
	}
}

func TestTheRemedyForALostQuorumWorks(t *testing.T) {
	t.Parallel()
	for _, survivorWas := range []string{"left running", "restarted"} {
		t.Run(survivorWas, func(t *testing.T) {
			t.Parallel()
			sh, data := newShell(t), filepath.Join(t.TempDir(), "etcd's data")
			c := etcdproc.New(t, etcdproc.Options{Configure: func(m *etcdproc.Member) {
				if m.Node == "cp-3" {
					m.Flags = []string{"--data-dir", data}
				}
			}})
			m, pki := c.Member(2), filepath.Join(t.TempDir(), "pki")
			sh.machine.pkiDirs[0], sh.common = pki, []string{"--standalone", "--dial-timeout", "2s"}
			writePKI(t, pki, c.CA, "ca", "healthcheck-client")
			manifest := writeManifest(t, pki, "etcd", data,
				"--name=cp-3", "--data-dir=/var/lib/etcd", "--listen-client-urls="+m.Relay.URL(), "--initial-advertise-peer-urls="+m.PeerURL())
			before := testutil.Must(m.Admin.Put(t.Context(), "kept", "value")).Header
			m.Snapshot() // It writes the file, as it would within a moment.
			c.Member(0).Kill()
			c.Member(1).Kill()

			database, code := filepath.Join(data, "member/snap/db"), exitUnhealthy
			if survivorWas == "restarted" {
				m.Kill()
				m.Start()
				code = exitUnreachable
				testutil.EventuallyEqual(t, "the survivor has opened its database", func() bool { return hasLock(database, "") }, true)
				sh.run(code, "snapshot "+filepath.Join(t.TempDir(), "db"), database)
			}
			report, _ := sh.run(code, "doctor")
			command := sh.paste(report)
			testutil.NoError(t, command.Start())

			// The test is the kubelet, and a slow one.
			testutil.EventuallyEqual(t, "the remedy waits for etcd to exit", func() bool { return !exists(manifest) && hasLock(database, "-> ") }, true)
			m.Kill()
			testutil.NoError(t, command.Wait())
			if !exists(manifest) || len(testutil.Must(filepath.Glob(data+"/member-*/snap/db"))) != 1 {
				t.Fatal("the manifest is not back, or the old data is gone")
			}
			m.Start()
			m.AwaitReady()

			wantKeptAndWritable(t, m.Admin)
			if _, err := m.Admin.Get(t.Context(), "kept", clientv3.WithRev(before.Revision)); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Errorf("a watcher could go on from before the restore: %v", err)
			}
			sh.run(exitHealthy, "doctor")
			if list := testutil.Must(m.Admin.MemberList(t.Context())); len(list.Members) != 1 || list.Header.ClusterId == before.ClusterId || !slices.Equal(list.Members[0].PeerURLs, []string{m.PeerURL()}) {
				t.Errorf("want a new cluster of one member, and got %v", list)
			}
		})
	}
}

// hasLock reports whether a process holds a lock on a file or, with the prefix "-> ", waits for one.
func hasLock(path, prefix string) bool {
	info, err := os.Stat(path)
	return err == nil && regexp.MustCompile(fmt.Sprintf(`%sFLOCK .*:%d `, prefix, info.Sys().(*syscall.Stat_t).Ino)).Match(testutil.Must(os.ReadFile("/proc/locks")))
}
