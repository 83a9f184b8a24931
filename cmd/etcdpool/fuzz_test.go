package main

import (
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// Whatever a file of profiles holds, a rule that is accepted gives a route that the pool takes.
func FuzzProfiles(f *testing.F) {
	for _, entry := range []string{
		"{match: '*', distribution: k3s, selector: 'a={name}'}",
		"{match: a/b, endpoints: ['https://{name}.{namespace}:2379/'], noAPIServer: true, serverName: etcd}",
		"{match: 'a?', hosted: {selector: a=b, namespace: '{namespace}', port: 1}, cert: {secret: 'x/{name}', key: k}}",
		"{match: a, endpoints: ['http://b:1'], user: '{name}', password: {secret: c}}",
		"{match: a, noEtcd: true}]\n---\n[",
	} {
		f.Add([]byte("clusters: [" + entry + "]"))
	}
	key := types.NamespacedName{Namespace: "namespace", Name: "name"}
	f.Fuzz(func(t *testing.T, file []byte) {
		accepted, err := parseRules(file)
		if (err == nil) == (len(accepted) == 0) {
			t.Fatalf("got %d rules and the error %v", len(accepted), err)
		}
		accepted.clustersIn(key.Namespace, nil)
		for _, r := range accepted {
			if p := r.plan(key, kubeconfig.Policy{}); p.hosted == nil && checkRoute(p.profile.Route) != nil {
				t.Errorf("the rule %+v gives a route that is refused", r)
			}
		}
	})
}
