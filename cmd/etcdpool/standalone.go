package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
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
	flags.BoolVar(&s.on, "standalone", false, "Use no management cluster, but ETCDCTL_* or else this node's certificates and etcd")
	flags.StringVar(&s.kubeconfig, "cluster-kubeconfig", "", "Standalone: the cluster's own kubeconfig, such as admin.conf")
	flags.StringVar(&s.pkiDir, "pki-dir", "", "Standalone: a node's certificates, as kubeadm, RKE2 or k3s lays them out")
	flags.StringSliceVar(&s.endpoints, "endpoints", nil, "Standalone: the address of any etcd member, or of several; with http:// there is no TLS")
	flags.StringVar(&s.cacert, "cacert", "", "Standalone: the file with etcd's CA, which may do without --cert")
	flags.StringVar(&s.cert, "cert", "", "Standalone: the file with a client certificate for etcd")
	flags.StringVar(&s.key, "key", "", "Standalone: the file with that certificate's key, if it is not in the same")
	flags.StringVar(&s.password, "password", "", "Standalone: the password of --user; other users of this machine can see it, unlike ETCDCTL_PASSWORD")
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
	if variable := strings.TrimSpace(m.getenv("ETCDCTL_ENDPOINTS")); len(s.endpoints) > 0 {
		a.endpoints, a.given = s.endpoints, "--endpoints"
	} else if variable != "" {
		a.endpoints, a.given = strings.Split(variable, ","), "ETCDCTL_ENDPOINTS"
	}

	if err := (rule{Endpoints: a.endpoints}).validate(); a.given != "" && err != nil {
		return a, fmt.Errorf("%s: %w", a.given, err)
	}
	if slices.ContainsFunc(a.endpoints, isPlain) {
		return a, s.refuseTLSFiles(m, a.given)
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

func checkFolder(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", path)
	}
	return withRootHint(err)
}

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

// standaloneKey names the one cluster of standalone mode.
var standaloneKey = types.NamespacedName{Namespace: "standalone", Name: "etcd"}

// openStandalone opens the fleet of standalone mode, and says on stderr which etcd it has chosen.
func (t *target) openStandalone(ctx context.Context, stderr io.Writer) (*fleet, error) {
	if t.standalone.pkiDir != "" {
		if err := checkFolder(t.standalone.pkiDir); err != nil {
			return nil, fmt.Errorf("--pki-dir: %w", err)
		}
	}
	access, err := t.standalone.resolve(t.machine, exists)
	if err != nil {
		return nil, err
	}
	account, err := resolveLogin(t.machine, *t.kube.AuthInfoName, t.standalone.password)
	if err != nil {
		return nil, err
	}
	layout, client, warnings, err := access.load(ctx)
	if err != nil {
		return nil, err
	}
	var apiErr error
	if t.standalone.kubeconfig != "" {
		if layout.Kubeconfig, err = readKubeconfig(ctx, t.standalone.kubeconfig); err != nil {
			return nil, fmt.Errorf("--cluster-kubeconfig: %w", err)
		}
		_, apiErr = kubeconfig.Loader{Layout: layout, Policy: t.policy()}.API(ctx, nil)
		if errors.Is(apiErr, kubeconfig.ErrExpired) { // Only warn: etcd can be reached without a kubeconfig.
			warnings = append(warnings, unusable{apiErr})
		} else if apiErr != nil {
			return nil, unusable{apiErr}
		}
	}
	if account, err = account.complete(ctx, t.machine.stdin, stderr); err != nil {
		return nil, err
	}
	layout.EtcdUser, layout.EtcdPassword = account.user, account.password
	if account.given() {
		client += ", and the password from " + account.password.Origin
	} else if t.machine.getenv("ETCDCTL_PASSWORD") != "" {
		warnings = append(warnings, errors.New("ETCDCTL_PASSWORD is not used, since no user is given"))
	}
	for _, warning := range warnings {
		say(stderr, "warning: "+warning.Error())
	}

	open := func(r rule, source string) (*fleet, error) {
		r.NoClientCert = access.ca != "" && !access.hasCertificate()
		p := r.plan(standaloneKey, t.policy())
		p.standalone = true
		p.profile.Layout = func(types.NamespacedName) kubeconfig.Layout { return layout }
		p.route += source
		return newFleet(nil, t.dialTimeout, func(types.NamespacedName) plan { return p })
	}
	f, err := open(rule{Distribution: t.distribution, Endpoints: access.endpoints}, " ("+cmp.Or(access.given, "this node")+")")
	// Prefer this node's own member, which needs no API server. If it fails, tunnel with the kubeconfig.
	if err == nil && access.given == "" && t.standalone.kubeconfig != "" && apiErr == nil {
		if _, silent := f.EtcdMember(ctx, standaloneKey, t.machine.etcd); silent != nil {
			f.Close()
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
			say(stderr, "This machine's own etcd is not used: "+causeText(silent))
			tunnels := rule{Distribution: t.distribution, Selector: t.selector}
			if !t.flags.Changed("distribution") {
				tunnels.Distribution = cmp.Or(access.distribution, t.distribution)
			}
			f, err = open(tunnels, " of "+t.standalone.kubeconfig)
			if err == nil {
				f.localErr = silent
			}
		}
	}
	if err == nil {
		say(stderr, "Using etcd "+f.plan(standaloneKey).route+", with "+client)
	}
	return f, err
}

// load returns the layout and the name of the first client certificate that can be used, or words for having none.
// passedOver has the errors of the candidates that were tried before it.
func (p pki) load(ctx context.Context) (_ kubeconfig.Layout, client string, passedOver []error, _ error) {
	if p.ca == "" {
		return kubeconfig.Layout{}, "no TLS", nil, nil
	}
	ca, err := readItem(ctx, p.ca)
	if err != nil {
		return kubeconfig.Layout{}, "", nil, fmt.Errorf("etcd's CA: %w", err)
	}
	if !p.hasCertificate() {
		loader := kubeconfig.Loader{Layout: kubeconfig.Layout{EtcdCA: ca}, Policy: kubeconfig.Policy{AllowInsecureEtcd: true}}
		if _, err := loader.Etcd(ctx, nil); err != nil {
			return kubeconfig.Layout{}, "", nil, unusable{err}
		}
		return loader.Layout, "no client certificate", nil, nil
	}
	candidates := slices.Clone(p.pairs)
	if p.caKey != "" {
		candidates = append(candidates, pair{key: p.caKey})
	}
	for _, candidate := range candidates {
		layout, err := candidate.load(ctx, ca)
		if err == nil {
			return layout, cmp.Or(candidate.cert, "a certificate signed with "+candidate.key), passedOver, nil
		}
		passedOver = append(passedOver, err)
	}
	return kubeconfig.Layout{}, "", nil, passedOver[0]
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
