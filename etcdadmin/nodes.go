package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// This file relates members to the nodes that the caller knows, whether or not
// the pool still has a way to them.

// MemberOn returns a node's member. That is the one whose Node it is, or else the
// only one that is named after it (see [WithNaming]) and is on no other node. So
// it is found also when the node's pod is gone, and with it [Member.Node].
//
// False does not prove that the node has no member: one may have no name yet, or
// two may fit. [Admin.RemoveNode] tells these cases apart.
func (r Report) MemberOn(node string) (Member, bool) {
	if i := slices.IndexFunc(r.Members, func(m Member) bool { return node != "" && m.Node == node }); i >= 0 {
		return r.Members[i], true
	}
	namesakes := r.filter(func(m Member) bool { return r.isNamedAfter(m, node) && !m.isPlaced() })
	if len(namesakes) != 1 {
		return Member{}, false
	}
	return namesakes[0], true
}

// Unaccounted returns the members that none of the machines accounts for, given
// the node of each machine. They are what deleted machines have left behind.
//
// It errs on the side of returning too few. Pass "" for a machine that has no
// node yet: any member may be that one's, so none is returned. While a node has
// no member, those that may be its own are left out, such as a learner that has
// not started.
func (r Report) Unaccounted(nodes ...string) []Member {
	if slices.Contains(nodes, "") {
		return nil
	}
	return r.filter(func(m Member) bool {
		return !slices.ContainsFunc(nodes, func(node string) bool {
			if own, found := r.MemberOn(node); found {
				return own.ID == m.ID
			}
			return r.mayBeOn(m, node)
		})
	})
}

// RemoveNode removes a node's member with [Admin.Remove], whose options and errors
// it shares. It finds the member as [Report.MemberOn] does, so the node's pod and
// Node may be gone. Delete the machine's last record only after it has succeeded.
//
// It removes at most one member, and returns nil only once a linearizable list has
// none left that could be the node's, which may be so from the start. It fails
// with an [UnsafeError] if two could be, or if it cannot tell, as with a member
// that has no name yet. If the route's nodes are addresses, it needs [WithNaming].
// Any error may come from the check that follows the removal: repeat the call.
//
// Where a new machine can take an old one's node name, a late call would remove
// the new member. There, store the member's ID and call [Admin.Remove].
func (a *Admin) RemoveNode(ctx context.Context, key types.NamespacedName, node string, options ...ChangeOption) error {
	c := &attempt{admin: a, key: key, what: fmt.Sprintf("remove the etcd member of node %q", node)}
	if node == "" {
		return c.failed(errors.New("the node has no name: remove the member by its ID"))
	}
	id, err := c.find(ctx, node)
	if err != nil || id == 0 {
		return err
	}
	if err := a.Remove(ctx, key, id, options...); err != nil {
		return err
	}
	another, err := c.find(ctx, node)
	if err == nil && another != 0 {
		return c.unsafe(fmt.Sprintf("member %x was removed, and member %x has come to the node meanwhile: check that it should go too", id, another))
	}
	return err
}

// find returns the ID of a node's member in a linearizable list, or 0 if it has none.
func (c *attempt) find(ctx context.Context, node string) (id uint64, err error) {
	err = c.run(ctx, func(r Report) error {
		var doubt string
		id, doubt = r.onlyMemberOn(node)
		if doubt != "" {
			return c.unsafe(doubt)
		}
		return nil
	})
	return id, err
}

// onlyMemberOn returns the ID of the one member that could be a node's, 0 if none
// could, or why there is doubt.
func (r Report) onlyMemberOn(node string) (id uint64, doubt string) {
	own, _ := r.MemberOn(node)
	others := r.filter(func(m Member) bool { return m.ID != own.ID && r.mayBeOn(m, node) })
	if len(others) == 0 {
		return own.ID, ""
	}
	switch other := others[0]; {
	case other.Name == "":
		return 0, fmt.Sprintf("member %x has no name yet, so it may be the node's: start it, or remove it by its ID", other.ID)
	case !r.isNamedAfter(other, node):
		return 0, fmt.Sprintf("member %s is on no known node, and nothing shows that members are named after their nodes: give a rule with WithNaming, or remove it by its ID", other.label())
	case own.ID == 0 && len(others) == 1:
		return 0, fmt.Sprintf("member %s is named after the node, and is on node %s: remove it by its ID if it is meant", other.label(), other.Node)
	case own.ID == 0:
		own = others[1]
	}
	return 0, fmt.Sprintf("both member %x and member %x may be the node's: remove the right one by its ID", others[0].ID, own.ID)
}

// mayBeOn reports whether nothing rules out that a member is a node's.
func (r Report) mayBeOn(m Member, node string) bool {
	switch {
	case m.Node == node, r.isNamedAfter(m, node):
		return true
	case m.isPlaced():
		return false
	default:
		return m.Name == "" || !r.namesTell()
	}
}

// namesTell reports whether a member's name can rule a node out. The caller or a
// member whose node is known must vouch for the rule, and no such member break it.
func (r Report) namesTell() bool {
	witnesses := r.filter(func(m Member) bool { return m.isPlaced() && m.Name != "" })
	return (r.Naming != nil || len(witnesses) > 0) && !slices.ContainsFunc(witnesses, func(m Member) bool { return !r.isNamedAfter(m, m.Node) })
}

func (r Report) isNamedAfter(m Member, node string) bool {
	return m.Name != "" && node != "" && r.naming()(m.Name, node)
}

func (r Report) naming() func(member, node string) bool {
	if r.Naming == nil {
		return namedAfter
	}
	return r.Naming
}

// isPlaced reports whether the member is known to be on a node. An endpoint that
// goes by its "host:port" says nothing of the machine behind it.
func (m Member) isPlaced() bool { return m.Node != "" && !strings.Contains(m.Node, ":") }

func (r Report) filter(keep func(Member) bool) (kept []Member) {
	for _, m := range r.Members {
		if keep(m) {
			kept = append(kept, m)
		}
	}
	return kept
}
