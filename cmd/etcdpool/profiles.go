package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// This file reads the file of --profiles. Whatever it says must count, or else the file is refused.

func parseRules(data []byte) (rules, error) {
	document, err := onlyDocument(data)
	if err != nil {
		return nil, err
	}
	var file struct {
		Clusters rules `json:"clusters"`
	}
	if err := yaml.UnmarshalStrict(document, &file); err != nil {
		return nil, err
	}
	if len(file.Clusters) == 0 {
		return nil, errors.New(`it has no list "clusters"`)
	}
	for i := range file.Clusters {
		r := &file.Clusters[i]
		r.Match, r.Distribution = strings.ToLower(strings.TrimSpace(r.Match)), strings.ToLower(strings.TrimSpace(r.Distribution))
		if err := cmp.Or(checkPattern(r.Match), r.validate()); err != nil {
			return nil, fmt.Errorf("entry %d: %w", i+1, err)
		}
		if earlier := slices.IndexFunc(file.Clusters[:i], func(other rule) bool { return covers(other.Match, r.Match) }); earlier >= 0 {
			return nil, fmt.Errorf("entry %d can never count, since entry %d matches all its clusters: put it first", i+1, earlier+1)
		}
	}
	return file.Clusters, nil
}

// onlyDocument returns the one YAML document in data that is not empty. yaml.UnmarshalStrict would read the first, and
// would take a field with no value for one that was left out.
func onlyDocument(data []byte) (text []byte, _ error) {
	for decoder := yamlv3.NewDecoder(bytes.NewReader(data)); ; {
		var document yamlv3.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF):
			return text, nil
		case err != nil:
			return nil, fmt.Errorf("it is not valid YAML; use plain spaces, and no code fence: %w", err)
		case document.Content[0].Tag == "!!null":
			continue
		case text != nil:
			return nil, errors.New(`it has more than one YAML document: put every entry in one list "clusters"`)
		}
		if err := checkFields(&document); err != nil {
			return nil, err
		}
		if text, err = yamlv3.Marshal(&document); err != nil {
			return nil, err
		}
	}
}

// checkFields fails if a field under node has no value, or is there twice. A field's name may be in any case.
func checkFields(node *yamlv3.Node) error {
	seen := map[string]bool{}
	for i, child := range node.Content {
		if node.Kind == yamlv3.MappingNode && i%2 == 1 {
			field := node.Content[i-1]
			switch name := strings.ToLower(field.Value); {
			case child.Tag == "!!null" || child.Value == "" && len(child.Content) == 0:
				return fmt.Errorf("line %d: %q has no value", field.Line, field.Value)
			case seen[name]:
				return fmt.Errorf("line %d: %q is given twice", field.Line, field.Value)
			default:
				seen[name] = true
			}
		}
		if err := checkFields(child); err != nil {
			return err
		}
	}
	return nil
}

func checkPattern(pattern string) error {
	parts := strings.Split(pattern, "/")
	if _, err := path.Match(pattern, ""); err != nil || len(parts) > 2 || slices.Contains(parts, "") || len(splitList(pattern)) > 1 {
		return fmt.Errorf("%q can match no cluster: give NAME or NAMESPACE/NAME, with * for any text", pattern)
	}
	return nil
}

// covers reports whether a pattern is certain to match all that another does. It tries the second as a name, which is
// sound while the first has no wildcard but *, and the second has no class of characters.
func covers(pattern, other string) bool {
	return pattern == other || !strings.ContainsAny(pattern, `?[\`) && !strings.ContainsAny(other, `[\`) && matches(pattern, splitName(other, "*"))
}

func (r rule) validate() error {
	external, hosted := len(r.Endpoints) > 0, r.Hosted != nil
	switch {
	case r.Distribution != "" && distributions[r.Distribution] == nil:
		return fmt.Errorf("unknown distribution %q: it is kubeadm, rke2 or k3s", r.Distribution)
	case external && hosted, r.NoEtcd && (external || hosted):
		return errors.New("give only one of endpoints, hosted and noEtcd")
	case r.Selector != "" && (external || hosted || r.NoEtcd):
		return errors.New("selector has no effect with endpoints, hosted or noEtcd")
	case r.NoAPIServer && r.Kubeconfig != secretKey{}:
		return errors.New("kubeconfig has no effect with noAPIServer")
	case r.NoAPIServer && !external && !hosted:
		return errors.New("noAPIServer needs endpoints or hosted")
	case hosted && r.Hosted.Selector == "":
		return errors.New("hosted needs a selector")
	}
	if err := r.validateAccess(); err != nil {
		return err
	}
	example := types.NamespacedName{Namespace: "namespace", Name: "name"}
	for _, s := range []secretKey{r.Kubeconfig, r.CA, r.CAKey, r.Cert, r.Key} {
		if !s.isValidFor(example) {
			return fmt.Errorf("%q cannot name a Secret: give NAME or NAMESPACE/NAME, which may hold {name} and {namespace}", s.Secret)
		}
	}
	if !r.Password.isValidFor(example) { // It is not quoted, since it may be the password itself.
		return errors.New("the secret of password cannot name a Secret: give the NAME or NAMESPACE/NAME of the one that holds the password")
	}
	p := r.plan(example, kubeconfig.Policy{})
	if hosted {
		return checkRoute(etcdpool.PortForward{Namespace: p.hosted.Namespace, Selector: p.hosted.Selector, Port: p.hosted.Port})
	}
	return checkRoute(p.profile.Route)
}

// validateAccess checks that what the rule says about TLS, the certificate and the password goes together.
func (r rule) validateAccess() error {
	namesCertificate := cmp.Or(r.CAKey, r.Cert, r.Key) != secretKey{}
	switch {
	case slices.ContainsFunc(r.Endpoints, func(endpoint string) bool { return strings.Contains(endpoint, "@") }):
		return errors.New("an address holds a user name: give that as --user in standalone mode, or else as user in --profiles")
	case r.plain() && slices.ContainsFunc(r.Endpoints, func(endpoint string) bool { return !isPlain(endpoint) }):
		return errors.New("some addresses are http:// and some are not: give only one kind")
	case r.plain() && (namesCertificate || r.CA != secretKey{} || r.ServerName != "" || r.NoClientCert):
		return errors.New("http:// endpoints have no TLS: use https://, or leave out ca, caKey, cert, key, serverName and noClientCert")
	case r.NoClientCert && namesCertificate:
		return errors.New("noClientCert does not go with caKey, cert or key")
	case r.NoEtcd && (r.NoClientCert || r.User != "" || namesCertificate || r.CA != secretKey{} || r.ServerName != ""):
		return errors.New("noEtcd does not go with ca, caKey, cert, key, serverName, noClientCert or user")
	case (r.User == "") != (r.Password == secretKey{}), r.User != "" && r.Password.Secret == "":
		return errors.New("give both user, which is a name, and password, which names a secret")
	}
	return nil
}
