package main

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

var distributions = map[string]func() etcdpool.Profile{"kubeadm": etcdpool.Kubeadm, "rke2": etcdpool.RKE2, "k3s": etcdpool.K3s}

// rule says how some clusters are reached. It is an entry in the file of --profiles.
type rule struct {
	// Match is a pattern for NAME or NAMESPACE/NAME.
	Match        string      `json:"match"`
	Distribution string      `json:"distribution"`
	Selector     string      `json:"selector"`
	Endpoints    []string    `json:"endpoints"`
	Hosted       *hostedPods `json:"hosted"`
	ServerName   string      `json:"serverName"`
	NoEtcd       bool        `json:"noEtcd"`
	NoAPIServer  bool        `json:"noAPIServer"`
	NoClientCert bool        `json:"noClientCert"`
	User         string      `json:"user"`

	Kubeconfig secretKey `json:"kubeconfig"`
	CA         secretKey `json:"ca"`
	CAKey      secretKey `json:"caKey"`
	Cert       secretKey `json:"cert"`
	Key        secretKey `json:"key"`
	Password   secretKey `json:"password"`
}

// secretKey overrides the Secret, the key or both of an item in the layout. An empty field keeps the default.
type secretKey struct {
	// Secret is NAME or NAMESPACE/NAME.
	Secret string `json:"secret"`
	Key    string `json:"key"`
}

// rules is an ordered list: a cluster uses the first rule that matches it.
type rules []rule

func parseRules(data []byte) (rules, error) {
	var file struct {
		Clusters rules `json:"clusters"`
	}
	if err := yaml.UnmarshalStrict(data, &file); err != nil {
		return nil, err
	}
	if hasFurtherDocument(data) {
		return nil, errors.New(`it has more than one YAML document: put every entry in one list "clusters"`)
	}
	if len(file.Clusters) == 0 {
		return nil, errors.New(`it has no list "clusters"`)
	}
	for i, r := range file.Clusters {
		if err := cmp.Or(checkPattern(r.Match), r.validate()); err != nil {
			return nil, fmt.Errorf("entry %d: %w", i+1, err)
		}
	}
	return file.Clusters, nil
}

// hasFurtherDocument reports whether data has several YAML documents. yaml.UnmarshalStrict reads only the first.
func hasFurtherDocument(data []byte) bool {
	reader, found := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data))), 0
	for document, err := reader.Read(); err == nil; document, err = reader.Read() {
		if content, _ := yaml.YAMLToJSON(document); string(content) != "null" { // A malformed document counts too.
			found++
		}
	}
	return found > 1
}

func checkPattern(pattern string) error {
	parts := strings.Split(pattern, "/")
	if _, err := path.Match(pattern, ""); err != nil || len(parts) > 2 || slices.Contains(parts, "") {
		return fmt.Errorf("%q can match no cluster: give NAME or NAMESPACE/NAME, with * for any text", pattern)
	}
	return nil
}

func matches(pattern string, key types.NamespacedName) bool {
	name := key.Name
	if strings.Contains(pattern, "/") {
		name = key.String()
	}
	matched, _ := path.Match(pattern, name) // checkPattern has accepted the pattern.
	return matched
}

// find returns the zero rule if none matches.
func (rs rules) find(key types.NamespacedName) rule {
	for _, r := range rs {
		if matches(r.Match, key) {
			return r
		}
	}
	return rule{}
}

func (r rule) validate() error {
	external, hosted := len(r.Endpoints) > 0, r.Hosted != nil
	switch {
	case r.Distribution != "" && distributions[r.Distribution] == nil:
		return fmt.Errorf("unknown distribution %q: it is kubeadm, rke2 or k3s", r.Distribution)
	case external && hosted, r.NoEtcd && (external || hosted):
		return errors.New("give only one of endpoints, hosted and noEtcd")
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
	case r.NoEtcd && (r.NoClientCert || r.User != ""):
		return errors.New("noEtcd does not go with noClientCert or user")
	case (r.User == "") != (r.Password == secretKey{}), r.User != "" && r.Password.Secret == "":
		return errors.New("give both user, which is a name, and password, which names a secret")
	}
	return nil
}

func isPlain(endpoint string) bool { return strings.HasPrefix(strings.TrimSpace(endpoint), "http://") }

// plain reports whether etcd is reached with no TLS.
func (r rule) plain() bool { return slices.ContainsFunc(r.Endpoints, isPlain) }

// expand puts a cluster's name and namespace into a rule's text.
func expand(text string, key types.NamespacedName) string {
	return strings.NewReplacer("{name}", key.Name, "{namespace}", key.Namespace).Replace(text)
}

