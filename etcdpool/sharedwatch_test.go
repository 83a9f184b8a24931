package etcdpool_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestWatchesFromManyClientsLeaveRoomForCalls(t *testing.T) {
	t.Parallel()
	const streams = 20
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{MaxStreams: streams})
	h := newHostedEtcd(t, e, e.Endpoints())
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var watches []clientv3.WatchChan
	for i := range 3 * streams {
		watches = append(watches, h.anyVoter().Watch(ctx, strconv.Itoa(i)))
	}
	for i, watch := range watches {
		testutil.NoError(t, errOf(h.anyVoter().Put(ctx, strconv.Itoa(i), "value")))
		wantEqual(t, "events", len((<-watch).Events), 1)
	}
}

func TestProgressGoesOnlyToTheClientThatHasAskedForIt(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	h, ctx := newHostedEtcd(t, e, e.Endpoints()), t.Context()
	asker, other := h.anyVoter(), h.anyVoter()
	asked, unasked, periodic := asker.Watch(ctx, "key"), other.Watch(ctx, "key"), other.Watch(ctx, "key", clientv3.WithProgressNotify())
	testutil.NoError(t, asker.RequestProgress(ctx))
	for _, watch := range []clientv3.WatchChan{asked, periodic} {
		response := <-watch
		wantEqual(t, "it is a notification", response.IsProgressNotify(), true)
	}
	testutil.NoError(t, asker.Close())
	testutil.Must(other.Put(ctx, "key", "value"))
	wantEqual(t, "events in the other client's first response", len((<-unasked).Events), 1)
}
