package main

import (
	"encoding/binary"
	"os"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestEtcdctlsHabitsWorkOrAreAnswered(t *testing.T) {
	sh := onNode(t, testutil.NewTestEtcd(t, testutil.EtcdOptions{}), 0)
	t.Chdir(t.TempDir())
	for args, says := range map[string]string{
		"snapshot restore --standalone":                "etcdutl snapshot restore",
		"snapshot restore x.db --standalone":           "etcdutl snapshot restore",
		"snapshot restore x.db":                        "NAMESPACE/restore",
		"snapshot restore x.db --data-dir d":           "etcdutl snapshot restore",
		"snapshot prod Restore":                        "give ./Restore",
		"snapshot status --standalone":                 "etcdutl snapshot status",
		"snapshot restor --standalone":                 "looks like a command",
		"snapshot list --standalone":                   "looks like a command",
		"snapshot help --standalone":                   "looks like a command",
		"snapshot save --standalone":                   `"snapshot FILE"`,
		"snapshot save x.db":                           "--standalone",
		"status -w table --standalone":                 "-w means --watch",
		"status -w json":                               "-w means --watch",
		"status -w=table --standalone":                 "-w means --watch",
		"doctor -w table --standalone":                 "-o json",
		"status --write-out=table --standalone":        "-o json",
		"status --standalone --cluster":                "every member is asked",
		"status --cluster --standalone":                "every member is asked",
		"status --command-timeout 5s":                  "--dial-timeout",
		"endpoint status --cluster -w table":           `"etcdpool status"`,
		"--endpoints 127.0.0.1:1 --cert c member list": `"etcdpool status"`,
		"defrag": "changes nothing",
	} {
		sh.refuses(exitError, args, says)
	}
	if left := testutil.Must(os.ReadDir(".")); len(left) > 0 {
		t.Errorf("written by surprise: %v", left)
	}
	for args, file := range map[string]string{"save x.db": "x.db", "./restore": "restore", "backup": "backup"} {
		if sh.run(exitHealthy, "snapshot --standalone "+args); !exists(file) {
			t.Errorf("%s: there is no %s", args, file)
		}
	}
	sh.run(exitHealthy, "--version", "etcdpool (devel)")
	sh.run(exitHealthy, "status --standalone -o table", "DB SIZE")
	sh.run(exitHealthy, "status --standalone -o JSON --distribution Kubeadm", `"quorum": true`)
}

func TestInputThatCanHaveNoEffectIsRefused(t *testing.T) {
	t.Parallel()
	for args, says := range map[string]string{
		"status --cache-dir x":                                               "--cache-dir has no effect",
		"status --standalone --allow-exec x":                                 "--allow-exec has no effect",
		"status --standalone --etcd-selector a=b":                            "--etcd-selector has no effect",
		"status prod --etcd-endpoints a:1 --etcd-selector a=b":               "--etcd-selector has no effect",
		"status prod --etcd-endpoints a:1 --no-etcd prod":                    "--no-etcd has no effect",
		"status --pki-dir a --cacert b --cert c":                             "--pki-dir has no effect",
		"status --profiles a --profiles b":                                   "it takes one file",
		"status --dial-timeout 0":                                            "must be positive",
		"snapshot --standalone --force -":                                    "--force has no effect",
		"snapshot prod x.db --context=":                                      "--context is empty",
		"snapshot x.db --endpoints ,":                                        "--endpoints is empty",
		"snapshot x.db --cluster-kubeconfig --force --pki-dir /no/such/path": "--cluster-kubeconfig has no value",
	} {
		sh := newShell(t)
		if !strings.Contains(args, "--standalone") && !strings.Contains(args, "--pki-dir") {
			sh.common = []string{"--kubeconfig", "/no/such"}
		}
		sh.refuses(exitError, args, says)
	}
}

func TestEndpointsAndFilesAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	etcd, dir := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2}), t.TempDir()
	a, b := etcd.Member(0).Relay.Addr(), etcd.Member(1).Relay.Addr()
	cacert, cert, key := writePKI(t, dir, etcd.CA(), "ca", "client")
	for _, form := range []string{
		"A,B,", ",A,,B", "A, B", "A B", "A;B", "A\nB\r\n", `"A,B"`, `'A','B'`, `"A", "B"`, `["https://A", "https://B"]`, "HTTPS://A/,Https://B//", "“A,B”",
	} {
		typed := strings.NewReplacer("A", a, "B", b).Replace(form)
		sh := newShell(t)
		sh.env = map[string]string{"ETCDCTL_ENDPOINTS": typed, "ETCDCTL_CACERT": `"` + cacert + `"`, "ETCDCTL_CERT": cert + "\r", "ETCDCTL_KEY": " '" + key + "'"}
		sh.run(exitHealthy, "status --standalone", "at "+a+", "+b+" (ETCDCTL_ENDPOINTS)")
		sh.common = []string{"--endpoints", typed}
		sh.run(exitHealthy, "status", "at "+a+", "+b+" (--endpoints)")
	}
}

func TestProfilesInUTF16(t *testing.T) {
	t.Parallel()
	const first = "\ufeff---\n# nothing\n---\nclusters:\r\n- {match: eks-*, noEtcd: true}\r\n"
	for text, says := range map[string]string{first: "the management cluster's kubeconfig", first + "---\nclusters: [{match: b}]\n": "more than one YAML document"} {
		for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
			file := writeFile(t, t.TempDir(), "fleet.yaml", testutil.Must(binary.Append(nil, order, utf16.Encode([]rune(text)))))
			newShell(t).refuses(exitError, "status --kubeconfig /no/such --profiles "+file, says)
		}
	}
}

func TestHelpBeginsWithExamplesAndGroupsTheFlags(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"", "status", "doctor", "snapshot"} {
		help, _ := newShell(t).run(exitHealthy, command+" --help", "To choose a management cluster: --kubeconfig", "no management cluster: --standalone", "--token")
		if !strings.HasPrefix(help, "Examples:\n  etcdpool "+command) || slices.ContainsFunc(strings.Split(help, "\n"), func(line string) bool { return len(line) > 100 }) {
			t.Errorf("want examples first, and no long line:\n%s", help)
		}
	}
}

func TestABareHostGetsEtcdsPort(t *testing.T) {
	t.Parallel()
	got := splitEndpoints("etcd-1 https://etcd-2/ HTTP://10.0.0.1 ::1 [fd00::1] [::1]:1 2379 a:b")
	if want := strings.Fields("etcd-1:2379 https://etcd-2:2379 http://10.0.0.1:2379 [::1]:2379 [fd00::1]:2379 [::1]:1 2379 a:b"); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
