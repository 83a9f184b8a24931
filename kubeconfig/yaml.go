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

// checkYAML refuses what clientcmd would expand without limit, or would read
// only a part of. It keeps no node, so that one parser's tree is gone before
// the other's is built.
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
