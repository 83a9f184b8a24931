package kubeconfig

import (
	"cmp"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

// This file finds conflicts among repeated YAML keys. If a key is repeated, client-go silently takes the last value.
// That is safe unless the key decides the server, the user or the CA, and an earlier value is different. Such a
// repeat is called a conflict.

// fields is a tree of the keys that are checked for conflicts. It maps each key of a YAML mapping to the keys to check
// inside that key's value. A nil fields means that every key is checked.
type fields map[string]fields

// part names one of a kubeconfig's lists, and the fields to check in each of the list's entries.
type part struct {
	list   string
	fields fields
}

var (
	contextPart = part{"contexts", fields{"name": nil, "context": {"cluster": nil, "user": nil}}}
	clusterPart = part{"clusters", fields{"name": nil, "cluster": {
		"server": nil, "proxy-url": nil, "tls-server-name": nil, "insecure-skip-tls-verify": nil,
		"certificate-authority": nil, "certificate-authority-data": nil,
	}}}
	userPart = part{"users", fields{"name": nil, "user": {
		"client-certificate": nil, "client-certificate-data": nil, "client-key": nil, "client-key-data": nil,
		"token": nil, "tokenFile": nil, "username": nil, "password": nil, "auth-provider": nil,
		"as": nil, "as-uid": nil, "as-groups": nil, "as-user-extra": nil,
		"exec": {"command": nil, "args": nil, "env": nil, "apiVersion": nil, "provideClusterInfo": nil},
	}}}
	// An exec plugin is given an extension of the cluster as input, and may use it to choose the user. So a conflict
	// among the cluster's extensions matters too, but only if the user has a plugin.
	pluginInputPart = part{"clusters", fields{"cluster": {"extensions": nil}}}

	parts = []*part{&contextPart, &clusterPart, &userPart, &pluginInputPart}
)

type entry struct {
	part *part
	name string
}

// conflicts maps each entry that has a conflict to the conflict's line number. A conflict is an error only if its
// entry turns out to be in use.
type conflicts map[entry]int

func (c conflicts) check(inUse []entry) error {
	for _, e := range inUse {
		if line := c[e]; line != 0 {
			return conflictError(line)
		}
	}
	return nil
}

func conflictError(line int) error {
	return fmt.Errorf("line %d repeats a field with another value, which could change the server, the user or the CA; keep one of them", line)
}

// findConflicts returns the conflicts in the lists' entries. A conflict among the top-level keys is an error at once.
// It follows aliases, so the caller must have checked that the tree expands within bounds.
func findConflicts(root *yaml.Node) (conflicts, error) {
	for _, mapping := range withMerged(root) {
		if line := joinedAt(mapping); line != 0 {
			return nil, fmt.Errorf("line %d repeats a field, as when two kubeconfigs are joined; keep one of them", line)
		}
	}
	if line := conflictIn(root, fields{"current-context": nil}); line != 0 {
		return nil, conflictError(line)
	}
	found := conflicts{}
	for _, p := range parts {
		for _, list := range valuesOf(root, p.list) {
			for _, item := range list.Content {
				found.add(p, resolve(item))
			}
		}
	}
	return found, nil
}

// add records item's conflict, if it has one, under each of item's names. An item has two names if a missing dash has
// merged it with the next entry.
func (c conflicts) add(p *part, item *yaml.Node) {
	line := conflictIn(item, p.fields)
	if line == 0 {
		return
	}
	names := valuesOf(item, "name")
	for _, name := range names {
		c[entry{p, textOf(name)}] = line
	}
	if len(names) == 0 {
		c[entry{p, ""}] = line
	}
}

// joinedAt detects two kubeconfigs that were concatenated: a list that has entries is given again, even if with the
// same entries. It then returns the line of the first repeated key, and otherwise 0.
func joinedAt(root *yaml.Node) int {
	first, filled := 0, map[string]bool{}
	for key, value := range pairs(root) {
		wasFilled, repeated := filled[key.Value]
		if repeated {
			first = cmp.Or(first, key.Line)
		}
		if wasFilled && slices.ContainsFunc(parts, func(p *part) bool { return p.list == textOf(key) }) {
			return first
		}
		filled[key.Value] = !isEmpty(value)
	}
	return 0
}

// conflictIn returns the line of a conflict in or below node, or 0.
func conflictIn(node *yaml.Node, matter fields) int {
	if node.Kind == yaml.SequenceNode {
		for _, item := range node.Content {
			if line := conflictIn(resolve(item), matter); line != 0 {
				return line
			}
		}
	}
	for _, mapping := range withMerged(node) {
		earlier := map[string]*yaml.Node{}
		for key, value := range pairs(mapping) {
			below, matters := matter[textOf(key)]
			if matter != nil && !matters {
				continue
			}
			if before := earlier[key.Value]; before != nil && !isEmpty(before) && !sameValue(before, value) {
				return key.Line
			}
			earlier[key.Value] = value
			if line := conflictIn(value, below); line != 0 {
				return line
			}
		}
	}
	return 0
}

func isEmpty(node *yaml.Node) bool {
	return len(node.Content) == 0 && (node.Value == "" || node.Tag == "!!null")
}

func sameValue(a, b *yaml.Node) bool {
	a, b = resolve(a), resolve(b)
	return a.Tag == b.Tag && a.Value == b.Value && slices.EqualFunc(a.Content, b.Content, sameValue)
}
