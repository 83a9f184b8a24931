package main

import (
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// scene builds machines and a report from words such as "v1-a:dead,sick".
func scene(words string) (machines []machine, report etcdadmin.Report) {
	for i, word := range strings.Fields(words) {
		node, traits, _ := strings.Cut(word, ":")
		has := func(trait string) bool { return strings.Contains(traits, trait) }
		m := machine{Node: node, PeerURL: "https://" + node, Started: !has("new"), Dead: has("dead")}
		member := etcdadmin.Member{ID: uint64(i + 1), PeerURLs: []string{m.PeerURL}, Learner: has("learner")}
		if _, heir, inherited := strings.Cut(traits, "address="); inherited {
			member.PeerURLs = []string{"https://" + heir}
		}
		if m.Started {
			member.Name = node
		}
		if m.Started && !has("gone") {
			member.Node = node
		}
		if m.Started && !m.Dead && !has("sick") {
			member.Health = etcdadmin.Healthy
		}
		if !has("gone") {
			machines = append(machines, m)
		}
		if !has("unlisted") {
			report.Members = append(report.Members, member)
		}
	}
	return machines, report
}

func TestPlan(t *testing.T) {
	for name, tc := range map[string]struct{ scene, want string }{
		"all is as asked":                           {"v2-a v2-b v2-c", ""},
		"a sick member is left to recover":          {"v2-a v2-b:sick v2-c", ""},
		"too few":                                   {"v2-a", "create"},
		"an old version is replaced by adding":      {"v2-a v1-b v2-c", "create"},
		"a version that only begins alike is old":   {"v2-a v2-b v2-rc-c", "create"},
		"a new machine":                             {"v2-a v2-b:new,unlisted", "add v2-b"},
		"a learner that has not started":            {"v2-a v2-b:new,learner", "start v2-b"},
		"a learner":                                 {"v2-a v2-b:learner", "promote v2-b"},
		"one learner at a time":                     {"v2-a v2-b:new,unlisted v2-c:learner", "promote v2-c"},
		"the old version goes first":                {"v2-a v2-b v1-c v2-d", "remove v1-c"},
		"of equals the sick one goes":               {"v2-a v2-b v2-c:sick v2-d", "remove v2-c"},
		"a removed member's machine":                {"v1-a:unlisted v2-b v2-c v2-d", "delete v1-a"},
		"a dead machine goes before one is added":   {"v2-a v2-b v2-c:dead v2-d:new,unlisted", "remove v2-c"},
		"a nameless learner would hide its owner":   {"v2-a v2-b v2-c:dead v2-d:new,learner", "start v2-d"},
		"a machine died before it started":          {"v2-a v2-b:new,learner,dead", "drop member 2"},
		"a machine died before it was added":        {"v2-a v2-b:new,unlisted,dead", "delete v2-b"},
		"a deleted machine left its voter":          {"v2-a v2-b v2-c:gone,sick", "drop member 3"},
		"a new machine has a dead voter's address":  {"v2-a v2-b v2-c:gone,sick,address=v2-d v2-d:new,unlisted", "drop member 3"},
		"a deleted machine left a nameless learner": {"v2-a v2-b v2-c:dead v2-d:gone,new,learner", "drop member 4"},
		"a member that works is never dropped":      {"v2-a v2-b v2-c v2-d:gone", "refuse"},
		"a wrong list deletes no machine":           {"v2-a:unlisted other-a:gone", "refuse"},
		"an empty list drops no member":             {"v2-a:gone,sick v2-b:gone v2-c:gone", "refuse"},
	} {
		machines, report := scene(tc.scene)
		if got := strings.TrimSpace(plan(Spec{Replicas: 3, Version: "v2"}, machines, report).String()); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
