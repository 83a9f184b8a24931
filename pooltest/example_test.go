package pooltest_test

import (
	"context"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// A table of faults, and what the code under test must make of each.
func TestMayRemove(t *testing.T) {
	for name, tc := range map[string]struct {
		fault   func(*pooltest.Cluster)
		allowed bool
	}{
		"all is well":            {func(*pooltest.Cluster) {}, true},
		"another member is down": {func(c *pooltest.Cluster) { c.StopMember("cp-2") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			c := pooltest.New(t, pooltest.Options{})
			tc.fault(c)
			report, err := etcdadmin.New(c.Pool).Inspect(t.Context(), c.Key)
			if err != nil {
				t.Fatal(err)
			}
			if verdict := report.MayRemove(c.MemberID("cp-1")); verdict.Allowed != tc.allowed {
				t.Errorf("got %+v", verdict)
			}
		})
	}
}

func ExampleCluster_RestartMember() {
	_ = func(ctx context.Context, c *pooltest.Cluster, admin *etcdadmin.Admin) error {
		err := admin.Restart(ctx, c.Key, c.MemberID("cp-1"), func(ctx context.Context) error {
			return c.RestartMember(ctx, "cp-1")
		})
		return err
	}
}

func ExampleCluster_Notify() {
	_ = func(t *testing.T, c *pooltest.Cluster, check func(error)) {
		pool, err := etcdpool.New(etcdpool.Options{Credentials: c.Credentials(), ProfileFor: c.ProfileFor})
		check(err)
		t.Cleanup(pool.Close)
		c.Notify(pool)
	}
}

// The kit needs a test to clean up with, so this example is a test function.
func ExampleNew() {
	_ = func(t *testing.T) {
		c := pooltest.New(t, pooltest.Options{Members: 3})
		c.StopMember(c.Leader())

		etcd, err := c.Pool.Etcd(t.Context(), c.Key)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := etcd.Put(t.Context(), "key", "value"); err != nil {
			t.Errorf("a write after the loss of the leader: %v", err)
		}
	}
}
