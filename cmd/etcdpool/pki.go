package main

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file finds and loads the certificates of standalone mode.

// pair is the paths of a client certificate and its key.
type pair struct{ cert, key string }

// pki is the files with which etcd is reached. It is zero for plain HTTP.
type pki struct {
	ca string
	// pairs is in order of preference.
	pairs []pair
	// caKey, if set, is the CA's key. It signs a client certificate if none of the pairs is usable.
	caKey string
	// distribution names the distribution whose layout the files match, if that is known.
	distribution string
}

func (p pki) hasCertificate() bool { return len(p.pairs) > 0 || p.caKey != "" }

// pkiLayouts gives each distribution's file names, relative to etcd's own folder and without ".crt" and ".key". The
// serving certificates are valid for clients too, and are tried last.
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
		// Skip dir itself if it holds Kubernetes' own certificates. Their CA has the same file name
		// as etcd's CA, and would be mistaken for it.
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
			// k3s has the same file names as RKE2, so only the folder's path tells them apart.
			if p.distribution == "rke2" && strings.Contains(dir, "k3s") {
				p.distribution = "k3s"
			}
			return p, true
		}
	}
	return pki{}, false
}

// identity is a way to show etcd who the client is.
type identity struct {
	layout kubeconfig.Layout
	// name says which client certificate is used, in words that can follow "with".
	name string
	// untried has the certificates that come after this one.
	untried pki
}

// load returns the first client certificate that can be used. passedOver has the errors of those before it.
func (p pki) load(ctx context.Context) (_ identity, passedOver []error, _ error) {
	if p.ca == "" {
		return identity{name: "no TLS"}, nil, nil
	}
	ca, err := readItem(ctx, p.ca)
	if err != nil {
		return identity{}, nil, fmt.Errorf("etcd's CA: %w", err)
	}
	if !p.hasCertificate() {
		loader := kubeconfig.Loader{Layout: kubeconfig.Layout{EtcdCA: ca}, Policy: kubeconfig.Policy{AllowInsecureEtcd: true}}
		if _, err := loader.Etcd(ctx, nil); err != nil {
			return identity{}, nil, unusable{err}
		}
		return identity{layout: loader.Layout, name: "no client certificate"}, nil, nil
	}
	for p.hasCertificate() {
		candidate := pair{key: p.caKey}
		if len(p.pairs) > 0 {
			candidate, p.pairs = p.pairs[0], p.pairs[1:]
		} else {
			p.caKey = ""
		}
		layout, err := candidate.load(ctx, ca)
		if err == nil {
			return identity{layout, cmp.Or(candidate.cert, "a certificate signed with "+candidate.key), p}, passedOver, nil
		}
		passedOver = append(passedOver, err)
	}
	return identity{}, nil, passedOver[0]
}

// certificateFiles returns the certificates that the members and the API server use, if the CA is in a distribution's folder.
func (p pki) certificateFiles() []string {
	dir := filepath.Dir(p.ca)
	if filepath.Base(dir) != "etcd" {
		return nil
	}
	files := []string{filepath.Join(dir, "../apiserver-etcd-client.crt")}
	for _, name := range []string{"server", "peer", "server-client", "peer-ca", "peer-server-client", "client"} {
		files = append(files, filepath.Join(dir, name+".crt"))
	}
	return slices.DeleteFunc(files, func(file string) bool { return !exists(file) })
}

// load reads and validates the pair. If the pair has no certificate, its key is taken to be the CA's key.
func (p pair) load(ctx context.Context, ca kubeconfig.Item) (layout kubeconfig.Layout, err error) {
	layout.EtcdCA = ca
	if p.cert == "" {
		layout.EtcdCAKey, err = readItem(ctx, p.key)
	} else {
		layout.EtcdClientCert, err = readItem(ctx, p.cert)
		layout.EtcdClientKey = layout.EtcdClientCert
		if err == nil && p.key != p.cert {
			layout.EtcdClientKey, err = readItem(ctx, p.key)
		}
	}
	if err != nil {
		return layout, fmt.Errorf("the client certificate for etcd: %w", err)
	}
	if _, err := (kubeconfig.Loader{Layout: layout}).Etcd(ctx, nil); err != nil {
		return layout, unusable{err}
	}
	return layout, nil
}

// unusable wraps a loader's error about a file, and rewords it. The cause stays in the
// chain, so a bad file gives the same exit code as a bad Secret.
type unusable struct{ cause error }

func (u unusable) Unwrap() error { return u.cause }

func (u unusable) Error() string {
	if failure, ok := remoteerr.Find(u.cause); ok && failure.Err != nil {
		return strings.ReplaceAll(failure.Err.Error(), "Policy.AllowExec", "--allow-exec")
	}
	return u.cause.Error()
}
