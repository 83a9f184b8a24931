package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// writePKI writes a CA without its key, and a client's pair, into dir/etcd.
func writePKI(t *testing.T, dir string, ca *testutil.CA, caName, clientName string) (cacert, cert, key string) {
	t.Helper()
	client := testutil.Must(ca.Client("client"))
	return writeFile(t, dir, "etcd/"+caName+".crt", ca.CertPEM),
		writeFile(t, dir, "etcd/"+clientName+".crt", client.CertPEM), writeFile(t, dir, "etcd/"+clientName+".key", client.KeyPEM)
}

// onNode is a shell on a member's kubeadm node. As there, the local address is
// not the one that the member advertises.
func onNode(t *testing.T, etcd *testutil.Etcd, member int) *shell {
	sh := newShell(t)
	sh.machine.etcd = testutil.NewTestRelay(t, etcd.Member(member).Relay.Addr()).Addr()
	sh.machine.pkiDirs[0] += "/pki"
	writePKI(t, sh.machine.pkiDirs[0], etcd.CA(), "ca", "healthcheck-client")
	return sh
}

func TestWhereStandaloneModeLooks(t *testing.T) {
	t.Parallel()
	const kubeadm, rke2, k3s = "/etc/kubernetes/pki", "/var/lib/rancher/rke2/server/tls", "/var/lib/rancher/k3s/server/tls"
	under := func(dir string, names ...string) (paths []string) {
		for _, name := range names {
			paths = append(paths, dir+"/"+name)
		}
		return paths
	}
	pairs := func(stems ...string) (all []pair) {
		for _, stem := range stems {
			all = append(all, pair{stem + ".crt", stem + ".key"})
		}
		return all
	}
	node := under(kubeadm, "ca.crt", "ca.key", "sa.pub", "apiserver-etcd-client.crt", "etcd/ca.crt", "etcd/ca.key", "etcd/healthcheck-client.crt")
	nodePKI := pki{kubeadm + "/etcd/ca.crt", pairs(kubeadm+"/etcd/healthcheck-client", kubeadm+"/apiserver-etcd-client"), kubeadm + "/etcd/ca.key", "kubeadm"}
	exported := map[string]string{"ETCDCTL_ENDPOINTS": "a:1,b:2", "ETCDCTL_CACERT": "env-ca", "ETCDCTL_CERT": "env.crt", "ETCDCTL_KEY": "env.key"}
	local := func(p pki) etcdAccess { return etcdAccess{p, []string{"127.0.0.1:2379"}, ""} }
	for name, tc := range map[string]struct {
		flags standaloneFlags
		env   map[string]string
		files []string
		want  etcdAccess
		says  string
	}{
		"a kubeadm node":    {files: node, want: local(nodePKI)},
		"its etcd's folder": {flags: standaloneFlags{pkiDir: kubeadm + "/etcd/"}, files: node, want: local(nodePKI)},
		"the folder above":  {flags: standaloneFlags{pkiDir: "/etc/kubernetes"}, files: node, want: local(nodePKI)},
		"kubeadm with external etcd": {
			files: under(kubeadm, "etcd/ca.crt", "apiserver-etcd-client.crt"),
			want:  local(pki{kubeadm + "/etcd/ca.crt", pairs(kubeadm + "/apiserver-etcd-client"), "", "kubeadm"}),
		},
		"an RKE2 node": {
			files: under(rke2, "server-ca.crt", "client-ca.crt", "etcd/server-ca.crt", "etcd/server-client.crt"),
			want:  local(pki{rke2 + "/etcd/server-ca.crt", pairs(rke2 + "/etcd/server-client"), "", "rke2"}),
		},
		"a k3s node": {
			files: under(k3s, "etcd/server-ca.crt", "etcd/client.crt"),
			want:  local(pki{k3s + "/etcd/server-ca.crt", pairs(k3s + "/etcd/client"), "", "k3s"}),
		},
		"beside the kubeconfig": {
			flags: standaloneFlags{kubeconfig: "/copy/admin.conf"}, files: append(under("/copy/pki/etcd", "ca.crt", "ca.key"), node...),
			want: local(pki{"/copy/pki/etcd/ca.crt", nil, "/copy/pki/etcd/ca.key", "kubeadm"}),
		},
		"variables beat the node": {
			env: exported, files: node, want: etcdAccess{pki{ca: "env-ca", pairs: pairs("env")}, []string{"a:1", "b:2"}, "ETCDCTL_ENDPOINTS"},
		},
		"flags beat variables": {
			flags: standaloneFlags{endpoints: []string{"c:3"}, cacert: "ca", cert: "own.crt", key: "own.key"}, env: exported,
			want: etcdAccess{pki{ca: "ca", pairs: pairs("own")}, []string{"c:3"}, "--endpoints"},
		},
		"flags and variables mix": {
			flags: standaloneFlags{cert: "own.crt"}, env: exported,
			want: etcdAccess{pki{ca: "env-ca", pairs: []pair{{"own.crt", "env.key"}}}, []string{"a:1", "b:2"}, "ETCDCTL_ENDPOINTS"},
		},
		"the folder's flag beats variables": {
			flags: standaloneFlags{pkiDir: kubeadm}, env: exported, files: node, want: etcdAccess{nodePKI, []string{"a:1", "b:2"}, "ETCDCTL_ENDPOINTS"},
		},
		"a CA alone":           {flags: standaloneFlags{cacert: "ca"}, want: local(pki{ca: "ca"})},
		"a CA alone on a node": {flags: standaloneFlags{cacert: "ca"}, files: node, want: local(pki{"ca", nodePKI.pairs, "", "kubeadm"})},
		"plain HTTP beats the node and variables": {
			flags: standaloneFlags{endpoints: []string{"http://c:3"}}, env: exported, files: node, want: etcdAccess{pki{}, []string{"http://c:3"}, "--endpoints"},
		},
		"variables that contradict each other": {env: map[string]string{"ETCDCTL_ENDPOINTS": "http://c:3", "ETCDCTL_CACERT": "ca"}, says: "ETCDCTL_CACERT is for TLS"},
		"Kubernetes' own CA":                   {flags: standaloneFlags{pkiDir: kubeadm}, files: node[:4], says: "has no etcd CA"},
		"a kubeadm worker":                     {files: node[:1], says: "found no etcd CA"},
		"k3s with SQLite":                      {files: under(k3s, "server-ca.crt", "server-ca.key", "client-ca.crt"), says: "found no etcd CA"},
	} {
		m := thisMachine()
		m.getenv = func(name string) string { return tc.env[name] }
		got, err := tc.flags.resolve(m, func(path string) bool { return slices.Contains(tc.files, path) })
		if tc.says != "" && (err == nil || !strings.Contains(err.Error(), tc.says)) || tc.says == "" && (err != nil || !reflect.DeepEqual(got, tc.want)) {
			t.Errorf("%s: got %+v, %v; want %+v, %q", name, got, err, tc.want, tc.says)
		}
	}
}

