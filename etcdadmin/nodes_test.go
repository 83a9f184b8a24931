package etcdadmin_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// reportOf takes members as "name@node", with either part empty. Their IDs count from 1.
func reportOf(members string) (r etcdadmin.Report) {
	for i, member := range strings.Fields(members) {
		name, node, _ := strings.Cut(member, "@")
		r.Members = append(r.Members, etcdadmin.Member{
			ID: uint64(i + 1), Name: name, Node: node, PeerURLs: []string{fmt.Sprintf("https://10.0.0.%d:2380", i+1)},
		})
	}
	return r
}

func TestMemberOn(t *testing.T) {
	for members, want := range map[string]uint64{
		"a@a b@b":                     2,
		"a@a b@":                      2,
		"a@a b-0123abcd@":             2,
		"a@a etcd1@b":                 2,
		"a@10.0.0.1:2379 b@[::1]:443": 2,
		"b-0123abcd@ b-4567abcd@b":    2,
		"b-0123abcd@ b-4567abcd@":     0,
		"a@a b@c":                     0,
		"a@a b-2@":                    0,
		"a@a @":                       0,
		"a@a B@":                      2,
		"a@a B-0123ABCD@":             2,
		"a@a b.example.com@b":         2,
		"a@a b.example.com@":          0,
	} {
		if m, found := reportOf(members).MemberOn("b"); m.ID != want || found != (want != 0) {
			t.Errorf("%s: got member %d and %v, want %d", members, m.ID, found, want)
		}
	}
	if m, found := reportOf("a@ @").MemberOn(""); found {
		t.Errorf("no node has member %d", m.ID)
	}
}

func TestTheRouteDecidesWhereNamesAreNotTheNodes(t *testing.T) {
	for members, node := range map[string]string{
		"prod-etcd-1@prod-cp-1 prod-etcd-2@prod-cp-2": "prod-cp-2",
		"etcd1@etcd01 etcd2@etcd02":                   "etcd02",
		"etcd1@master1 etcd2@master2":                 "master2",
	} {
		if m, _ := reportOf(members).MemberOn(node); m.ID != 2 {
			t.Errorf("%s: got member %d", members, m.ID)
		}
	}
	// These are named as nodes are, and not as their own.
	for _, members := range []string{"cp-4@cp-1 cp-5@cp-2", "c-cp-b7k2p@c-cp-xbcdf", "ip-10-0-1-5@ip-10-0-2-7"} {
		r := reportOf(members)
		if m, found := r.MemberOn(r.Members[0].Node); found {
			t.Errorf("%s: got member %d", members, m.ID)
		}
	}
}

func TestUnaccounted(t *testing.T) {
	for _, tc := range []struct {
		name, members string
		nodes         []string
		want          string
	}{
		{"all is well", "a@a b@b", []string{"a", "b"}, "[]"},
		{"a machine is dead", "a@a b@", []string{"a", "b"}, "[]"},
		{"a machine is deleted", "a@a b@", []string{"a"}, "[2]"},
		{"its pod is still there", "a@a b@b", []string{"a"}, "[2]"},
		{"the kubelet has lowered a name", "a@a B@", []string{"a", "b"}, "[]"},
		{"or has cut its domain off", "a@a b.example.com@", []string{"a", "b"}, "[]"},
		{"a name that no node could have", "a@a my_etcd@", []string{"a", "b"}, "[]"},
		{"a dead machine is made again under its name", "a@a b@ @", []string{"a", "b"}, "[]"},
		{"an address has passed on", "cp-1@cp-1 cp-4@cp-3", []string{"cp-1", "cp-4"}, "[]"},
		{"a machine has no node yet", "a@a b@b", []string{"a", ""}, "[]"},
		{"a learner's machine is starting", "a@a @ c@", []string{"a", "b"}, "[3]"},
		{"a learner has no machine", "a@a @", []string{"a"}, "[2]"},
		{"a node's earlier member", "a-0123abcd@ a-4567abcd@a", []string{"a"}, "[1]"},
		{"either of two", "a-0123abcd@ a-4567abcd@", []string{"a"}, "[]"},
		{"names that say nothing", "etcd0@a etcd1@", []string{"a", "b"}, "[]"},
		{"addresses, and names that say nothing", "a.etcd@h1:2379 b.etcd@h2:2379", []string{"a", "b"}, "[]"},
		{"addresses, and each node has its member", "a@h1:2379 b@h2:2379", []string{"a"}, "[2]"},
		{"names that say nothing, and no node without a member", "etcd0@a etcd1@", []string{"a"}, "[2]"},
	} {
		var ids []uint64
		for _, m := range reportOf(tc.members).Unaccounted(tc.nodes...) {
			ids = append(ids, m.ID)
		}
		if got := fmt.Sprint(ids); got != tc.want {
			t.Errorf("%s: got %s, want %s", tc.name, got, tc.want)
		}
	}
}

