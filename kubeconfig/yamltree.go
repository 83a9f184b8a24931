package kubeconfig

import (
	"iter"

	"go.yaml.in/yaml/v3"
)

const mergeTag = "!!merge"

// resolve returns what an alias stands for, and any other node as it is.
func resolve(node *yaml.Node) *yaml.Node {
	if node.Alias != nil {
		return node.Alias
	}
	return node
}

// textOf returns the string that a key or a name stands for, or "".
func textOf(node *yaml.Node) string {
	node = resolve(node)
	if node.Tag == "!!str" {
		return node.Value
	}
	var text string
	if node.Kind != yaml.ScalarNode || node.Decode(&text) != nil {
		return ""
	}
	return text
}

// pairs yields a mapping's own keys, repeats included, with their resolved values.
func pairs(mapping *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		for i := 0; i+1 < len(mapping.Content); i += 2 {
			if key := mapping.Content[i]; key.Tag != mergeTag && !yield(key, resolve(mapping.Content[i+1])) {
				return
			}
		}
	}
}

// withMerged returns node, if it is a mapping, and all that it merges with <<.
func withMerged(node *yaml.Node) []*yaml.Node {
	if node.Kind != yaml.MappingNode {
		return nil
	}
	mappings := []*yaml.Node{node}
	for i := 0; i+1 < len(node.Content); i += 2 {
		if node.Content[i].Tag != mergeTag {
			continue
		}
		sources := node.Content[i+1 : i+2]
		if list := resolve(sources[0]); list.Kind == yaml.SequenceNode {
			sources = list.Content
		}
		for _, source := range sources {
			mappings = append(mappings, withMerged(resolve(source))...)
		}
	}
	return mappings
}

// valuesOf returns every value that node gives for a key.
func valuesOf(node *yaml.Node, name string) []*yaml.Node {
	var values []*yaml.Node
	for _, mapping := range withMerged(node) {
		for key, value := range pairs(mapping) {
			if textOf(key) == name {
				values = append(values, value)
			}
		}
	}
	return values
}
