package main

import (
	"cmp"
	"errors"
	"fmt"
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
	password           string
}

func (s *standaloneFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&s.on, "standalone", false, "Use ETCDCTL_*, or else this node's certificates and etcd")
	flags.StringVar(&s.kubeconfig, "cluster-kubeconfig", "", "The cluster's own kubeconfig `file`, such as admin.conf")
	flags.StringVar(&s.pkiDir, "pki-dir", "", "A `folder` of a node's certificates, as kubeadm, RKE2 or k3s lays them out")
	flags.Var(listFlag{&s.endpoints, splitEndpoints}, "endpoints", "The `addresses` of one member or of several; with http:// there is no TLS")
	flags.StringVar(&s.cacert, "cacert", "", "The `file` with etcd's CA, which may do without --cert")
	flags.StringVar(&s.cert, "cert", "", "The `file` with a client certificate for etcd")
	flags.StringVar(&s.key, "key", "", "The `file` with that certificate's key, if it is not in the same")
	flags.StringVar(&s.password, "password", "", "The password of --user. Other users of this machine can see it, unlike ETCDCTL_PASSWORD")
}

func (s *standaloneFlags) cleanPaths() {
	for _, path := range []*string{&s.kubeconfig, &s.pkiDir, &s.cacert, &s.cert, &s.key} {
		*path = typedPath(*path)
	}
}

// etcdAccess is where standalone mode finds etcd and its credentials.
type etcdAccess struct {
	pki
	endpoints []string
	// given names the flag or variable that gave the endpoints. It is empty if they default to this node's member.
	given string
}

// resolve takes each setting from its flag, or else from --pki-dir, or else from its ETCDCTL_*
// environment variable, or else from the usual paths and address on a control-plane node.
func (s standaloneFlags) resolve(m machine, exists func(path string) bool) (etcdAccess, error) {
	a := etcdAccess{endpoints: []string{m.etcd}}
	if variable := splitEndpoints(m.getenv("ETCDCTL_ENDPOINTS")); len(s.endpoints) > 0 {
		a.endpoints, a.given = s.endpoints, "--endpoints"
	} else if len(variable) > 0 {
		a.endpoints, a.given = variable, "ETCDCTL_ENDPOINTS"
	}

	if err := (rule{Endpoints: a.endpoints}).validate(); a.given != "" && err != nil {
		return a, fmt.Errorf("%s: %w", a.given, err)
	}
	if slices.ContainsFunc(a.endpoints, isPlain) {
		return a, s.refuseTLSFiles(m, a.given)
	}

	dirs := []string{s.pkiDir}
	if s.pkiDir == "" {
		s.cacert = cmp.Or(s.cacert, typedPath(m.getenv("ETCDCTL_CACERT")))
		s.cert = cmp.Or(s.cert, typedPath(m.getenv("ETCDCTL_CERT")))
		s.key = cmp.Or(s.key, typedPath(m.getenv("ETCDCTL_KEY")))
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
				dir = filepath.Join(dir, "etcd") // On a worker, Kubernetes' own pki/ca.crt would pass for etcd's CA.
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
		return a, fmt.Errorf("found no etcd CA in %s: pass --pki-dir, or --cacert, --cert and --key; for an etcd with no TLS, give --endpoints as http://host:port", strings.Join(dirs, ", "))
	case !a.hasCertificate() && (s.cacert == "" || s.pkiDir != ""): // Only a CA that is given alone says that none is wanted.
		return a, fmt.Errorf("found no client certificate to go with %s: pass --cert and --key or, if etcd asks for none, --cacert alone", a.ca)
	}
	return a, nil
}

// refuseTLSFiles fails if a file for TLS comes with http:// endpoints, since the user then expects a protection that
// there would not be. given names the source of the endpoints. If that is the flag, it overrides the variables.
func (s standaloneFlags) refuseTLSFiles(m machine, given string) error {
	if s.pkiDir != "" {
		return fmt.Errorf("--pki-dir is for TLS, and %s has http:// addresses: use https://, or leave it out", given)
	}
	for _, flag := range []struct{ name, value string }{{"cacert", s.cacert}, {"cert", s.cert}, {"key", s.key}} {
		if file := m.flagOrVariable(flag.name, flag.value); flag.value != "" || file.Data != nil && len(s.endpoints) == 0 {
			return fmt.Errorf("%s is for TLS, and %s has http:// addresses: use https://, or leave it out", file.Origin, given)
		}
	}
	return nil
}
