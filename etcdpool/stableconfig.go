package etcdpool

import (
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/stable"
)

// StableConfig returns a configuration from which to build any of client-go's
// clients: dynamic, discovery, metadata or generated. It does no I/O, holds no
// credentials, and is the caller's to change.
//
// Those clients are like the pool's own. They follow rotations and moves, share the
// cluster's connection and rate limit, send a mutation at most once, give typed
// errors, and fail with the reason Closed once the cluster is forgotten. Their
// informers are client-go's, which serve old data in an outage and may list again
// after it. A request other than a watch or a log has APITimeout to finish.
//
// Its Host is made up, and differs for each cluster. A tool that would dial that
// itself, as client-go's exec and port-forward do, fails at once: use [Pool.Exec] or
// [Pool.DialPod]. To give another process a kubeconfig, use [Pool.RESTConfig].
func (p *Pool) StableConfig(key types.NamespacedName) *rest.Config {
	h := p.reserveHandle(key)
	return stable.Config(key, p.options.UserAgent, stable.Parts{
		API: h.api, Scheme: p.options.Scheme, Mapper: h.mapper, Cache: h.cache, Client: h.client, LiveClient: h.liveClient,
	})
}
