package etcdpool_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestAGetterThatFollowsClosedStartsTheClusterAfresh(t *testing.T) {
	t.Parallel()
	var reason atomic.Pointer[remoteerr.Reason]
	pool := newPool(t, testutil.NewSecretStore(), logr.Discard(), noTrials, func(o *etcdpool.Options) {
		o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			return etcdpool.Profile{}, remoteerr.New(remoteerr.APIServer, *reason.Load(), errors.New("the hook says so"))
		}
	})
	key := types.NamespacedName{Namespace: "default", Name: "recreated"}
	// The second getter races with the pool's clean-up after the first.
	for range 200 {
		for _, want := range []remoteerr.Reason{remoteerr.Closed, remoteerr.NotReady} {
			reason.Store(&want)
			wantReason(t, errOf(pool.Clientset(t.Context(), key)), want)
		}
		pool.Forget(key)
	}
}
