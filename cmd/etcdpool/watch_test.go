package main

import (
	"context"
	"encoding/json"
	"io"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestAWatchOutlivesTheMemberThatItWasGiven(t *testing.T) {
	t.Parallel()
	etcd := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	testutil.NoError(t, etcd.MoveLeader(t.Context(), etcd.Member(0)))
	sh, given, endpoints := onNode(t, etcd, 0), etcd.Member(2), etcd.Endpoints()
	ctx, interrupt := context.WithTimeout(t.Context(), time.Minute)
	defer interrupt()
	frames, output := io.Pipe()
	go func() {
		_ = sh.call(ctx, "status -w --interval 50ms -o json --endpoints "+endpoints[2], output, io.Discard)
		_ = output.Close()
	}()
	decoder := json.NewDecoder(frames)
	awaitHealthy := func(members int) {
		t.Helper()
		for frame := (fleetSummary{}); len(frame.Clusters) == 0 || frame.Clusters[0].Health != "Healthy" || len(frame.Clusters[0].Members) != members; {
			if err := decoder.Decode(&frame); err != nil {
				t.Fatalf("the watch never showed %d healthy members, and ended with %+v: %v", members, frame, err)
			}
		}
	}
	awaitHealthy(3)
	given.Stop()
	for { // etcd refuses until it has noticed.
		if _, err := etcd.Member(0).Admin().MemberRemove(ctx, given.ID()); err == nil || ctx.Err() != nil {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	awaitHealthy(2)
	interrupt()
	testutil.Must(io.Copy(io.Discard, frames))

	// An address at which no member was ever seen may be a mistake.
	sh.run(exitUnhealthy, "status --endpoints "+endpoints[0]+","+endpoints[2], "no etcd member is known")
}