func TestStandaloneMistakesGiveOneLine(t *testing.T) {
	t.Parallel()
	dir, ca := t.TempDir(), newCA()
	cacert, cert, key := writePKI(t, dir, ca, "ca", "healthcheck-client")
	file := func(name string, data []byte) string { return writeFile(t, dir, name, data) }
	old := testutil.Must(ca.Issue(testutil.CertOptions{Lifetime: -time.Hour}))
	expired, otherKey := file("old.pem", slices.Concat(old.CertPEM, old.KeyPEM)), file("other.key", old.KeyPEM)
	garbage, empty, huge := file("garbage", []byte("\x1b[2Jhello")), file("empty", nil), file("huge", nil)
	testutil.NoError(t, os.Truncate(huge, 1<<40)) // It is sparse, and could not be read whole.
	file("bare/etcd/ca.crt", ca.CertPEM)
	dangling := file("dangling.conf", []byte(`{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
		"clusters": [{"name": "c", "cluster": {"certificate-authority": "gone.crt"}}]}`))
	plugin := file("plugin.conf", withHungPlugin(t, testutil.Kubeconfig{Server: "https://" + testutil.ClosedAddr(t), CA: ca.CertPEM}.Bytes()))
	good := "--pki-dir " + dir + " "
	sh := newShell(t)
	for _, tc := range []struct {
		flags string
		code  exitCode
		says  string
	}{
		{"--standalone", exitError, "found no etcd CA in " + sh.machine.pkiDirs[0]},
		{"--pki-dir /no/such", exitError, "--pki-dir: stat /no/such: no such file"},
		{"--pki-dir=", exitError, "--pki-dir is empty"},
		{good + "--endpoints=", exitError, "--endpoints is empty"},
		{"--pki-dir " + cert, exitError, "is not a folder"},
		{"--pki-dir " + t.TempDir(), exitError, "has no etcd CA"},
		{"--pki-dir " + dir + "/bare", exitError, "found no client certificate"},
		{"--cacert " + cacert + " --key " + key, exitError, "pass --cert"},
		{good + "prod", exitError, "give no CLUSTER"},
		{good + "--kubeconfig admin.conf", exitError, "as --cluster-kubeconfig"},
		{good + "--context x", exitError, "--context needs a management cluster"},
		{good + "--no-etcd x", exitError, "--no-etcd needs a management cluster"},
		{good + "--endpoints http://127.0.0.1:1", exitError, "--pki-dir is for TLS, and --endpoints has http://"},
		{"--endpoints http://127.0.0.1:1 --cacert " + cacert, exitError, "--cacert is for TLS"},
		{"--endpoints http://127.0.0.1:1 --cert " + cert, exitError, "--cert is for TLS"},
		{"--endpoints http://127.0.0.1:1,127.0.0.1:2", exitError, "give only one kind"},
		{"--endpoints 127.0.0.1:1 --user root:" + password, exitError, "give --endpoints as http://"},
		{good + "--endpoints https://http://127.0.0.1:1", exitError, "is not an https or http address"},
		{"--pki-dir " + dir + "/bare --user root:" + password, exitError, "found no client certificate"},
		{"--pki-dir " + dir + "/bare --cacert " + cacert, exitError, "found no client certificate"},
		{"--cacert " + garbage, exitUnreachable, "it holds no PEM block"},
		{good + "--endpoints localhost:port", exitError, `--endpoints: endpoint 0: "localhost:port" is not host:port`},
		{good + "--cacert /no/ca", exitError, "etcd's CA: open /no/ca: no such file"},
		{good + "--cert /no/cert", exitError, "open /no/cert: no such file"},
		{good + "--cert " + cert + " --key /no/key", exitError, "open /no/key: no such file"},
		{good + "--cacert " + dir, exitError, "is a directory"},
		{good + "--cacert " + huge, exitError, huge + " is over the limit of 1 MiB"},
		{good + "--cluster-kubeconfig " + huge, exitError, "over the limit"},
		{good + "--cluster-kubeconfig /no/conf", exitError, "--cluster-kubeconfig: open /no/conf"},
		{good + "--cluster-kubeconfig " + dangling, exitError, "gone.crt: no such file"},
		{good + "--cluster-kubeconfig " + garbage, exitUnreachable, "error: " + garbage + ": "},
		{good + "--cluster-kubeconfig " + plugin, exitUnreachable, "--allow-exec"},
		{good + "--cacert " + garbage, exitUnreachable, "error: " + garbage + ": it holds no PEM block"},
		{good + "--cacert " + empty, exitUnreachable, empty + ": the value is empty"},
		{good + "--cert " + key + " --key " + cert, exitUnreachable, "not swapped"},
		{good + "--cert " + cert, exitUnreachable, "no PRIVATE KEY"},
		{good + "--cert " + cert + " --key " + otherKey, exitUnreachable, "matches no certificate"},
		{good + "--cert " + expired, exitUnreachable, "expired at"},
	} {
		for _, command := range []string{"status ", "doctor -o json ", "snapshot - "} {
			sh.refuses(tc.code, command+tc.flags, tc.says)
		}
	}
	sh.refuses(exitError, "status -A "+good, "needs a management cluster")
}

