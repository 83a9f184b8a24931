package main

import (
	"cmp"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// invocation is what the remedies need to know of how the command was run.
type invocation struct {
	program string
	// flags choose the same clusters again, together with endpoints and, in standalone mode, the credentials.
	flags, endpoints []string
	// kubectlFlags choose the management cluster.
	kubectlFlags []string

	// The rest is for standalone mode.
	identity         string
	node             node
	certificateFiles []string
	// conflicting are the variables that etcdctl must not see.
	conflicting []string
}

// console writes the commands that reach one cluster. It does no I/O. No command holds a password or a key.
type console struct {
	invocation
	plan
	key        types.NamespacedName
	layout     kubeconfig.Layout
	standalone bool
	// stamp goes into the names of new files, so that no remedy overwrites or reads those of an earlier one.
	stamp string

	// minted is set if the client certificate is signed with the CA's key.
	minted bool
	// needsRoot is set if the user may see etcd's status and do no more, so that the commands must log in as root.
	needsRoot bool
	// pods has the etcd pod on each node, if etcd is reached by tunnels.
	pods map[string]*corev1.Pod
}

func (f *fleet) console(key types.NamespacedName) console {
	return console{
		invocation: f.invocation, plan: f.plan(key), key: key, layout: f.loader(key).Layout, standalone: f.management == nil,
		stamp: time.Now().UTC().Format("20060102-150405"),
	}
}

// asRoot returns the console whose commands ask for the password of etcd's user root.
func (c console) asRoot() console {
	for _, login := range []kubeconfig.Item{c.layout.EtcdUser, c.layout.EtcdPassword} {
		if strings.HasPrefix(login.Origin, "ETCDCTL_") && !slices.Contains(c.conflicting, login.Origin) {
			c.conflicting = append(slices.Clip(c.conflicting), login.Origin)
		}
	}
	c.layout.EtcdUser, c.layout.EtcdPassword, c.needsRoot = kubeconfig.Item{Data: []byte("root")}, kubeconfig.Item{}, true
	return c
}

// etcdpool returns a command of this program for the same cluster.
func (c console) etcdpool(verb string, args ...string) string {
	all, endpointsFlag := []string{verb, c.key.String()}, "--etcd-endpoints="
	if c.standalone {
		all, endpointsFlag = append(all[:1], c.credentialFlags()...), "--endpoints="
	}
	if len(c.endpoints) > 0 {
		all = append(all, endpointsFlag+strings.Join(c.endpoints, ","))
	}
	command := quote(c.program) + words(slices.Concat(all, c.flags, args)...)
	if slices.Contains(c.conflicting, "ETCDCTL_PASSWORD") {
		command = "env -u ETCDCTL_PASSWORD " + command
	}
	return command
}

func (c console) credentialFlags() (flags []string) {
	switch l := c.layout; {
	case c.plain():
	case c.minted:
		flags = []string{"--pki-dir=" + filepath.Dir(l.EtcdCAKey.Origin)}
	case c.noCertificate:
		flags = []string{"--cacert=" + l.EtcdCA.Origin}
	default:
		flags = []string{"--cacert=" + l.EtcdCA.Origin, "--cert=" + l.EtcdClientCert.Origin, "--key=" + l.EtcdClientKey.Origin}
	}
	return append(flags, c.userFlag()...)
}

func (c console) plain() bool {
	return c.layout.EtcdCA.Data == nil && c.layout.EtcdCA.Secret.Name == ""
}

// userFlag names etcd's user, unless a variable does. Without a password, etcdctl and this program ask for one.
func (c console) userFlag() []string {
	if user := c.layout.EtcdUser; user.Data != nil && user.Origin != "ETCDCTL_USER" {
		name, _, _ := strings.Cut(string(user.Data), ":") // The rest may be a password.
		return []string{"--user=" + name}
	}
	return nil
}

// at returns the console for the same credentials at other addresses.
func (c console) at(endpoints ...string) console {
	c.endpoints = endpoints
	return c
}

// managementKubectl begins a command for the management cluster.
func (c console) managementKubectl(namespace string) string {
	return "kubectl" + words(c.kubectlFlags...) + sh(" --namespace=%s", namespace)
}

// kubectl begins a command for the cluster's own API server.
func (c console) kubectl() string {
	return "kubectl --kubeconfig=" + fileOf(c.layout.Kubeconfig, "kubeconfig")
}

// logs returns the command that shows the log of the member on a node or at an address, or "" if none is known.
func (c console) logs(node string) string {
	switch pod := c.pods[node]; {
	case c.hosted != nil:
		return c.managementKubectl(c.hosted.Namespace) + sh(" logs --tail=50 %s", node)
	case pod != nil:
		return c.kubectl() + sh(" --namespace=%s logs --tail=50 %s", pod.Namespace, pod.Name)
	case !c.node.listensAt(node):
		return ""
	case c.node.distribution == "k3s":
		return "journalctl --unit=k3s --lines=50"
	default:
		return `crictl logs --tail=50 "$(crictl ps --all --latest --quiet --name='^etcd$')"`
	}
}

// etcdctl begins a command for one member. Through the API server that is the etcdctl in the member's pod.
func (c console) etcdctl(m etcdadmin.Member) string {
	route, tunnels := c.profile.Route.(etcdpool.PortForward)
	if !tunnels {
		return c.ownEtcdctl(c.urlOf(m))
	}
	dir := path.Join(pkiDirs[c.distribution], "etcd")
	ca, pair := path.Join(dir, "server-ca.crt"), path.Join(dir, "server-client")
	if c.distribution == "kubeadm" {
		ca, pair = path.Join(dir, "ca.crt"), path.Join(dir, "server")
	}
	pod := c.pods[m.Node]
	if !c.runsInPods() || pod == nil {
		return sh("etcdctl --endpoints=%s --cacert=%s --cert=%s --key=%s", c.urlOf(m), ca, pair+".crt", pair+".key") + words(c.userFlag()...)
	}
	exec := c.kubectl() + sh(" --namespace=%s exec %s", cmp.Or(route.Namespace, pod.Namespace), pod.Name)
	if c.userFlag() != nil {
		exec += " --stdin --tty"
	}
	return exec + sh(" -- etcdctl --endpoints=https://localhost:2379 --cacert=%s --cert=%s --key=%s",
		cmp.Or(flagOf(pod, "trusted-ca-file"), ca), cmp.Or(flagOf(pod, "cert-file"), pair+".crt"), cmp.Or(flagOf(pod, "key-file"), pair+".key"),
	) + words(c.userFlag()...)
}

// runsInPods reports whether the pods to which the tunnels lead have an etcdctl. Those of k3s are only proxies.
func (c console) runsInPods() bool { return c.distribution != "k3s" && len(c.pods) > 0 }

// howToRun returns what the commands of etcdctl need that is not at hand, as sentences that begin with a space.
func (c console) howToRun() (text string) {
	switch {
	case c.hosted != nil:
		text = " Run etcdctl where the members' addresses can be reached."
	case !c.direct() && !c.runsInPods():
		text = " Run etcdctl on a control-plane node, as root."
	}
	if c.needsRoot {
		text += " etcd has authentication on, and this user lacks the role root, so etcdctl asks for root's password."
	}
	return text
}

// urlOf returns the address at which the member was reached, or else the one that it advertises.
func (c console) urlOf(m etcdadmin.Member) string {
	switch {
	case !c.byAddress() && len(m.ClientURLs) > 0:
		return m.ClientURLs[0]
	case c.plain():
		return "http://" + m.Node
	default:
		return "https://" + m.Node
	}
}

// ownEtcdctl begins a command that runs on this machine, with the credentials that this program has used.
func (c console) ownEtcdctl(url string) string {
	command, l := sh("etcdctl --endpoints=%s", url), c.layout
	if !c.plain() {
		command += " --cacert=" + fileOf(l.EtcdCA, "ca.crt")
	}
	if c.minted {
		command += " --cert=" + scratch("signed.crt") + " --key=" + scratch("signed.key")
	} else if !c.plain() && !c.noCertificate {
		command += " --cert=" + fileOf(l.EtcdClientCert, "client.crt") + " --key=" + fileOf(l.EtcdClientKey, "client.key")
	}
	if l.EtcdPassword.Secret.Name != "" {
		command = `ETCDCTL_PASSWORD="$(cat ` + scratch("password") + `)" ` + command
	}
	if len(c.conflicting) > 0 {
		command = "env -u " + strings.Join(c.conflicting, " -u ") + " " + command
	}
	return command + words(c.userFlag()...)
}

// scratch names a file in the folder that console.setup makes.
func scratch(name string) string { return `"$creds/` + name + `"` }

// fileOf returns the file that a credential was read from or, for a Secret, its copy.
func fileOf(item kubeconfig.Item, copyName string) string {
	if item.Data != nil {
		return quote(item.Origin)
	}
	return scratch(copyName)
}

// setup returns the action that makes the scratch files which some commands name, or nil if they name none.
func (c console) setup(commands []string) *action {
	var needed []string
	uses := func(name string) bool {
		return slices.ContainsFunc(slices.Concat(commands, needed), func(command string) bool { return strings.Contains(command, scratch(name)) })
	}
	l := c.layout
	if uses("signed.crt") {
		needed = []string{
			"openssl req -new -newkey rsa:2048 -nodes -subj /CN=etcdpool -keyout " + scratch("signed.key") + " |\n  openssl x509 -req -days 1 -set_serial 1" +
				" -CA " + fileOf(l.EtcdCA, "ca.crt") + " -CAkey " + fileOf(l.EtcdCAKey, "ca.key") + " -out " + scratch("signed.crt"),
		}
	}
	for _, file := range []struct {
		name string
		item kubeconfig.Item
	}{
		{"password", l.EtcdPassword}, {"client.key", l.EtcdClientKey}, {"client.crt", l.EtcdClientCert},
		{"ca.key", l.EtcdCAKey}, {"ca.crt", l.EtcdCA}, {"kubeconfig", l.Kubeconfig},
	} {
		if secret := file.item.Secret; uses(file.name) {
			template := "--output=go-template={{index .data `" + file.item.Key + "` | base64decode}}"
			needed = slices.Insert(needed, 0, c.managementKubectl(secret.Namespace)+sh(" get secret %s %s >", secret.Name, template)+scratch(file.name))
		}
	}
	if needed == nil {
		return nil
	}
	return &action{`Put the credentials for the commands below in a private folder. Afterwards, delete it with rm -r "$creds".`, slices.Insert(needed, 0, "creds=$(mktemp -d)")}
}
