//go:build e2e

package e2e

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// runCommand runs the real binary on a node's network, given only that node's
// PKI folder, and checks its exit code.
func (n *node) runCommand(t *testing.T, wantCode int, args ...string) (stdout []byte, stderr string) {
	t.Helper()
	command := exec.CommandContext(bounded(t), "nsenter", "--net=/run/netns/"+n.name, "etcdpool", "--pki-dir", "pki")
	command.Args, command.Dir = append(command.Args, args...), n.files
	var messages bytes.Buffer
	command.Stderr = &messages
	began := time.Now()
	stdout, err := command.Output()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		must(t, "run the command", err)
	}
	t.Logf("etcdpool %s took %v:\n%s", strings.Join(args, " "), since(began), &messages)
	if code := command.ProcessState.ExitCode(); code != wantCode {
		t.Errorf("the exit code is %d, want %d", code, wantCode)
	}
	return stdout, messages.String()
}

// commandExplainsAndSaves needs the members on cp-1 and cp-2 to be down.
func commandExplainsAndSaves(t *testing.T, survivor *node) {
	report, stderr := survivor.runCommand(t, 2, "doctor")
	t.Logf("\n%s", report)
	if want := "etcd has lost its quorum. Down: cp-1, cp-2. Answering: cp-3.\n"; !bytes.HasPrefix(report, []byte(want)) {
		t.Errorf("want the report to begin with %q", want)
	}
	if !strings.Contains(stderr, "Using etcd at 127.0.0.1:2379") {
		t.Error("the command does not say which etcd it used")
	}

	table, _ := survivor.runCommand(t, 2, "status")
	t.Logf("\n%s", table)
	if !bytes.Contains(table, []byte("no quorum")) {
		t.Error("status does not name the lost quorum")
	}

	data, stderr := survivor.runCommand(t, 0, "snapshot", "-")
	if !strings.Contains(stderr, "from member "+survivor.name) || !strings.Contains(stderr, "no quorum confirmed") {
		t.Errorf("want a snapshot from %s, and a warning", survivor.name)
	}
	dir := t.TempDir()
	file := filepath.Join(dir, "snapshot.db")
	must(t, "store the snapshot", os.WriteFile(file, data, 0o600))
	// A restore checks the checksum too.
	output, err := exec.CommandContext(bounded(t), "etcdutl", "snapshot", "restore", file, "--data-dir", filepath.Join(dir, "data")).CombinedOutput()
	if err != nil {
		t.Errorf("etcdutl cannot restore the snapshot: %v: %s", err, output)
	}
}
