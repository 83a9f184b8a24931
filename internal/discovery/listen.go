package discovery

import (
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// This file reads where a pod's etcd listens. A port-forward ends on the pod's
// loopback, so an etcd that listens elsewhere refuses just as a dead one does.

// listenFlag also finds the flag inside a shell's script.
var listenFlag = regexp.MustCompile(`-listen-client-urls[= ]+["']?([^\s"']+)`)

// listenURLsOf returns "" if the pod does not show them, as with a configuration file.
func listenURLsOf(pod *corev1.Pod) string {
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		if flags := listenFlag.FindAllStringSubmatch(strings.Join(slices.Concat(c.Command, c.Args), " "), -1); flags != nil {
			return strings.Clone(flags[len(flags)-1][1]) // The last one counts.
		}
		if v := slices.IndexFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == "ETCD_LISTEN_CLIENT_URLS" }); v >= 0 {
			return c.Env[v].Value
		}
	}
	return ""
}

// mayListenElsewhere reports whether etcd may run in a pod that refuses a tunnel. If the
// pod does not show where etcd listens, its kubelet's word that it is ready counts.
func (p podFacts) mayListenElsewhere(port int) bool {
	if p.listenURLs == "" {
		return p.ready
	}
	return !coverLoopback(p.listenURLs, port)
}

// coverLoopback reports whether one of the URLs is known to take connections to a
// port on loopback. One that holds a variable is not.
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
