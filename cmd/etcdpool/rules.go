package main

import (
	"cmp"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

var distributions = map[string]func() etcdpool.Profile{"kubeadm": etcdpool.Kubeadm, "rke2": etcdpool.RKE2, "k3s": etcdpool.K3s}

// rule says how some clusters are reached. It is an entry in the file of --profiles.
type rule struct {
	// Match is a pattern for NAME or NAMESPACE/NAME.
	Match        string       `json:"match"`
	Distribution string       `json:"distribution"`
	Selector     string       `json:"selector"`
	Endpoints    endpointList `json:"endpoints"`
	Hosted       *hostedPods  `json:"hosted"`
	ServerName   string       `json:"serverName"`
	NoEtcd       bool         `json:"noEtcd"`
	NoAPIServer  bool         `json:"noAPIServer"`
	NoClientCert bool         `json:"noClientCert"`
	User         string       `json:"user"`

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

func isPlain(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") }

// plain reports whether etcd is reached with no TLS.
func (r rule) plain() bool { return slices.ContainsFunc(r.Endpoints, isPlain) }

// expand puts a cluster's name and namespace into a rule's text.
func expand(text string, key types.NamespacedName) string {
	return strings.NewReplacer("{name}", key.Name, "{namespace}", key.Namespace).Replace(text)
}

func (r rule) plan(key types.NamespacedName, policy kubeconfig.Policy) plan {
	p := plan{distribution: cmp.Or(r.Distribution, "kubeadm")}
	p.profile = distributions[p.distribution]()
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
			address := strings.TrimPrefix(expand(endpoint, key), "https://")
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
