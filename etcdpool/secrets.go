package etcdpool

import (
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"
)

// secretIndex knows which clusters read which Secrets. Several may share one.
type secretIndex struct {
	mu       sync.Mutex
	bySecret map[types.NamespacedName]map[*cluster]struct{}
	byReader map[*cluster][]types.NamespacedName
}

func (x *secretIndex) set(reader *cluster, secrets []types.NamespacedName) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.bySecret == nil {
		x.bySecret, x.byReader = map[types.NamespacedName]map[*cluster]struct{}{}, map[*cluster][]types.NamespacedName{}
	}
	for _, secret := range x.byReader[reader] {
		if delete(x.bySecret[secret], reader); len(x.bySecret[secret]) == 0 {
			delete(x.bySecret, secret)
		}
	}
	delete(x.byReader, reader)
	for _, secret := range secrets {
		if x.bySecret[secret] == nil {
			x.bySecret[secret] = map[*cluster]struct{}{}
		}
		x.bySecret[secret][reader], x.byReader[reader] = struct{}{}, secrets
	}
}

func (x *secretIndex) readers(secret types.NamespacedName) []*cluster {
	x.mu.Lock()
	defer x.mu.Unlock()
	return slices.Collect(maps.Keys(x.bySecret[secret]))
}

// rereadBudget keeps a failing fleet from flooding the management cluster.
// Clusters that keep failing queue apart, so they do not hold up one whose
// token has just been revoked.
type rereadBudget struct{ first, again *rate.Limiter }

func newRereadBudget(qps float32) rereadBudget {
	burst := max(1, int(2*qps))
	return rereadBudget{rate.NewLimiter(rate.Limit(qps), burst), rate.NewLimiter(rate.Limit(qps), burst)}
}

// reserve returns how long a read must wait.
func (b rereadBudget) reserve(again bool) time.Duration {
	if again {
		return b.again.Reserve().Delay()
	}
	return b.first.Reserve().Delay()
}