func TestStandaloneTakesFilesAsTheyAre(t *testing.T) {
	t.Parallel()
	s, dir := newSite(t, testutil.EtcdOptions{}), t.TempDir()
	sh, ca, endpoint := onNode(t, s.Etcd, 0), s.Etcd.CA(), s.Etcd.Endpoints()[0]
	admin := writeFile(t, dir, "admin.conf", s.Kubeconfig().Bytes())
	healthy := "standalone/etcd is Healthy"
	writeFile(t, sh.machine.pkiDirs[0], "ca.crt", s.API.CA.CertPEM)

	sh.run(exitHealthy, "status --standalone", healthy, "Using etcd at "+sh.machine.etcd+" (this node), with ", "healthcheck-client.crt")
	cacert, cert, key := writePKI(t, dir+"/tls", ca, "server-ca", "client")
	sh.run(exitHealthy, "doctor --pki-dir "+dir+"/tls --cluster-kubeconfig "+admin, "etcd/client.crt", "ok quorum", "ok storage", "ok readiness")

	// As an editor on Windows leaves them.
	saved := func(parts ...[]byte) []byte {
		return slices.Concat([]byte("\ufeff"), bytes.ReplaceAll(slices.Concat(parts...), []byte("\n"), []byte("\r\n")), []byte("# from cp-1\r\n"))
	}
	client, config := testutil.Must(ca.Client("client")), testutil.Must(clientcmd.Load(s.Kubeconfig().Bytes()))
	config.Clusters["cluster"].CertificateAuthority, config.Clusters["cluster"].CertificateAuthorityData = "api-ca.crt", nil
	writeFile(t, dir, "api-ca.crt", saved(s.API.CA.CertPEM))
	sh.run(exitHealthy, "doctor --endpoints "+endpoint+"/,"+endpoint+" --cacert "+writeFile(t, dir, "ca.pem", saved(ca.CertPEM))+
		" --cert "+writeFile(t, dir, "both.pem", saved(client.KeyPEM, client.CertPEM))+
		" --cluster-kubeconfig "+writeFile(t, dir, "saved.conf", saved(testutil.Must(clientcmd.Write(*config)))), "(--endpoints)", "ok quorum", "ok readiness")

	// Away from the node, the API server leads to etcd.
	away := newShell(t)
	away.run(exitHealthy, "status --pki-dir "+dir+"/tls --cluster-kubeconfig "+admin+" --etcd-selector "+s.Selector(), healthy, "through the API server of "+admin)
	away.run(exitUnreachable, "doctor --pki-dir "+dir+"/tls", "BROKEN connection", "Refused")

	// With no member here and no API server, the way on is another member's address.
	dead := s.Kubeconfig()
	dead.Server = "https://" + testutil.ClosedAddr(t)
	for flags, want := range map[string]string{"": "BROKEN connection", " --cluster-kubeconfig " + writeFile(t, dir, "dead.conf", dead.Bytes()): "skipped local etcd"} {
		if report, _ := away.run(exitUnreachable, "doctor --pki-dir "+dir+"/tls"+flags, want, "--endpoints"); strings.Contains(report, "--standalone") {
			t.Errorf("the remedy is the mode in use:\n%s", report)
		}
	}

	// The variables count in standalone mode alone.
	away.env = map[string]string{"ETCDCTL_ENDPOINTS": endpoint, "ETCDCTL_CACERT": cacert, "ETCDCTL_CERT": cert, "ETCDCTL_KEY": key}
	away.run(exitHealthy, "status --standalone", healthy, "(ETCDCTL_ENDPOINTS)")
	managed := s.shell()
	managed.machine.getenv = func(name string) string {
		t.Errorf("%s was read with a management cluster", name)
		return ""
	}
	managed.run(exitHealthy, "status prod")

	// A year after kubeadm made them, all but the CAs have expired.
	old, stale := testutil.Must(ca.Issue(testutil.CertOptions{Lifetime: -time.Hour})), s.Kubeconfig()
	stale.Client = testutil.Must(s.API.CA.Issue(testutil.CertOptions{Lifetime: -time.Hour}))
	for name, data := range map[string][]byte{"healthcheck-client.crt": old.CertPEM, "healthcheck-client.key": old.KeyPEM, "ca.key": ca.KeyPEM} {
		writeFile(t, sh.machine.pkiDirs[0], "etcd/"+name, data)
	}
	sh.run(exitUnhealthy, "doctor --cluster-kubeconfig "+writeFile(t, dir, "stale.conf", stale.Bytes()),
		"healthcheck-client.crt: the certificate", "with a certificate signed with", "ok quorum", "BROKEN API expiry")

	foreign := t.TempDir()
	writePKI(t, foreign, newCA(), "ca", "peer")
	sh.run(exitUnreachable, "doctor --pki-dir "+foreign, "BROKEN connection", "Untrusted")
}