func (r rule) plan(key types.NamespacedName, policy kubeconfig.Policy) plan {
	p := plan{profile: distributions[cmp.Or(r.Distribution, "kubeadm")]()}
	layout := r.layout(key, p.profile)
	p.profile.Layout = func(types.NamespacedName) kubeconfig.Layout { return layout }
	p.profile.Policy, p.noCertificate = policy, r.NoClientCert && !r.plain()
	p.profile.Policy.AllowInsecureEtcd = r.NoClientCert || r.plain()
	serverName := expand(r.ServerName, key)
	switch {
	case r.NoEtcd:
		p.profile.NoEtcd = true
	case r.Hosted != nil:
		p.hosted = &hostedPods{
			Namespace: cmp.Or(expand(r.Hosted.Namespace, key), key.Namespace), Selector: expand(r.Hosted.Selector, key), Port: cmp.Or(r.Hosted.Port, 2379),
		}
		p.profile.Route = etcdpool.Direct{ServerName: serverName}
		p.route = "in the management cluster's pods " + p.hosted.Selector + " in " + p.hosted.Namespace
	case len(r.Endpoints) > 0:
		route := etcdpool.Direct{ServerName: serverName, Discover: true}
		var addresses []string
		for _, endpoint := range r.Endpoints {
			address := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(expand(endpoint, key)), "https://"), "/")
			url := address
			if !r.plain() {
				url = "https://" + address
			}
			if !slices.Contains(addresses, address) {
				addresses, route.Endpoints = append(addresses, address), append(route.Endpoints, etcdpool.Endpoint{Address: url})
			}
		}
		p.profile.Route, p.route = route, "at "+strings.Join(addresses, ", ")
	default:
		route, _ := p.profile.Route.(etcdpool.PortForward)
		route.Selector, route.ServerName = cmp.Or(expand(r.Selector, key), route.Selector, "component=etcd"), cmp.Or(serverName, route.ServerName)
		p.profile.Route, p.route = route, "in the pods "+route.Selector+", through the API server"
	}
	return p
}

func (r rule) layout(key types.NamespacedName, preset etcdpool.Profile) kubeconfig.Layout {
	usual := kubeconfig.ClusterAPILayout(key)
	layout := usual
	if preset.Layout != nil {
		layout = preset.Layout(key)
	}
	layout.Kubeconfig = r.Kubeconfig.over(usual.Kubeconfig, key)
	if r.NoAPIServer {
		layout.Kubeconfig = kubeconfig.Item{}
	}
	if r.User != "" {
		layout.EtcdUser = kubeconfig.Item{Data: []byte(expand(r.User, key)), Origin: "the user in --profiles"}
		layout.EtcdPassword = r.Password.over(kubeconfig.Item{Key: corev1.BasicAuthPasswordKey}, key)
	}
	if layout.EtcdCA = r.CA.over(usual.EtcdCA, key); r.plain() {
		layout.EtcdCA = kubeconfig.Item{}
	}
	if r.plain() || r.NoClientCert {
		return kubeconfig.Layout{Kubeconfig: layout.Kubeconfig, EtcdCA: layout.EtcdCA, EtcdUser: layout.EtcdUser, EtcdPassword: layout.EtcdPassword}
	}
	// A private key is in the same Secret as its certificate, unless the rule says otherwise.
	usual.EtcdCAKey.Secret = layout.EtcdCA.Secret
	layout.EtcdCAKey = r.CAKey.over(usual.EtcdCAKey, key)
	if r.Cert != (secretKey{}) || r.Key != (secretKey{}) {
		layout.EtcdClientCert = r.Cert.over(usual.EtcdClientCert, key)
		usual.EtcdClientKey.Secret = layout.EtcdClientCert.Secret
		layout.EtcdClientKey = r.Key.over(usual.EtcdClientKey, key)
		if r.CAKey == (secretKey{}) {
			layout.EtcdCAKey = kubeconfig.Item{}
		}
	}
	return layout
}

func (s secretKey) over(item kubeconfig.Item, key types.NamespacedName) kubeconfig.Item {
	if s.Secret != "" {
		item.Secret = splitName(expand(s.Secret, key), key.Namespace)
	}
	item.Key = cmp.Or(s.Key, item.Key)
	return item
}

func (s secretKey) isValidFor(key types.NamespacedName) bool {
	name := s.over(kubeconfig.Item{}, key).Secret
	return s.Secret == "" || len(validation.IsDNS1123Label(name.Namespace))+len(validation.IsDNS1123Subdomain(name.Name)) == 0
}

// splitName reads NAME or NAMESPACE/NAME.
func splitName(text, namespace string) types.NamespacedName {
	if own, name, ok := strings.Cut(text, "/"); ok {
		return types.NamespacedName{Namespace: own, Name: name}
	}
	return types.NamespacedName{Namespace: namespace, Name: text}
}
