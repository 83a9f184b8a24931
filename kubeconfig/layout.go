package kubeconfig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Item is one credential: a key of a Secret, or inline bytes. The zero Item
// means that there is none. Printed or marshalled, it omits Data.
type Item struct {
	// Secret is the Secret that holds the credential.
	Secret types.NamespacedName
	// Key is the key in that Secret's data.
	Key string
	// Data, if not empty, is the credential itself, and no Secret is read.
	Data []byte
	// Origin names Data in messages, as the path of its file would. Default:
	// "inline data".
	Origin string
}

// inline holds for an empty file's content too, which is a fault and not "none".
func (i Item) inline() bool { return len(i.Data) > 0 || i.Data != nil && i.Secret.Name == "" }

func (i Item) zero() bool {
	return !i.inline() && i.Key == "" && i.Secret == types.NamespacedName{}
}

// String says where the credential is.
func (i Item) String() string {
	switch {
	case i.inline():
		return cmp.Or(i.Origin, "inline data")
	case i.zero():
		return "none"
	default:
		return fmt.Sprintf("Secret %s, key %q", i.Secret, i.Key)
	}
}

// Format prints [Item.String], whatever the verb.
func (i Item) Format(f fmt.State, verb rune) { format(f, verb, i.String()) }

// MarshalJSON gives [Item.String], for the sake of structured loggers.
func (i Item) MarshalJSON() ([]byte, error) { return json.Marshal(i.String()) }

func format(f fmt.State, verb rune, text string) {
	if verb != 'q' {
		verb = 's'
	}
	_, _ = fmt.Fprintf(f, fmt.FormatString(f, verb), text)
}

// Layout says where one cluster's credentials are.
type Layout struct {
	// Kubeconfig gives access to the API server.
	Kubeconfig Item
	// EtcdCA is the PEM bundle that verifies etcd. All of it is trusted.
	EtcdCA Item
	// EtcdCAKey is the key of one CA in EtcdCA. If it is there, the client
	// certificate is minted.
	EtcdCAKey Item
	// EtcdClientCert and EtcdClientKey are the client certificate, with any
	// intermediates, and its key. They are read only when there is neither a
	// [Signer] nor a CA key.
	EtcdClientCert, EtcdClientKey Item
}

// ClusterAPILayout returns Cluster API's layout: the Secrets <name>-kubeconfig,
// <name>-etcd and, for when that has no key, <name>-apiserver-etcd-client, all
// in the cluster's namespace.
func ClusterAPILayout(cluster types.NamespacedName) Layout {
	item := func(suffix, key string) Item {
		return Item{Secret: types.NamespacedName{Namespace: cluster.Namespace, Name: cluster.Name + suffix}, Key: key}
	}
	return Layout{
		Kubeconfig:     item("-kubeconfig", "value"),
		EtcdCA:         item("-etcd", corev1.TLSCertKey),
		EtcdCAKey:      item("-etcd", corev1.TLSPrivateKeyKey),
		EtcdClientCert: item("-apiserver-etcd-client", corev1.TLSCertKey),
		EtcdClientKey:  item("-apiserver-etcd-client", corev1.TLSPrivateKeyKey),
	}
}

// Secrets returns each Secret that the layout names, once: those to watch.
func (l Layout) Secrets() []types.NamespacedName {
	var names []types.NamespacedName
	for _, item := range []Item{l.Kubeconfig, l.EtcdCA, l.EtcdCAKey, l.EtcdClientCert, l.EtcdClientKey} {
		if !item.inline() && item.Secret.Name != "" && !slices.Contains(names, item.Secret) {
			names = append(names, item.Secret)
		}
	}
	return names
}
