package main

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// clustersIn returns, sorted, the clusters that have a kubeconfig among a
// namespace's Secrets, and those that a rule names in full. "" is all namespaces.
func (rs rules) clustersIn(namespace string, secrets []metav1.PartialObjectMetadata) []types.NamespacedName {
	kubeconfigOf := func(key types.NamespacedName) types.NamespacedName {
		return rs.find(key).layout(key, etcdpool.Profile{}).Kubeconfig.Secret
	}
	var keys []types.NamespacedName
	taken := map[types.NamespacedName]bool{}
	add := func(key types.NamespacedName) { keys, taken[kubeconfigOf(key)] = append(keys, key), true }

	var templates []string
	for _, r := range rs {
		templates = append(templates, r.Kubeconfig.Secret)
		key := splitName(r.Match, "")
		if key.Namespace != "" && !strings.ContainsAny(r.Match, `*?[\`) && (namespace == "" || namespace == key.Namespace) {
			add(key)
		}
	}
	const usual = "{name}-kubeconfig"
	for _, template := range append(templates, usual) {
		prefix, suffix, variable := strings.Cut(template, "{name}")
		if !variable {
			continue
		}
		for _, secret := range secrets {
			name := strings.TrimSuffix(strings.TrimPrefix(secret.Name, prefix), suffix)
			key, own := types.NamespacedName{Namespace: secret.Namespace, Name: name}, types.NamespacedName{Namespace: secret.Namespace, Name: secret.Name}
			// Providers keep further ones, such as <cluster>-user-kubeconfig.
			owner, labelled := secret.Labels["cluster.x-k8s.io/cluster-name"]
			further := template == usual && labelled && owner != name
			if name != secret.Name && !further && !taken[own] && kubeconfigOf(key) == own {
				add(key)
			}
		}
	}
	slices.SortFunc(keys, func(a, b types.NamespacedName) int { return strings.Compare(a.String(), b.String()) })
	return slices.Compact(keys)
}
