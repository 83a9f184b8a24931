package main

import (
	"path/filepath"
	"slices"
	"strings"
)

// pair is the paths of a client certificate and its key.
type pair struct{ cert, key string }

// pki is the files with which etcd is reached.
type pki struct {
	ca string
	// pairs is in order of preference.
	pairs []pair
	// caKey, if set, can sign a certificate when no pair will do.
	caKey string
	// distribution is the one that lays its files out so, if that is known.
	distribution string
}

// pkiLayouts gives the names in etcd's own folder, less ".crt" and ".key". The
// serving certificates come last: they are valid for clients too.
var pkiLayouts = []struct {
	distribution, ca string
	clients          []string
}{
	{"rke2", "server-ca", []string{"client", "server-client"}},
	{"kubeadm", "ca", []string{"healthcheck-client", "../apiserver-etcd-client", "apiserver-etcd-client", "server", "peer"}},
}

// findPKI looks for etcd's files in dir, or where a distribution has them below it.
func findPKI(dir string, exists func(path string) bool) (_ pki, found bool) {
	for _, below := range []string{"etcd", "pki/etcd", "tls/etcd", "server/tls/etcd", "."} {
		in := func(name string) string { return filepath.Join(dir, below, name) }
		// The folder above etcd's has Kubernetes' own CA under the same name.
		if below == "." && slices.ContainsFunc([]string{in("apiserver.crt"), in("sa.pub"), in("client-ca.crt")}, exists) {
			continue
		}
		for _, layout := range pkiLayouts {
			p := pki{ca: in(layout.ca + ".crt"), distribution: layout.distribution}
			if !exists(p.ca) {
				continue
			}
			for _, name := range layout.clients {
				if client := (pair{in(name + ".crt"), in(name + ".key")}); exists(client.cert) {
					p.pairs = append(p.pairs, client)
				}
			}
			if key := in(layout.ca + ".key"); exists(key) {
				p.caKey = key
			}
			// RKE2 and k3s differ only in the folder's name.
			if p.distribution == "rke2" && strings.Contains(dir, "k3s") {
				p.distribution = "k3s"
			}
			return p, true
		}
	}
	return pki{}, false
}
