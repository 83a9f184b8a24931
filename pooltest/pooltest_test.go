package pooltest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/pooltest"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestMain(m *testing.M) { testutil.Main(m, testutil.ManagerLeftover) }

// inspect describes what an inspection finds.
func inspect(t *testing.T, c *pooltest.Cluster) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
	defer cancel()
	report, err := etcdadmin.New(c.Pool).Inspect(ctx, c.Key)
	if errors.Is(err, remoteerr.ErrConnection) {
		return "unreachable"
	}
	testutil.NoError(t, err)
	var found []string
	for _, m := range report.Members {
		if m.ID != c.MemberID(m.Node) {
			t.Errorf("%s has the ID %x", m.Node, m.ID)
		}
		found = append(found, m.Health.String())
		for _, alarm := range m.Alarms {
			found = append(found, string(alarm))
		}
	}
	return fmt.Sprint(found, " quorum ", report.Quorum)
}

func TestEverySwitchTakesEffectBeforeItReturns(t *testing.T) {
	const well = "[Healthy Healthy Healthy] quorum true"
	for _, apiServer := range []bool{false, true} {
		t.Run(fmt.Sprint("API server ", apiServer), func(t *testing.T) {
			t.Parallel()
			c := pooltest.New(t, pooltest.Options{APIServer: apiServer})
			secrets := func() string { return fmt.Sprint(c.Secrets()) }
			for _, tc := range []struct {
				name   string
				flip   func()
				want   string
				rotate bool
			}{
				{"nothing", func() {}, well, false},
				{"StopMember", func() { c.StopMember("cp-2") }, "[Healthy Unhealthy Healthy] quorum true", false},
				{"LoseQuorum", c.LoseQuorum, "[Unhealthy Unhealthy Unhealthy] quorum false", false},
				{"Cut of a node", func() { c.Cut("cp-1") }, "[Unknown Healthy Healthy] quorum true", false},
				{"Cut", func() { c.Cut() }, "unreachable", false},
				{"Freeze of a node", func() { c.Freeze("cp-3") }, "[Healthy Healthy Unknown] quorum true", false},
				{"Freeze", func() { c.Freeze() }, "unreachable", false},
				{"RotateCA", c.RotateCA, well, true},
				{"MoveEndpoint", c.MoveEndpoint, well, apiServer},
				{"MoveEndpoint after a Cut", func() { c.Cut(); c.MoveEndpoint() }, well, apiServer},
				{"RotateCA after a Cut", func() { c.Cut(); c.RotateCA() }, "unreachable", true},
				{"RotateCA after a Freeze", func() { c.Freeze("cp-3"); c.RotateCA(); c.Heal() }, well, true},
				{"RotateCA without a quorum", func() { c.LoseQuorum(); c.RotateCA(); c.Heal() }, well, true},
				{"MoveEndpoint after a Cut of a node", func() { c.Cut("cp-1"); c.MoveEndpoint(); c.Heal() }, well, apiServer},
			} {
				before := secrets()
				if tc.flip(); tc.rotate != (secrets() != before) {
					t.Errorf("%s: the Secrets have changed: %v", tc.name, !tc.rotate)
				}
				if got := inspect(t, c); got != tc.want {
					t.Errorf("%s: got %s, want %s", tc.name, got, tc.want)
				}
				if c.Heal(); inspect(t, c) != well {
					t.Fatalf("%s: not well after Heal: %s", tc.name, inspect(t, c))
				}
			}

			c.RaiseAlarm("cp-1", etcdadmin.AlarmNoSpace)
			if got, want := inspect(t, c), "[Healthy NOSPACE Healthy Healthy] quorum true"; got != want {
				t.Errorf("got %s, want %s", got, want)
			}
			if _, err := c.Etcd().Put(t.Context(), "key", "value"); !errors.Is(err, rpctypes.ErrNoSpace) {
				t.Errorf("a write got %v", err)
			}
			if apiServer {
				var nodes corev1.NodeList
				testutil.NoError(t, testutil.Must(client.New(c.RESTConfig(), client.Options{})).List(t.Context(), &nodes))
				if len(nodes.Items) != 3 {
					t.Errorf("%d Nodes", len(nodes.Items))
				}
			}
		})
	}
}

