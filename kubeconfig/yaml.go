package kubeconfig

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// parseKubeconfig only parses: it opens no file. The text must have passed
// checkYAML. The parsers' errors quote their input, credentials included, so
// their text is never passed on.
func parseKubeconfig(text string) (*clientcmdapi.Config, error) {
	config, err := clientcmd.Load([]byte(text))
	if err == nil {
		return config, nil
	}
	switch {
	case errors.As(err, new(base64.CorruptInputError)):
		return nil, errors.New("certificate-authority-data, client-certificate-data or client-key-data is not valid base64; give the base64 of the PEM file, on one line")
	case errors.As(err, new(*json.UnmarshalTypeError)):
		return nil, errors.New("a field has the wrong type; check the indentation, and quote names and tokens that look like numbers or booleans")
	case strings.Contains(err.Error(), "duplicate name"): // client-go v0.36 has no type for this error.
		return nil, errors.New("two clusters, users, contexts or extensions have the same name; remove or rename one")
	default:
		return nil, errNotKubeconfig
	}
}

var (
	errNotKubeconfig = errors.New("it is not a kubeconfig (apiVersion v1, kind Config); store the output of `kubectl config view --minify --flatten`, and check that it is not base64-encoded twice")
	// The YAML library gives the line of a syntax error only in the error's text.
	yamlLine = regexp.MustCompile(`^yaml: (line \d+):`)
)

// checkYAML refuses text that clientcmd would expand without limit, or would read only in part, and returns
// the conflicts among repeated keys. It keeps no yaml.Node, so that its tree can be freed before
// clientcmd's parser builds another.
func checkYAML(text string) (conflicts, error) {
	if estimateNodes(text) > maxNodes {
		return nil, errTooComplex
	}
	var found conflicts
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for first := true; ; first = false {
		var doc yaml.Node
		err := decoder.Decode(&doc)
		switch {
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil:
			where := ""
			if match := yamlLine.FindStringSubmatch(err.Error()); match != nil {
				where = " near " + match[1]
			}
			return nil, fmt.Errorf("it is not valid YAML or JSON%s; correct the syntax, with plain spaces (not tabs or non-breaking ones) and no Markdown code fence", where)
		case len(doc.Content) == 0 || doc.Content[0].Tag == "!!null":
			continue
		case !first:
			return nil, errors.New("it holds several YAML documents; keep one kubeconfig, with nothing before it")
		case doc.Content[0].Kind != yaml.MappingNode:
			return nil, errNotKubeconfig
		}
		if err := new(expansion).add(&doc, 0); err != nil {
			return nil, err
		}
		if found, err = findConflicts(doc.Content[0]); err != nil {
			return nil, err
		}
	}
}

var lineCleaner = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "")

// decodeText returns data as UTF-8 with LF line ends, or "" if it is blank. It removes byte order marks wherever they
// are, since joining files leaves marks in the middle of the text.
func decodeText(data []byte) string {
	// UTF-16 without a byte order mark is recognised by the zero byte in its first character.
	unmarked := unicode.UTF8
	switch {
	case len(data) < 2:
	case data[0] != 0 && data[1] == 0:
		unmarked = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case data[0] == 0 && data[1] != 0:
		unmarked = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	// These decoders do not fail: they replace malformed input with U+FFFD. The second decoder is needed because
	// BOMOverride does not check what follows a UTF-8 byte order mark.
	decoded, _, _ := transform.Bytes(transform.Chain(unicode.BOMOverride(unmarked.NewDecoder()), unicode.UTF8.NewDecoder()), data)
	text := lineCleaner.Replace(string(decoded))
	trimmed := strings.TrimRight(text, " \t\n\x00\x1a")
	switch {
	case trimmed == "":
		return ""
	case strings.ContainsAny(text[len(trimmed):], "\t\x00\x1a"):
		return trimmed + "\n"
	default:
		// Leave final spaces and line ends in place, because they may belong to a YAML block scalar.
		return text
	}
}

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

// withMerged returns node and all the mappings that it merges with <<, or nil if node is not a mapping.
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
