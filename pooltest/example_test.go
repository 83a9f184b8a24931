package pooltest_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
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
