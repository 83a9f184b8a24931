package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// standaloneFlags say where a cluster is when there is no management cluster.
// Giving any of them chooses that mode.
type standaloneFlags struct {
	on                 bool
	kubeconfig, pkiDir string
	endpoints          []string
	cacert, cert, key  string
}

func (s *standaloneFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&s.on, "standalone", false, "Use no management cluster, but ETCDCTL_* or else this node's certificates and etcd")
	flags.StringVar(&s.kubeconfig, "cluster-kubeconfig", "", "Standalone: the cluster's own kubeconfig, such as admin.conf")
	flags.StringVar(&s.pkiDir, "pki-dir", "", "Standalone: a node's certificates, as kubeadm, RKE2 or k3s lays them out")
	flags.StringSliceVar(&s.endpoints, "endpoints", nil, "Standalone: the address of any etcd member, or of several")
	flags.StringVar(&s.cacert, "cacert", "", "Standalone: the file with etcd's CA")
	flags.StringVar(&s.cert, "cert", "", "Standalone: the file with a client certificate for etcd")
	flags.StringVar(&s.key, "key", "", "Standalone: the file with that certificate's key, if it is not in the same")
}

// etcdAccess is where standalone mode finds etcd and its credentials.
type etcdAccess struct {
	pki
	endpoints []string
	// given names the flag or variable with the endpoints. It is empty for this node's own.
	given string
}

// resolve takes each setting from its flag, or else from --pki-dir, or else from
// etcdctl's variable, or else from the node.
func (s standaloneFlags) resolve(m machine, exists func(path string) bool) (etcdAccess, error) {
	a := etcdAccess{endpoints: []string{m.etcd}}
	if variable := strings.TrimSpace(m.getenv("ETCDCTL_ENDPOINTS")); len(s.endpoints) > 0 {
		a.endpoints, a.given = s.endpoints, "--endpoints"
	} else if variable != "" {
		a.endpoints, a.given = strings.Split(variable, ","), "ETCDCTL_ENDPOINTS"
	}

	dirs := []string{s.pkiDir}
	if s.pkiDir == "" {
		s.cacert = cmp.Or(s.cacert, m.getenv("ETCDCTL_CACERT"))
		s.cert = cmp.Or(s.cert, m.getenv("ETCDCTL_CERT"))
		s.key = cmp.Or(s.key, m.getenv("ETCDCTL_KEY"))
		dirs = m.pkiDirs
		if s.kubeconfig != "" {
			dirs = slices.Insert(slices.Clone(dirs), 0, filepath.Join(filepath.Dir(s.kubeconfig), "pki"))
		}
	}
	if s.key != "" && s.cert == "" {
		return a, errors.New("--key or ETCDCTL_KEY has no certificate to go with: pass --cert")
	}
	found := false
	if s.pkiDir != "" || s.cacert == "" || s.cert == "" {
		for _, dir := range dirs {
			if s.pkiDir == "" {
				dir = filepath.Join(dir, "etcd") // A worker has Kubernetes' own CA alone, which looks like etcd's folder.
			}
			if a.pki, found = findPKI(dir, exists); found {
				break
			}
		}
	}
	if s.cacert != "" {
		a.ca, a.caKey = s.cacert, ""
	}
	if s.cert != "" {
		a.pairs, a.caKey = []pair{{s.cert, cmp.Or(s.key, s.cert)}}, ""
	}
	switch {
	case s.pkiDir != "" && !found:
		return a, fmt.Errorf("--pki-dir %s has no etcd CA: looked for etcd/ca.crt (kubeadm) and etcd/server-ca.crt (RKE2, k3s)", s.pkiDir)
	case a.ca == "":
		return a, fmt.Errorf("found no etcd CA in %s: pass --pki-dir, or --cacert, --cert and --key", strings.Join(dirs, ", "))
	case len(a.pairs) == 0 && a.caKey == "":
		return a, fmt.Errorf("found no client certificate to go with %s: pass --cert and --key", a.ca)
	}
	return a, nil
}

func checkFolder(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", path)
	}
	return withRootHint(err)
}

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