func TestANodeWithADeadAPIServer(t *testing.T) {
	t.Parallel()
	etcd, dir := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3}), t.TempDir()
	sh := onNode(t, etcd, 2)
	dead := testutil.Kubeconfig{Server: "https://" + testutil.ClosedAddr(t), CA: newCA().CertPEM, Token: "token"}
	writeFile(t, sh.machine.pkiDirs[0], "ca.crt", dead.CA)
	sh.common = []string{"--cluster-kubeconfig", writeFile(t, dir, "admin.conf", dead.Bytes())}
	doctor := func(want exitCode, flags string) (report doctorReport) {
		t.Helper()
		stdout, _ := sh.run(want, "doctor -o json "+flags)
		testutil.NoError(t, json.Unmarshal([]byte(stdout), &report))
		return report
	}
	testutil.Must(etcd.Admin().Put(t.Context(), "key", "value"))

	sh.run(exitHealthy, "status", "cp-1", "cp-2", "cp-3", "quorum: 1")
	sh.run(exitUnhealthy, "doctor --compare-data", "ok data the voters hold the same data at revision 2", "BROKEN TCP")
	for i, value := range []string{"same", "odd", "same"} {
		etcd.Member(i).PutLocally("other", value)
	}
	sh.run(exitUnhealthy, "doctor --compare-data", "BROKEN data these members differ from the majority: cp-2")
	if r := doctor(exitUnhealthy, ""); r.FirstBroken != "TCP" || r.Diagnosis != "" || r.ExitCode != exitUnhealthy || len(r.Members) != 3 {
		t.Errorf("got %+v", r)
	}

	// A watch sees each member go, and ends with the code of what it saw last.
	ctx, interrupt := context.WithTimeout(t.Context(), time.Minute)
	defer interrupt()
	frames, output := io.Pipe()
	code := make(chan exitCode, 1)
	go func() {
		code <- sh.call(ctx, "status --watch --interval 50ms -o json", output, io.Discard)
		_ = output.Close()
	}()
	decoder := json.NewDecoder(frames)
	await := func(what string, holds func(clusterSummary) bool) {
		t.Helper()
		for {
			var frame fleetSummary
			if err := decoder.Decode(&frame); err != nil {
				t.Fatalf("the watch never showed %s: %v", what, err)
			}
			if holds(frame.Clusters[0]) {
				return
			}
		}
	}
	await("a healthy cluster", func(s clusterSummary) bool { return s.Health == "Healthy" })
	etcd.Member(0).Stop()
	await("a dead member", func(s clusterSummary) bool { return s.Quorum && s.Members[0].Health == "Unhealthy" })
	etcd.Member(1).Stop()
	await("the lost quorum", func(s clusterSummary) bool { return !s.Quorum })
	interrupt()
	testutil.Must(io.Copy(io.Discard, frames))
	if got := <-code; got != exitUnhealthy {
		t.Errorf("the watch ended with %v", got)
	}

	// Each command starts afresh, and learns of the others from the survivor.
	const diagnosis = "etcd has lost its quorum. Down: cp-1, cp-2. Answering: cp-3."
	if stdout, _ := sh.run(exitUnhealthy, "doctor", "BROKEN member cp-1", "BROKEN member cp-2", "Save a snapshot now"); !strings.HasPrefix(stdout, diagnosis+"\n") {
		t.Errorf("the lost quorum does not come first:\n%s", stdout)
	}
	if r := doctor(exitUnhealthy, "--compare-data"); r.FirstBroken != "quorum" || r.Diagnosis != diagnosis {
		t.Errorf("got %+v", r)
	}
	sh.run(exitUnhealthy, "status", "no quorum", "member cp-1 is Unhealthy", "member cp-2 is Unhealthy")
	sh.run(exitHealthy, "snapshot "+filepath.Join(dir, "db"), "from member cp-3", "no quorum confirmed")
}
