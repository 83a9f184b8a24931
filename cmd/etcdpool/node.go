package main

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
)

// machine describes the host that the command runs on.
type machine struct {
	getenv func(string) string
	// stdin is read only for a password, and only if it is a terminal. It may be nil.
	stdin *os.File
	// pkiDirs are where control-plane nodes keep their certificates.
	pkiDirs []string
	// etcd is the address at which a control-plane node's own member usually listens.
	etcd string
}

// pkiDirs has each distribution's folder of certificates.
var pkiDirs = map[string]string{"kubeadm": "/etc/kubernetes/pki", "rke2": "/var/lib/rancher/rke2/server/tls", "k3s": "/var/lib/rancher/k3s/server/tls"}

func thisMachine() machine {
	return machine{getenv: os.Getenv, stdin: os.Stdin, pkiDirs: []string{pkiDirs["kubeadm"], pkiDirs["rke2"], pkiDirs["k3s"]}, etcd: "127.0.0.1:2379"}
}

// node is what a control-plane node's files say about its etcd. It is zero on any other machine, and a field is empty if
// the files do not say.
type node struct {
	distribution string
	memberSettings
	// manifest is the file of kubeadm's static pod.
	manifest string
	// external has the addresses of the API server's etcd, if that is on other machines.
	external []string
	// noEtcd is the evidence that the node runs no member. With sqlite, the whole cluster has none.
	noEtcd string
	sqlite bool
}

// memberSettings are some of etcd's flags, named as in its configuration file.
type memberSettings struct {
	Name       string `json:"name"`
	DataDir    string `json:"data-dir"`
	ListenURLs string `json:"listen-client-urls"`
	PeerURLs   string `json:"initial-advertise-peer-urls"`
}

// ownFolder returns the folder of this machine's own certificates if ca is etcd's CA there, or else "".
func (m machine) ownFolder(ca string) string {
	for _, dir := range m.pkiDirs {
		if ca != "" && sameFile(filepath.Dir(ca), filepath.Join(dir, "etcd")) {
			return dir
		}
	}
	return ""
}

// readNode reads the files beside a node's folder of certificates. They only add to what is known, so a file that
// cannot be read is left out.
func readNode(ctx context.Context, pkiDir, distribution string) node {
	n, beside := node{distribution: distribution}, filepath.Dir(pkiDir)
	if distribution == "rke2" || distribution == "k3s" {
		data, sqlite := filepath.Join(beside, "db/etcd"), filepath.Join(beside, "db/state.db")
		switch {
		case exists(filepath.Join(data, "member")):
			n.memberSettings, _ = readYAML[memberSettings](ctx, filepath.Join(data, "config"))
			n.DataDir = data
		case exists(sqlite):
			n.noEtcd, n.sqlite = "its cluster is kept in SQLite, in "+sqlite, true
		default:
			n.noEtcd = "there is no " + filepath.Join(data, "member")
		}
		return n
	}
	manifest := filepath.Join(beside, "manifests/etcd.yaml")
	if pod, ok := readYAML[corev1.Pod](ctx, manifest); ok {
		n.manifest, n.memberSettings = manifest, settingsOf(&pod)
	} else if server, ok := readYAML[corev1.Pod](ctx, filepath.Join(beside, "manifests/kube-apiserver.yaml")); ok {
		// With the usual address, the node has a member whose manifest has been moved aside.
		if servers := tlsAddresses(flagOf(&server, "etcd-servers")); !slices.Contains(servers, "127.0.0.1:2379") && !slices.Contains(servers, "[::1]:2379") {
			n.external = servers
		}
	}
	return n
}

func readYAML[T memberSettings | corev1.Pod](ctx context.Context, path string) (content T, ok bool) {
	data, err := readFile(ctx, path)
	ok = err == nil && yaml.Unmarshal(data, &content) == nil
	return content, ok
}

func settingsOf(pod *corev1.Pod) memberSettings {
	s := memberSettings{Name: flagOf(pod, "name"), ListenURLs: flagOf(pod, "listen-client-urls"), PeerURLs: flagOf(pod, "initial-advertise-peer-urls")}
	if flagOf(pod, "wal-dir") == "" { // Otherwise the data is in two folders, and no remedy may take one for the whole.
		s.DataDir = hostPathOf(pod, flagOf(pod, "data-dir"))
	}
	return s
}

// flagOf returns the last value of a flag in a pod's first container, or else that of etcd's variable for it, or "".
func flagOf(pod *corev1.Pod, name string) (value string) {
	if len(pod.Spec.Containers) == 0 {
		return ""
	}
	container := &pod.Spec.Containers[0]
	for _, variable := range container.Env {
		if variable.Name == "ETCD_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_")) {
			value = variable.Value
		}
	}
	args := slices.Concat(container.Command, container.Args)
	for i, arg := range args {
		switch flag, text, joined := strings.Cut(arg, "="); {
		case flag != "--"+name && flag != "-"+name:
		case joined:
			value = text
		case i+1 < len(args):
			value = args[i+1]
		}
	}
	return value
}

// hostPathOf returns the node's folder that a pod's first container has mounted at path, or "". After a restore the two
// often differ.
func hostPathOf(pod *corev1.Pod, path string) string {
	if path == "" {
		return ""
	}
	for _, mount := range pod.Spec.Containers[0].VolumeMounts {
		i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.HostPath != nil })
		if below, err := filepath.Rel(mount.MountPath, path); err == nil && filepath.IsLocal(below) && i >= 0 {
			return filepath.Join(pod.Spec.Volumes[i].HostPath.Path, mount.SubPath, below)
		}
	}
	return ""
}

// tlsAddresses returns the host and port of each https URL in a list. An address for all interfaces becomes loopback.
func tlsAddresses(urls string) (addresses []string) {
	for _, endpoint := range splitEndpoints(urls) {
		if u, err := url.Parse(endpoint); err == nil && u.Scheme == "https" {
			host := cmp.Or(map[string]string{"0.0.0.0": "127.0.0.1", "::": "::1"}[u.Hostname()], u.Hostname())
			addresses = append(addresses, net.JoinHostPort(host, u.Port()))
		}
	}
	return addresses
}

// ownEtcd returns the address of this machine's member, and whether anything listens there. If the node's files do not
// give it, it is the usual port on the loopback address of IPv4 or IPv6.
func (m machine) ownEtcd(ctx context.Context, n node, timeout time.Duration) (address string, listens bool) {
	candidates := tlsAddresses(n.ListenURLs)
	if len(candidates) == 0 {
		_, port, _ := net.SplitHostPort(m.etcd)
		candidates = []string{m.etcd, net.JoinHostPort("::1", port)}
	}
	for _, address := range candidates {
		if conn, err := (&net.Dialer{Timeout: timeout}).DialContext(ctx, "tcp", address); err == nil {
			_ = conn.Close()
			return address, true
		}
	}
	return candidates[0], false
}

// listensAt reports whether an address is that of this node's member.
func (n node) listensAt(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return n.distribution != "" && (etcdconn.IsLoopback(host) && n.ListenURLs == "" || slices.Contains(tlsAddresses(n.ListenURLs), address))
}

// isRestorable reports whether all is known that a restore on this node needs.
func (n node) isRestorable() bool { return n.DataDir != "" && n.Name != "" && n.PeerURLs != "" }

// databaseFile names the member's database for a message.
func (n node) databaseFile() string {
	if n.DataDir == "" {
		return "member/snap/db in its --data-dir"
	}
	return filepath.Join(n.DataDir, "member/snap/db")
}
