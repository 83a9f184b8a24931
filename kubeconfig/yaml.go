package kubeconfig

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// parseKubeconfig only parses: it opens no file. The parsers' errors quote
// their input, credentials included, so their text is never passed on.
func parseKubeconfig(text string) (*clientcmdapi.Config, error) {
	if err := checkYAML(text); err != nil {
		return nil, err
	}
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

// checkYAML refuses what clientcmd would expand without limit, or would read
// only a part of.
func checkYAML(text string) error {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for first := true; ; first = false {
		var doc yaml.Node
		err := decoder.Decode(&doc)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			where := ""
			if match := yamlLine.FindStringSubmatch(err.Error()); match != nil {
				where = " near " + match[1]
			}
			return fmt.Errorf("it is not valid YAML or JSON%s; correct the syntax, with plain spaces (not tabs or non-breaking ones) and no Markdown code fence", where)
		case len(doc.Content) == 0 || doc.Content[0].Tag == "!!null":
			continue
		case !first:
			return errors.New("it holds several YAML documents; keep one kubeconfig, with nothing before it")
		case doc.Content[0].Kind != yaml.MappingNode:
			return errNotKubeconfig
		}
		budget := maxExpanded
		if err := checkNode(&doc, 0, &budget); err != nil {
			return err
		}
	}
}

const (
	maxExpanded = 2 * maxValue
	maxDepth    = 64
	nodeCost    = 16
)

// checkNode walks the tree as if aliases were expanded. The YAML library's own
// guard counts nodes, and so misses many aliases of one long string.
func checkNode(node *yaml.Node, depth int, budget *int) error {
	*budget -= nodeCost + len(node.Value)
	if *budget < 0 || depth > maxDepth {
		return errors.New("the YAML expands too far or nests too deeply; store one cluster's kubeconfig, without aliases")
	}
	if node.Alias != nil {
		return checkNode(node.Alias, depth+1, budget)
	}
	seen := map[string]bool{}
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 && child.Tag != "!!merge" {
			if seen[child.Value] {
				return fmt.Errorf("line %d repeats a field, as when two kubeconfigs are joined; keep one of them", child.Line)
			}
			seen[child.Value] = true
		}
		if err := checkNode(child, depth+1, budget); err != nil {
			return err
		}
	}
	return nil
}
