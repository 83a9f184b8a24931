package kubeconfig

import (
	"math/rand/v2"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

func countNodes(node *yaml.Node) int {
	n := 1
	for _, child := range node.Content {
		n += countNodes(child)
	}
	return n
}

func TestTheEstimateIsNeverTooLow(t *testing.T) {
	pieces := []string{
		"a", "a", "a", "{", "}", "[", "]", "{a}", "[a]", ",", ",", ":", ": ", ": ", "-", "- ", "?", "? ", "&a", "&a ", "*a",
		"! ", `"`, `"a"`, "'", "#", " ", "\t", "\n", "\n", "\n ", "\u0085", "\u2028", "|\n ", "/",
	}
	random, parsed := rand.New(rand.NewPCG(1, 1)), 0
	for range 40_000 {
		var inner strings.Builder
		for range 1 + random.IntN(8) {
			inner.WriteString(pieces[random.IntN(len(pieces))])
		}
		ends := [][2]string{{"", ""}, {"[", "]"}, {"{", "}"}}[random.IntN(3)]
		text := ends[0] + inner.String() + ends[1]
		var doc yaml.Node
		if yaml.Unmarshal([]byte(text), &doc) != nil {
			continue
		}
		parsed++
		// The document and its root need no punctuation.
		if got, want := estimateNodes(text), countNodes(&doc)-2; got < want {
			t.Fatalf("%q has %d nodes, and the estimate is %d", text, want, got)
		}
	}
	if parsed < 5000 {
		t.Errorf("only %d texts were YAML", parsed)
	}
}
