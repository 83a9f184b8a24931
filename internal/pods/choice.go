package pods

import (
	"cmp"
	"maps"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file chooses the pod that leads to each node's member, and works out where that pod's etcd listens. There is a
// choice because other pods may carry the same labels: a backup, a defragmentation job, a shell.

// role says what a pod does. A pod with a higher role is a better way to reach a member.
type role int

const (
	// unknown may be a proxy, or a pod that does not lead to etcd at all.
	unknown role = iota
	// proxy passes connections on to an etcd outside it, as on k3s.
	proxy
	// server runs etcd.
	server
	// static is the pod etcd-<node> of kubeadm and RKE2.
	static
)

type podFacts struct {
	name, node string
	role       role
	resident   bool  // kept on its node by a kubelet, a DaemonSet or a StatefulSet
	running    bool  // and not terminating
	ready      bool  // the kubelet reports every container as ready
	starts     int32 // how often its containers have been started
	created    int64
	listenURLs string // etcd's --listen-client-urls, or empty if the pod does not show them

	// The rest is set only if each pod is a member.
	uid          types.UID
	set          string // the name of its StatefulSet, if any
	declaresPort bool
}

// advancedFrom reports whether the pod's etcd may have begun to listen since the facts were before.
func (p podFacts) advancedFrom(before podFacts) bool {
	return p.running && !before.running || p.ready && !before.ready || p.starts > before.starts
}

// factsOf returns the facts of a pod. It reports false if the pod cannot lead to a member, because it is on no node or
// belongs to a Job.
func factsOf(pod *corev1.Pod) (podFacts, bool) {
	var controller string
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		controller = owner.Kind
	}
	var starts int32
	for i := range pod.Status.ContainerStatuses {
		c := &pod.Status.ContainerStatuses[i]
		starts += c.RestartCount
		if c.State.Running != nil {
			starts++
		}
	}
	return podFacts{
		name: pod.Name, node: pod.Spec.NodeName, role: roleOf(pod), created: pod.CreationTimestamp.Unix(), listenURLs: listenURLsOf(pod), starts: starts,
		resident: controller == "Node" || controller == "DaemonSet" || controller == "StatefulSet",
		ready:    len(pod.Status.ContainerStatuses) > 0 && !slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return !c.Ready }),
		running:  pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil,
	}, pod.Spec.NodeName != "" && controller != "Job"
}

func roleOf(pod *corev1.Pod) role {
	switch {
	case pod.Name == "etcd-"+pod.Spec.NodeName:
		return static
	case strings.Contains(strings.TrimSuffix(pod.Name, pod.Spec.NodeName), "proxy"):
		return proxy
	}
	return roleOfContainers(pod)
}

func roleOfContainers(pod *corev1.Pod) role {
	best := unknown
	for i := range pod.Spec.Containers {
		best = max(best, roleOfContainer(&pod.Spec.Containers[i]))
	}
	return best
}

func roleOfContainer(c *corev1.Container) role {
	// Without a command, the image says what runs.
	program, _, _ := strings.Cut(strings.ReplaceAll(path.Base(c.Image), "@", ":"), ":")
	if len(c.Command) > 0 {
		program = path.Base(c.Command[0])
	}
	words := slices.Concat(c.Command, c.Args)
	switch {
	case program == "socat", slices.Contains(words, "grpc-proxy"), slices.Contains(words, "gateway"):
		return proxy
	case program == "etcdctl", program == "etcdutl":
		return unknown
	case program == "etcd", c.Name == "etcd":
		return server
	default:
		return unknown
	}
}

// compare orders the pods of one node, with the best last. A pod's role counts for more than whether it is running: if
// a member's pod is down, the member is unreachable, and an unrelated running pod must not be chosen instead.
func compare(a, b podFacts) int {
	return cmp.Or(
		cmp.Compare(a.rank(), b.rank()),
		cmp.Compare(a.created, b.created),
		cmp.Compare(a.name, b.name),
	)
}