func TestHealLeavesARemovedMemberStopped(t *testing.T) {
	t.Parallel()
	c := pooltest.New(t, pooltest.Options{})
	c.StopMember("cp-3")
	testutil.Eventually(t, "the removal", func() error { return etcdadmin.New(c.Pool).Remove(t.Context(), c.Key, c.MemberID("cp-3")) })
	c.LoseQuorum()
	c.Heal()
	if got, want := inspect(t, c), "[Healthy Healthy] quorum true"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// fatal records the message with which a switch ends its test.
type fatal struct {
	testing.TB
	message *string
}

func (f fatal) Fatal(args ...any) { f.Fatalf("%s", fmt.Sprint(args...)) }

func (f fatal) Fatalf(format string, args ...any) {
	*f.message = fmt.Sprintf(format, args...)
	panic(f)
}

func TestMisuseIsNamed(t *testing.T) {
	t.Parallel()
	tb := fatal{t, new(string)}
	c := pooltest.New(tb, pooltest.Options{Members: 1})
	for says, misuse := range map[string]func(){
		"the nodes are [cp-1]":     func() { c.StopMember("cp-9") },
		"has no alarm":             func() { c.RaiseAlarm("cp-1", "FIRE") },
		"needs Options.APIServer":  func() { c.RESTConfig() },
		"needs a quorum":           func() { c.LoseQuorum(); c.RaiseAlarm("cp-1", etcdadmin.AlarmNoSpace) },
		"Publish needs":            func() { c.Publish(nil) },
		"give Options.Pool to New": func() { c.Another(pooltest.Options{Pool: etcdpool.Options{QPS: 1}}) },
		"default/test already":     func() { c.Another(pooltest.Options{Key: c.Key}) },
		"both a namespace and":     func() { c.Another(pooltest.Options{Key: client.ObjectKey{Name: "alone"}}) },
		`a node "cp-1" already`:    func() { c.AddNode("cp-1") },
		"no file matches":          func() { pooltest.NewManagement(tb, "crd/*.yaml") },
		"read pooltest.go":         func() { pooltest.NewManagement(tb, "pooltest.go") },
		"needs Options.Auth":       c.RotatePassword,
		"a node on each side":      func() { c.Partition("cp-1") },
		"a positive delay":         func() { c.Slow("cp-1", 0) },
		"an empty snapshot":        func() { c.Restore(nil) },
		"Apply needs":              func() { c.Apply("testdata/*.yaml") },
		"Notify needs a pool":      func() { c.Notify(nil) },
		"RotateCA needs TLS":       func() { c.Another(pooltest.Options{Empty: true, PlainHTTP: true}).RotateCA() },
		"1 to 5":                   func() { pooltest.New(tb, pooltest.Options{Members: 6}) },
	} {
		func() {
			defer func() { _ = recover() }()
			misuse()
		}()
		if !strings.Contains(*tb.message, says) {
			t.Errorf("want %q, got %q", says, *tb.message)
		}
	}
}

func TestAnOptionThatWouldBeIgnoredIsRefused(t *testing.T) {
	t.Parallel()
	profileFor := func(context.Context, client.ObjectKey) (etcdpool.Profile, error) { return etcdpool.K3s(), nil }
	for says, options := range map[string]pooltest.Options{
		"Pool.Credentials would be replaced": {Pool: etcdpool.Options{Credentials: kubeconfig.Secrets{}}},
		"Pool.Profile would be replaced":     {Pool: etcdpool.Options{Profile: etcdpool.RKE2()}},
		"Pool.ProfileFor would be replaced":  {Pool: etcdpool.Options{ProfileFor: profileFor}},
		"for none, set Options.Empty":        {Members: -1},
		"leave out Options.Members":          {Empty: true, Members: 1},
		"to your pods":                       {Pods: true, PlainHTTP: true, Members: 3},
		"leave out Options.Stacked":          {Pods: true, Stacked: true},
		"leave out Options.Auth":             {Pods: true, PlainHTTP: true, Auth: true},
		"set Options.PlainHTTP":              {Pods: true},
		"leave out Options.APIServer":        {Stacked: true, APIServer: true},
		"APIServer with Options.Empty":       {Stacked: true, Empty: true},
		"APIServer with Options.PlainHTTP":   {Stacked: true, PlainHTTP: true},
	} {
		tb := fatal{t, new(string)}
		func() {
			defer func() { _ = recover() }()
			pooltest.New(tb, options)
		}()
		if !strings.Contains(*tb.message, says) {
			t.Errorf("want %q, got %q", says, *tb.message)
		}
	}
}
