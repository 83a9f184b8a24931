package etcdpool_test

import (
	"errors"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestEtcdFollowsARestoreOntoOneNode(t *testing.T) {
	t.Parallel()
	// In neither case does a known member's revision go back. Only the cluster
	// ID tells of the change, and at first one member of three reports it.
	for name, rebuild := range map[string]func(f *fixture, snapshot []byte) error{
		"from the latest revision": func(f *fixture, snapshot []byte) error { return f.Etcd.Restore(f.t.Context(), snapshot) },
		"with a new member ID":     func(f *fixture, _ []byte) error { return f.Etcd.Replace(f.t.Context(), nil) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(3))
			survivor, lost, etcd := f.allMembers()[0], f.Nodes()[1:], f.etcd()
			events := etcd.Watch(t.Context(), "key")
			f.write(1)
			oldCluster := receive(t, events).Header.ClusterId
			snapshot := testutil.Must(f.Etcd.Snapshot(t.Context()))

			for _, n := range lost {
				f.Etcd.Discard(n.Member)
			}
			testutil.NoError(t, rebuild(f, snapshot))
			// After this, the survivor has nothing new to say of itself.
			testutil.Eventually(t, "the survivor leads a new cluster", func() error {
				status, err := survivor.Status(t.Context(), "")
				if err == nil && (status.Header.ClusterId == oldCluster || status.Leader == 0) {
					return errors.New("it is in the old cluster or has no leader")
				}
				return err
			})

			for _, n := range lost {
				testutil.NoError(t, n.DeletePod(t.Context(), n.Pod))
			}
			testutil.EventuallyEqual(t, "members", func() int { return len(f.status().Members) }, 1)
			testutil.Eventually(t, "Etcd serves again", func() error { return errOf(f.pool.Etcd(t.Context(), f.Key)) })
			list, err := etcd.MemberList(t.Context())
			testutil.NoError(t, err)
			wantEqual(t, "members in etcd's list", len(list.Members), 1)

			wantReason(t, receive(t, events).Err(), remoteerr.Closed)
			events = etcd.Watch(t.Context(), "key")
			revision := f.write(1)
			response := receive(t, events)
			testutil.NoError(t, response.Err())
			wantEqual(t, "revision on a new watch", response.Events[0].Kv.ModRevision, revision)
		})
	}
}