// rank scores a pod. Each quality in the list outweighs all the later qualities together.
func (p podFacts) rank() (rank int) {
	for _, has := range [...]bool{p.role == static, p.role != unknown, p.resident, p.running} {
		rank *= 2
		if has {
			rank++
		}
	}
	return rank
}

// choose returns one endpoint for each node that has a member, sorted.
func choose(pods map[string]podFacts, route state.PodRoute) []state.Endpoint {
	best, highest := map[string]podFacts{}, unknown
	for _, pod := range pods {
		highest = max(highest, pod.role)
		if rival, contested := best[pod.node]; !contested || compare(pod, rival) > 0 {
			best[pod.node] = pod
		}
	}
	var endpoints []state.Endpoint
	for _, node := range slices.Sorted(maps.Keys(best)) {
		pod := best[node]
		if pod.role == unknown && highest == static {
			continue // Where members have static pods, an unknown pod is taken to be unrelated.
		}
		// If the cluster has static pods, any other pod counts as a proxy, even if it looks like etcd.
		endpoints = append(endpoints, pod.endpoint(node, route, pod.role < max(server, highest)))
	}
	return endpoints
}

// ByNode returns the pod that the pool would choose on each node that has a member.
func ByNode(list []corev1.Pod) map[string]*corev1.Pod {
	facts, named := map[string]podFacts{}, map[string]*corev1.Pod{}
	for i := range list {
		if f, usable := factsOf(&list[i]); usable {
			facts[f.name], named[f.name] = f, &list[i]
		}
	}
	chosen := map[string]*corev1.Pod{}
	for _, endpoint := range choose(facts, state.PodRoute{}) {
		chosen[endpoint.Node] = named[endpoint.Pod.Name]
	}
	return chosen
}

// endpoint returns the way through the pod to the member that is known as node.
func (p podFacts) endpoint(node string, route state.PodRoute, proxied bool) state.Endpoint {
	return state.Endpoint{
		Node: node, Pod: types.NamespacedName{Namespace: route.Namespace, Name: p.name}, PodUID: p.uid,
		Port: route.Port, ServerName: route.ServerName, Plain: route.Plain,
		Proxied: proxied, NoLoopback: p.mayListenElsewhere(route.Port),
	}
}

// The functions below find where a pod's etcd listens. A port-forward connects to the pod's loopback address, so an
// etcd that listens only on other addresses refuses the connection just as a dead etcd does.

// listenFlag matches etcd's --listen-client-urls flag and captures its value, even inside a shell script.
var listenFlag = regexp.MustCompile(`-listen-client-urls[= ]+["']?([^\s"']+)`)

// listenURLsOf returns etcd's client listen URLs, or "" if the pod does not show them, as with a configuration file.
func listenURLsOf(pod *corev1.Pod) string {
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		if flags := listenFlag.FindAllStringSubmatch(strings.Join(slices.Concat(c.Command, c.Args), " "), -1); flags != nil {
			return strings.Clone(flags[len(flags)-1][1]) // If the flag is repeated, etcd uses the last value.
		}
		if v := slices.IndexFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == "ETCD_LISTEN_CLIENT_URLS" }); v >= 0 {
			return c.Env[v].Value
		}
	}
	return ""
}

// mayListenElsewhere reports whether etcd may be running in the pod even if the pod refuses a tunnel. If the pod does
// not show where etcd listens, the answer is whether the kubelet reports the pod as ready.
func (p podFacts) mayListenElsewhere(port int) bool {
	if p.listenURLs == "" {
		return p.ready
	}
	return !coverLoopback(p.listenURLs, port)
}

// coverLoopback reports whether any of the URLs is known to accept connections to port on loopback. A URL that contains
// a variable does not count.
func coverLoopback(urls string, port int) bool {
	return slices.ContainsFunc(strings.Split(urls, ","), func(text string) bool {
		u, err := url.Parse(text)
		if err != nil || u.Port() != strconv.Itoa(port) {
			return false
		}
		ip, _ := netip.ParseAddr(u.Hostname())
		return ip.IsUnspecified() || slices.Contains([]string{"", "localhost", "127.0.0.1", "::1"}, u.Hostname())
	})
}
