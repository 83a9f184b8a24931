package kubeconfig

import (
	"errors"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A kubeconfig is parsed twice: by checkYAML and then by clientcmd. Each parser builds its whole tree before it
// returns, at up to 200 bytes for each byte of input, and neither takes a limit. So the text is measured before the
// first parser runs, and the first parser's tree is measured before the second runs.
const (
	// maxNodes is a little over the estimate for the densest kubeconfig that
	// fits in maxExpanded: 12,000 contexts with short names.
	maxNodes = 160_000

	maxExpanded = 2 * maxValue
	nodeCost    = 16
	maxDepth    = 64
	maxRecords  = 40_000
	maxEscapes  = 100_000
)

var errTooComplex = errors.New("the YAML has too many items, expands too far or nests too deeply; store one cluster's kubeconfig, without aliases")

// estimateNodes returns an upper bound on the nodes that parsing text makes, or
// some number over maxNodes. Every node but the root is introduced by a punctuation
// mark, so it counts the marks. It counts quoted marks too, so that crafted quoting
// cannot hide nodes from it.
func estimateNodes(text string) int {
	nodes, tags := 0, strings.Count(text, "!")
	for line := range strings.Lines(text) {
		if strings.Contains(line, "%TAG") {
			// The directive's prefix is copied into every tag that uses it.
			nodes += int(min(int64(len(line))*int64(tags)/32, maxNodes+1))
		}
		// Count a comment line as a lone "#", unless it may hold more than a comment: a quote could end a string that
		// began on an earlier line, and U+0085, U+2028 and U+2029 end a comment.
		if strings.HasPrefix(strings.TrimLeft(line, " "), "#") && !strings.ContainsAny(line, "\"'\u0085\u2028\u2029") {
			line = "#"
		}
		nodes += estimateLine(line)
		if nodes > maxNodes {
			break
		}
	}
	return nodes
}

func estimateLine(line string) int {
	const pair = 2 // a key and its value
	nodes := 0
	paid := 0 // how many nodes of the next key-value pair were already counted, at the { or comma before it
	for i := range len(line) {
		before, after := byteAt(line, i-1), byteAt(line, i+1)
		switch line[i] {
		case '{':
			nodes, paid = nodes+pair, pair
		case ',':
			// In a list, an item "a: b" makes three nodes: a key, a value and a mapping around them. So count two nodes
			// here, and leave one for the colon.
			nodes, paid = nodes+pair, 1
		case '[':
			nodes, paid = nodes+1, 0
		case ']', '}':
			paid = 0
		case ':':
			// A colon within a word, as in a URL or an ARN, separates nothing.
			if !inWord(before) || !inWord(after) {
				nodes, paid = nodes+pair-paid, 0
			}
		case '&', '*':
			// The parser ends an anchor's or alias's name at any colon, even a colon within a word, which the case
			// above skips. So count a key and a value here, in case such a colon follows.
			if inWord(after) {
				nodes += pair
			}
		case '-':
			if after <= ' ' || after > '~' {
				nodes++
			}
		case '?':
			nodes += pair
		case '#':
			// The parser keeps each comment, and a comment takes more memory than two nodes.
			if before != '#' {
				nodes += 3
			}
		}
	}
	return nodes
}

func byteAt(s string, i int) byte {
	if i < 0 || i >= len(s) {
		return 0
	}
	return s[i]
}

func inWord(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '-' || c == '_' || c == '/'
}

// expansion is the size of a tree with its aliases expanded. The YAML library's
// own guard counts nodes, and so misses many aliases of one long string.
type expansion struct {
	bytes int
	// records counts the mappings and the other items of lists, each of which
	// clientcmd may turn into a map or a struct of some hundred bytes.
	records int
	// escapes counts the characters that take six bytes in clientcmd's JSON.
	escapes int
}

// add walks the tree under node, and stops as soon as it is too large.
func (e *expansion) add(node *yaml.Node, depth int) error {
	e.bytes += nodeCost + len(node.Value)
	if node.Kind == yaml.MappingNode {
		e.records++
	}
	e.escapes += escapesIn(node)
	if e.escapes > maxEscapes || e.bytes > maxExpanded || e.records > maxRecords || depth > maxDepth {
		return errTooComplex
	}
	if node.Alias != nil {
		return e.add(node.Alias, depth+1)
	}
	for _, child := range node.Content {
		if node.Kind == yaml.SequenceNode && resolve(child).Kind != yaml.MappingNode {
			e.records++
		}
		if err := e.add(child, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func escapesIn(node *yaml.Node) int {
	if node.Tag == "!!binary" {
		return len(node.Value) / 4 // Once the value is decoded, many of its bytes may need escapes.
	}
	n := 0
	for _, r := range node.Value {
		if r == '<' || r == '>' || r == '&' || r < ' ' && r != '\n' && r != '\t' {
			n++
		}
	}
	return n
}