func TestALearnerMayBeThatOfAMachineWhoseOldMemberIsSilent(t *testing.T) {
	r := reportOf("a@a b@b @")
	r.Members[1].Cause = errors.New("its kubelet is not up")
	if strays := r.Unaccounted("a", "b"); len(strays) > 0 {
		t.Errorf("got %+v", strays)
	}
}

func TestATunnelShowsWhoseAMemberIsWhateverItsName(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Key: key, Etcd: testutil.EtcdOptions{Members: 3, NameSuffix: "0", SkipReconfigCheck: true}})
	admin := etcdadmin.New(newPool(t, testutil.NewSecretStore(c.Secrets()...), etcdpool.PortForward{Selector: c.Selector()}))
	awaitHealthy(t, admin, 3)
	testutil.Eventually(t, "the removal", func() error { return admin.RemoveNode(t.Context(), key, c.Node(2).Name) })
	wantMembers(t, c.Node(0).Member, 2)
}

func TestInitialCluster(t *testing.T) {
	const one, two, three = "=https://10.0.0.1:2380,", "=https://10.0.0.2:2380,", "=https://10.0.0.3:2380"
	for _, tc := range []struct{ members, name, want string }{
		{"a@ b@ @", "c", "a" + one + "b" + two + "c" + three},
		{"a@ @ @", "c", "a" + one + "2" + two + "c" + three},
		{"a@ c@ @", "c", "a" + one + "2" + two + "c" + three},
		{"a@ x=https://evil,y@ @", "c", "a" + one + "2" + two + "c" + three},
		{"a@ b@ @", "c,d", "cannot be a member's name"},
		{"a@ b@ @", "", "cannot be a member's name"},
		{"a@ b@", "c", "inspect again"},
	} {
		got, err := reportOf(tc.members).InitialCluster(3, tc.name)
		if got != tc.want && (err == nil || !strings.Contains(err.Error(), tc.want)) {
			t.Errorf("%s: got %q and %v, want %q", tc.members, got, err, tc.want)
		}
	}
}

func TestANewPoolRemovesTheMemberOfADeletedMachine(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		suffix string
		rule   func(member, node string) bool
	}{
		"kubeadm":      {},
		"k3s":          {suffix: "-0123abcd"},
		"a given rule": {suffix: ".etcd", rule: func(member, node string) bool { return member == node+".etcd" }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testutil.NewTestCluster(t, testutil.ClusterOptions{Key: key, Etcd: testutil.EtcdOptions{Members: 3, NameSuffix: tc.suffix, SkipReconfigCheck: true}})
			testutil.NoError(t, c.Etcd.MoveLeader(t.Context(), c.Node(0).Member))
			dead, id := c.Node(2), c.Node(2).Member.ID()
			testutil.NoError(t, c.RemoveNode(t.Context(), dead))
			pool := newPool(t, testutil.NewSecretStore(c.Secrets()...), etcdpool.PortForward{Selector: c.Selector()})
			admin := etcdadmin.New(pool, etcdadmin.WithNaming(tc.rule))

			report := awaitHealthy(t, admin, 2)
			if m, found := report.MemberOn(dead.Name); !found || m.ID != id || m.Node != "" {
				t.Fatalf("got %+v", m)
			}
			if tc.rule != nil {
				err := etcdadmin.New(pool).RemoveNode(t.Context(), key, dead.Name)
				wantUnsafe(t, err, "named after their nodes")
			}
			for range 2 {
				testutil.NoError(t, admin.RemoveNode(t.Context(), key, dead.Name))
				wantMembers(t, c.Node(0).Member, 2)
			}
		})
	}
}

func TestRemoveNodeRefusesInDoubt(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3, SkipReconfigCheck: true})
	p := &tap{Pool: direct(t, e.CA(), e.Members()...)}
	admin := etcdadmin.New(p)
	await(t, admin, allHealthy)
	alsoOn := func(member, node string) *etcdadmin.Admin {
		return etcdadmin.New(p, etcdadmin.WithNaming(func(m, n string) bool { return m == n || m == member && n == node }))
	}
	wantUnsafe(t, alsoOn("cp-2", "cp-3").RemoveNode(t.Context(), key, "cp-3"), "both member")
	wantUnsafe(t, alsoOn("cp-2", "gone").RemoveNode(t.Context(), key, "gone"), "is on node cp-2")
	if err := admin.RemoveNode(t.Context(), key, ""); err == nil {
		t.Error("a node with no name passes for removed")
	}
	testutil.NoError(t, admin.RemoveNode(t.Context(), key, "gone"))

	testutil.Must(admin.AddLearner(t.Context(), key, "https://127.0.0.1:1"))
	for _, node := range []string{"cp-3", "gone"} {
		wantUnsafe(t, admin.RemoveNode(t.Context(), key, node), "has no name yet")
	}

	e.Member(1).Stop()
	e.Member(2).Stop()
	if err := admin.RemoveNode(t.Context(), key, "cp-9"); err == nil {
		t.Error("a node passes for removed with no quorum")
	}
	p.wantSent(t, "")
}
