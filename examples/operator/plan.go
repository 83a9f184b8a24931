package main

import (
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// An action is one kind of step in a rollout.
type action string

const (
	createMachine action = "create"
	addLearner    action = "add"
	startMachine  action = "start"
	promote       action = "promote"
	removeNode    action = "remove"
	deleteMachine action = "delete"
	// removeMember is for a member that no node's name leads to.
	removeMember action = "drop"
	// refuse does nothing, because a member that works is on none of the machines.
	// The list is then likely wrong, and acting on it could delete a voter's machine.
	refuse action = "refuse"
)

// A step is an action, and what it acts on. The zero value is no step.
type step struct {
	action  action
	machine machine
	member  uint64
}

// plan returns the next step towards spec. It goes by the machines and etcd's
// member list alone, so the operator has nothing to remember and may be killed
// at any moment. The report must be linearizable.
//
// A machine is replaced by adding before removing, unless it is dead: a dead
// voter counts against the quorum that a new one needs.
func plan(spec Spec, machines []machine, report etcdadmin.Report) step {
	// What has been begun comes first, in this order. A learner with no name keeps
	// RemoveNode from telling whose it is, and a dead member can keep others from joining.
	steps := append(strays(machines, report), unfinished(machines, report)...)
	for _, urgent := range []action{refuse, startMachine, removeMember, removeNode, deleteMachine, promote, addLearner} {
		if i := slices.IndexFunc(steps, func(s step) bool { return s.action == urgent }); i >= 0 {
			return steps[i]
		}
	}

	// Each machine now has a voter.
	outdated := slices.IndexFunc(machines, func(m machine) bool { return versionOf(m.Node) != spec.Version })
	sick := slices.IndexFunc(machines, func(m machine) bool {
		member, _ := report.MemberOn(m.Node)
		return member.Health != etcdadmin.Healthy
	})
	switch surplus := len(machines) - spec.Replicas; {
	case surplus > 0 && outdated >= 0:
		return step{action: removeNode, machine: machines[outdated]}
	case surplus > 0:
		return step{action: removeNode, machine: machines[max(sick, 0)]}
	case surplus < 0, outdated >= 0:
		return step{action: createMachine}
	}
	return step{}
}

// strays has a step for each member that is on none of the machines.
func strays(machines []machine, report etcdadmin.Report) (steps []step) {
	var nodes []string
	owned := map[uint64]bool{}
	for _, m := range machines {
		member, _ := memberOf(m, report)
		nodes, owned[member.ID] = append(nodes, m.Node), true
	}
	for _, member := range report.Members {
		switch {
		case owned[member.ID]:
		case member.Health == etcdadmin.Healthy:
			steps = append(steps, step{action: refuse, member: member.ID})
		case member.Name == "": // No name tells whose it is, and no machine has its peer URL.
			steps = append(steps, step{action: removeMember, member: member.ID})
		case slices.ContainsFunc(machines, func(m machine) bool { return slices.Contains(member.PeerURLs, m.PeerURL) }): // Its address has passed on.
			steps = append(steps, step{action: removeMember, member: member.ID})
		}
	}
	for _, member := range report.Unaccounted(nodes...) {
		steps = append(steps, step{action: removeMember, member: member.ID})
	}
	return steps
}

// unfinished has a step for each machine that is on its way in or out.
func unfinished(machines []machine, report etcdadmin.Report) (steps []step) {
	for _, m := range machines {
		member, listed := memberOf(m, report)
		var next action
		switch {
		case !listed && (m.Started || m.Dead):
			next = deleteMachine
		case !listed:
			next = addLearner
		case m.Dead && member.Name == "":
			next = removeMember
		case m.Dead:
			next = removeNode
		case !m.Started:
			next = startMachine
		case member.Learner:
			next = promote
		default:
			continue
		}
		steps = append(steps, step{next, m, member.ID})
	}
	return steps
}

// memberOf goes by the peer URL first, since a member has no name until it starts. One
// that has started before this machine did is that of an earlier machine at its address.
func memberOf(m machine, report etcdadmin.Report) (etcdadmin.Member, bool) {
	for _, member := range report.Members {
		if slices.Contains(member.PeerURLs, m.PeerURL) && (member.Name == "" || m.Started) {
			return member, true
		}
	}
	return report.MemberOn(m.Node)
}

// versionOf returns the part of a node's name before its last dash.
func versionOf(node string) string { return node[:max(0, strings.LastIndex(node, "-"))] }
