package pods

import (
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file chooses the members on a route where each pod is one. Pods do not compete for a node there, so an unrelated
// pod with the same labels has to be recognised by what it runs and by what it belongs to.

// asMember returns the facts of a pod that may itself be a member. The user has chosen such a pod's name, so the name
// says nothing of its role.
func (p podFacts) asMember(pod *corev1.Pod, port int) podFacts {
	p.uid, p.set, p.role = pod.UID, statefulSetOf(pod), roleOfContainers(pod)
	if p.listenURLs != "" {
		p.role = server
	}
	p.declaresPort = slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(declared corev1.ContainerPort) bool { return int(declared.ContainerPort) == port })
	})
	return p
}

// statefulSetOf returns the name of a pod's StatefulSet, or "". The label counts as well as the owner, because pods have
// no owner while their StatefulSet is being made again, as it is to resize its volumes.
func statefulSetOf(pod *corev1.Pod) string {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "StatefulSet" {
		return owner.Name
	}
	if ordinal := strings.LastIndexByte(pod.Name, '-'); ordinal > 0 && pod.Labels[appsv1.StatefulSetPodNameLabel] == pod.Name {
		return pod.Name[:ordinal]
	}
	return ""
}

// etcdSets holds the names of the StatefulSets that have been seen to run etcd.
type etcdSets map[string]bool

// after returns the sets that count, given the pods that exist now. If none of them has a pod, the sets stay as they
// were. Otherwise a pod with another etcd in it would be taken for the cluster while the only member restarts.
func (sets etcdSets) after(pods map[string]podFacts) etcdSets {
	now := etcdSets{}
	for _, pod := range pods {
		if pod.set != "" && (pod.role == server || sets[pod.set]) {
			now[pod.set] = true
		}
	}
	if len(now) == 0 {
		return sets
	}
	return now
}

// chooseByPod returns one endpoint for each pod that is a member, sorted.
func chooseByPod(pods map[string]podFacts, sets etcdSets, route state.PodRoute) []state.Endpoint {
	runsEtcd := func(p podFacts) bool { return p.role == server }
	isMember := func(p podFacts) bool { return p.role == unknown && (p.set != "" || p.declaresPort) }
	if len(sets) > 0 {
		isMember = func(p podFacts) bool { return sets[p.set] }
	} else if slices.ContainsFunc(slices.Collect(maps.Values(pods)), runsEtcd) {
		isMember = runsEtcd
	}
	var endpoints []state.Endpoint
	for _, name := range slices.Sorted(maps.Keys(pods)) {
		if pod := pods[name]; isMember(pod) {
			endpoints = append(endpoints, pod.endpoint(name, route, !runsEtcd(pod)))
		}
	}
	return endpoints
}
