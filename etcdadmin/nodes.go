package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// This file relates members to the nodes that the caller knows, whether or not
// the pool still has a way to them.

// MemberOn returns a node's member. That is the member whose Node is node, or else the
// only member that is named after node (see [WithNaming]) and is on no other node. So
// the member is found even when the node's pod is gone and [Member.Node] is empty. A
// member whose name suggests another node of the same series (cp-4, found on cp-3) is
// not returned: the node's address may have passed to another machine. To remove a
// node's member use [Admin.RemoveNode], which refuses at any doubt about the name.
//
// A result of false does not prove that the node has no member: a member may have
// no name yet, or two members may fit. [Admin.RemoveNode] tells these cases apart.
func (r Report) MemberOn(node string) (Member, bool) {
	for _, least := range []claim{certain, likely} {
		found := r.filter(func(m Member) bool { return r.claimOf(node, m) >= least })
		if i := slices.IndexFunc(found, func(m Member) bool { return m.isOn(node) }); i >= 0 {
			return found[i], true
		}
		if len(found) == 1 {
			return found[0], true
		}
	}
	return Member{}, false
}

// Unaccounted returns the members that none of the machines accounts for, given the node of
// each machine. Those members are what deleted machines have left behind.
//
// It never returns a member that may belong to a listed machine. Pass "" for a
// machine that has no node yet: any member may belong to that machine, so none
// is returned. Until a node is seen to run its own member, every member that
// may belong to the node is left out, such as a learner that has not started.
func (r Report) Unaccounted(nodes ...string) []Member {
	return r.filter(func(m Member) bool {
		return !slices.ContainsFunc(nodes, func(node string) bool {
			own, found := r.MemberOn(node)
			if found && own.Node != "" && (own.Answered || own.Cause == nil) && r.claimOf(node, own) == certain {
				return own.ID == m.ID || m.isOn(node)
			}
			return r.claimOf(node, m) != ruledOut
		})
	})
}

// RemoveNode removes a node's member with [Admin.Remove], whose options and errors it shares.
// It finds the member as [Report.MemberOn] does, so the node's pod and Node may be gone. Keep
// some record of the machine until RemoveNode has succeeded, so that the call can be repeated.
//
// It removes at most one member. It returns nil only once a linearizable list has no member
// left that could be the node's, which may be so from the start. It fails with an [UnsafeError]
// if two members could be the node's, or if it cannot tell, as with a member that has no name
// yet, or whose name and Node disagree. If the route's nodes are addresses, it needs
// [WithNaming]. Any error may come from the check that follows the removal: repeat the call.
//
// If a new machine can take an old machine's node name, a late call would remove the new
// machine's member. In that case, store the member's ID and call [Admin.Remove].
//
// It cannot tell if:
//   - the member that is named after the node is on another node;
//   - the member at the node's address is named like another node, or unlike the other members, as when cp-4 has
//     inherited the address of cp-3. Through a tunnel the name does not matter, since a tunnel ends on the node;
//   - a member is on no known node, and its name resembles the node's, could be no node's, or follows a naming rule
//     that the other members do not confirm.
func (a *Admin) RemoveNode(ctx context.Context, key types.NamespacedName, node string, options ...ChangeOption) error {
	op := &operation{admin: a, key: key, what: fmt.Sprintf("remove the etcd member of node %q", node)}
	if strings.TrimSpace(node) == "" {
		return op.failed(errors.New("the node has no name: remove the member by its ID"))
	}
	id, err := op.find(ctx, node)
	if err != nil || id == 0 {
		return err
	}
	if err := a.Remove(ctx, key, id, options...); err != nil {
		return err
	}
	another, err := op.find(ctx, node)
	if err == nil && another != 0 {
		return op.unsafe(fmt.Sprintf("member %x was removed, and member %x has come to the node meanwhile: check that it should go too", id, another))
	}
	return err
}

// find returns the ID of a node's member in a linearizable list, or 0 if it has none.
func (op *operation) find(ctx context.Context, node string) (id uint64, err error) {
	err = op.run(ctx, func(r Report) error {
		var doubt string
		id, doubt = r.onlyMemberOn(node)
		if doubt != "" {
			return op.unsafe(doubt)
		}
		return nil
	})
	return id, err
}

// onlyMemberOn returns the ID of the only member that could belong to node, or
// 0 if no member could. If the answer is not certain, doubt says why.
func (r Report) onlyMemberOn(node string) (id uint64, doubt string) {
	candidates := r.filter(func(m Member) bool { return r.claimOf(node, m) != ruledOut })
	if len(candidates) == 0 {
		return 0, ""
	}
	unsure := slices.IndexFunc(candidates, func(m Member) bool { return r.claimOf(node, m) != certain })
	if unsure < 0 && len(candidates) == 1 {
		return candidates[0].ID, ""
	}
	switch m := candidates[max(unsure, 0)]; {
	case unsure < 0, len(candidates) > 1 && r.isNamedAfter(m, node):
		return 0, fmt.Sprintf("both member %x and member %x may be the node's: remove the right one by its ID", candidates[0].ID, candidates[1].ID)
	case m.Name == "":
		return 0, fmt.Sprintf("member %x has no name yet, so it may be the node's: start it, or remove it by its ID", m.ID)
	case m.isOn(node):
		return 0, fmt.Sprintf("the route leads from the node to member %s (%x), which is not named after it, so the address may have passed to another machine: "+
			"correct the route, give a rule with WithNaming, or remove the member by its ID", m.label(), m.ID)
	case m.isPlaced():
		return 0, fmt.Sprintf("member %s (%x) seems to be the node's, and is on node %s: remove it by its ID if it is meant", m.label(), m.ID, m.Node)
	case !r.namesTell():
		return 0, fmt.Sprintf("member %s (%x) is on no known node, and nothing shows that members are named after their nodes: give a rule with WithNaming, or remove it by its ID", m.label(), m.ID)
	default:
		return 0, fmt.Sprintf("member %s (%x) is on no known node, and its name does not rule this one out: give a rule with WithNaming, or remove it by its ID", m.label(), m.ID)
	}
}

// reserved are the characters that etcd reads as more than text in --initial-cluster.
const reserved = ",=&;%+ \t\r\n"

// InitialCluster returns the value of --initial-cluster with which a member that
// has been added joins, such as "cp-1=https://10.0.0.1:2380,cp-2=https://10.0.0.2:2380".
// name is the member's --name. Take the report after [Admin.AddLearner], and start
// etcd with --initial-cluster-state=existing.
//
// etcd identifies the other members by their peer URLs, and only needs their names to
// be distinct. So a member that has no usable name of its own is listed under its ID.
func (r Report) InitialCluster(id uint64, name string) (string, error) {
	if r.memberWithID(id) == nil {
		return "", fmt.Errorf("etcd member %x is not in the report: inspect again after adding it", id)
	}
	if name == "" || strings.ContainsAny(name, reserved) {
		return "", fmt.Errorf("%q cannot be a member's name in --initial-cluster", name)
	}
	var entries []string
	taken := map[string]bool{"": true, name: true}
	for _, m := range r.Members {
		label := m.Name
		if m.ID == id {
			label = name
		} else if taken[label] || strings.ContainsAny(label, reserved) {
			label = strconv.FormatUint(m.ID, 16)
		}
		taken[label] = true
		for _, url := range m.PeerURLs {
			if strings.ContainsAny(url, reserved) {
				return "", fmt.Errorf("the peer URL %q of etcd member %x cannot be written in --initial-cluster", url, m.ID)
			}
			entries = append(entries, label+"="+url)
		}
	}
	return strings.Join(entries, ","), nil
}
