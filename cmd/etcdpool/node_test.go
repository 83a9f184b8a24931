package main

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/server/v3/embed"
	corev1 "k8s.io/api/core/v1"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// writeManifest writes a static pod beside a node's PKI folder, as kubeadm does, with hostData mounted at /var/lib/etcd.
func writeManifest(t *testing.T, pkiDir, name, hostData string, flags ...string) string {
	t.Helper()
	return writeFile(t, filepath.Dir(pkiDir), "manifests/"+name+".yaml", fmt.Appendf(nil, `apiVersion: v1
kind: Pod
spec:
  containers:
  - command: [%s, "%s"]
    volumeMounts: [{mountPath: /etc/kubernetes/pki/etcd, name: certs}, {mountPath: /var/lib/etcd, name: data}]
  volumes: [{name: certs, hostPath: {path: /etc/kubernetes/pki/etcd}}, {name: data, hostPath: {path: %q}}]
`, name, strings.Join(flags, `", "`), hostData))
}

func TestAKubeconfigIsNeverPairedWithAnotherClustersEtcd(t *testing.T) {
	t.Parallel()
	here, workload, dir := testutil.NewTestEtcd(t, testutil.EtcdOptions{NodePrefix: "management"}), newSite(t, testutil.EtcdOptions{}), t.TempDir()
	file, config := filepath.Join(dir, "workload.db"), " --cluster-kubeconfig "+writeFile(t, dir, "workload.conf", workload.Kubeconfig().Bytes())
	sh := onNode(t, here, 0)
	own := sh.machine.pkiDirs[0]
	refused := func(flags, says string) {
		t.Helper()
		for _, command := range []string{"status", "doctor", "snapshot " + file} {
			sh.refuses(exitError, command+config+flags, says, "--pki-dir")
		}
	}
	refused("", "nothing shows")
	writeFile(t, own, "ca.crt", newCA().CertPEM)
	refused("", "another cluster's")
	refused(" --endpoints "+here.Endpoints()[0], "another cluster's")
	refused(" --endpoints "+here.Endpoints()[0]+" --pki-dir "+own, "another cluster's")
	// A gateway may have a CA of its own, so certificates that are named are tried, but only on the kubeconfig's own pods.
	config += " --etcd-selector " + workload.Selector()
	sh.run(exitUnreachable, "snapshot "+file+config+" --pki-dir "+own, "through the API server", "Untrusted")

	sh.env["ETCDCTL_CACERT"], sh.env["ETCDCTL_CERT"], sh.env["ETCDCTL_KEY"] = writePKI(t, t.TempDir(), here.CA(), "ca", "client")
	refused("", "nothing shows")
	if exists(file) {
		t.Fatal("a snapshot was saved")
	}

	copied := t.TempDir()
	writePKI(t, copied, workload.Etcd.CA(), "ca", "healthcheck-client")
	sh.run(exitHealthy, "snapshot "+file+config+" --pki-dir "+copied, "from member "+workload.Node(0).Member.Name)
}

func TestANodesOwnEtcdIsFound(t *testing.T) {
	t.Parallel()
	ca := newCA()
	kubeadm := func() (*shell, string) {
		sh := newShell(t)
		sh.machine.pkiDirs[0] += "/pki"
		writePKI(t, sh.machine.pkiDirs[0], ca, "ca", "healthcheck-client")
		return sh, sh.machine.pkiDirs[0]
	}

	sh, _ := kubeadm()
	_, port, _ := net.SplitHostPort(sh.machine.etcd)
	ipv6 := startEtcd(t, ca, false, serving(t, ca, testutil.CertOptions{Names: []string{"::1"}}), func(config *embed.Config) {
		config.ListenClientUrls = []url.URL{{Scheme: "https", Host: net.JoinHostPort("::1", port)}}
		config.AdvertiseClientUrls = config.ListenClientUrls
	})
	sh.run(exitHealthy, "doctor --standalone", "Using etcd at "+ipv6+" (this node)")

	elsewhere := startEtcd(t, ca, false)
	sh, pki := kubeadm()
	writeManifest(t, pki, "kube-apiserver", "", "--etcd-servers=https://"+elsewhere)
	sh.run(exitHealthy, "doctor --standalone", "Using etcd at "+elsewhere+" (this node's API server)")
	writeManifest(t, pki, "etcd", "", "--listen-client-urls=https://"+testutil.ClosedAddr(t)+",https://"+elsewhere)
	sh.run(exitHealthy, "doctor --standalone", "Using etcd at "+elsewhere+" (this node)")
}

func TestANodeWithNoEtcdSaysSo(t *testing.T) {
	t.Parallel()
	sh, server := newShell(t), filepath.Join(t.TempDir(), "k3s/server")
	sh.machine.pkiDirs[0] = server + "/tls"
	sqlite := writeFile(t, server, "db/state.db", nil)
	sh.refuses(exitUnreachable, "doctor --standalone", "this node has no etcd", "SQLite")
	writePKI(t, server+"/tls", newCA(), "server-ca", "client") // k3s makes these whatever it stores in.
	sh.refuses(exitUnreachable, "doctor --standalone", "this node has no etcd", "SQLite")
	testutil.NoError(t, os.Remove(sqlite))
	sh.refuses(exitUnreachable, "status --standalone", "this node has no etcd", "--endpoints")
	writeFile(t, server, "db/etcd/member/snap/db", nil)
	sh.run(exitUnreachable, "doctor --standalone", "BROKEN connection", "journalctl --unit=k3s")
}

func TestWhereAPodKeepsItsData(t *testing.T) {
	t.Parallel()
	for flags, want := range map[string]string{
		"--data-dir=/var/lib/etcd":                "/mnt/restored",
		"--data-dir=/var/lib/etcd/data":           "/mnt/restored/data",
		"--data-dir=/var/lib/etcd2":               "",
		"--data-dir=/var/lib/etcd --wal-dir=/wal": "",
		"--data-dir=/var/lib/etcd --wal-dir /wal": "",
		"--data-dir=/var/lib/etcd -wal-dir=/wal":  "",
		"--data-dir /var/lib/etcd":                "/mnt/restored",
		"--data-dir":                              "",
		"":                                        "",
	} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{
			Containers: []corev1.Container{{Args: strings.Fields(flags), VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/var/lib/etcd"}}}},
			Volumes:    []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/mnt/restored"}}}},
		}}
		if got := settingsOf(pod).DataDir; got != want {
			t.Errorf("%s: got %q, want %q", flags, got, want)
		}
	}
}

func TestAPodsSettingMayBeInItsEnvironment(t *testing.T) {
	t.Parallel()
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Env: []corev1.EnvVar{{Name: "ETCD_WAL_DIR", Value: "/wal"}}}}}}
	if got := flagOf(pod, "wal-dir"); got != "/wal" {
		t.Errorf("got %q", got)
	}
}
