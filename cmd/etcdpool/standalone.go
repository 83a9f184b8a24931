package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// standaloneKey names the one cluster of standalone mode.
var standaloneKey = types.NamespacedName{Namespace: "standalone", Name: "etcd"}

// loneCluster is what standalone mode has found out about its cluster before it connects.
type loneCluster struct {
	*target
	stderr io.Writer

	access etcdAccess
	node   node
	login  login
	// first is the preferred client certificate.
	first identity
	// config is the kubeconfig, or zero. configErr is set if its certificate has expired.
	config    kubeconfig.Item
	configErr error
	// onlyTunnels is set if no other route is known to lead to the kubeconfig's etcd.
	onlyTunnels bool
}

// openStandalone opens the fleet of standalone mode, and says on stderr which etcd it has chosen.
func (t *target) openStandalone(ctx context.Context, stderr io.Writer) (*fleet, error) {
	c := &loneCluster{target: t, stderr: stderr}
	warnings, err := c.read(ctx)
	if err != nil {
		return nil, err
	}
	if c.login, err = c.login.complete(ctx, t.machine.stdin, stderr); err != nil {
		return nil, err
	}
	if !c.login.given() && t.machine.getenv("ETCDCTL_PASSWORD") != "" {
		warnings = append(warnings, errors.New("ETCDCTL_PASSWORD is not used, since no user is given"))
	}
	for _, warning := range warnings {
		say(stderr, "warning: "+warning.Error())
	}
	f, err := c.connect(ctx)
	if err != nil {
		return nil, err
	}
	if ctx.Err() != nil {
		f.Close()
		return nil, ctx.Err()
	}
	using := "Using etcd " + f.plan(standaloneKey).route + ", with " + f.identity
	if c.login.given() {
		using += ", and the password from " + c.login.password.Origin
	}
	say(stderr, using)
	return f, nil
}

// read reads the flags, the variables and the files that they lead to.
func (c *loneCluster) read(ctx context.Context) (warnings []error, err error) {
	c.standalone.cleanPaths()
	if c.standalone.pkiDir != "" {
		if err := checkFolder(c.standalone.pkiDir); err != nil {
			return nil, fmt.Errorf("--pki-dir: %w", err)
		}
	}
	if c.access, err = c.standalone.resolve(c.preferDistribution(), exists); err != nil {
		return nil, cmp.Or(c.refuseSQLite(ctx), err)
	}
	if dir := c.machine.ownFolder(c.access.ca); dir != "" {
		own, _ := findPKI(dir, exists)
		c.node = readNode(ctx, dir, own.distribution)
	}
	if !c.flags.Changed("distribution") {
		c.distribution = cmp.Or(c.access.distribution, c.node.distribution, c.distribution)
	}
	if c.login, err = resolveLogin(c.machine, *c.kube.AuthInfoName, c.standalone.password); err != nil {
		return nil, err
	}
	if c.first, warnings, err = c.access.load(ctx); err != nil || c.standalone.kubeconfig == "" {
		return warnings, err
	}

	if c.config, err = readKubeconfig(ctx, c.standalone.kubeconfig); err != nil {
		return nil, fmt.Errorf("--cluster-kubeconfig: %w", err)
	}
	_, c.configErr = kubeconfig.Loader{Layout: kubeconfig.Layout{Kubeconfig: c.config}, Policy: c.policy()}.API(ctx, nil)
	if errors.Is(c.configErr, kubeconfig.ErrExpired) { // Only warn: etcd can be reached without a kubeconfig.
		warnings = append(warnings, unusable{c.configErr})
	} else if c.configErr != nil {
		return nil, unusable{c.configErr}
	}
	named := c.namesEtcd()
	doubt := doubtKinship(ctx, c.config, c.access.ca, named)
	if c.onlyTunnels = doubt != nil; c.onlyTunnels && (!named || !c.canTunnel() || c.access.given != "") {
		return nil, fmt.Errorf("%w: pass that cluster's certificates as --pki-dir, or leave out --cluster-kubeconfig", doubt)
	}
	return warnings, nil
}

// preferDistribution returns the machine with the folder of --distribution first, for a node that has had several.
func (c *loneCluster) preferDistribution() machine {
	m := c.machine
	if dir := pkiDirs[c.distribution]; slices.Contains(m.pkiDirs, dir) {
		m.pkiDirs = slices.Concat([]string{dir}, slices.DeleteFunc(slices.Clone(m.pkiDirs), func(other string) bool { return other == dir }))
	}
	return m
}

// refuseSQLite fails if the command is left to find this machine's etcd, and the machine is a k3s node that has none.
func (c *loneCluster) refuseSQLite(ctx context.Context) error {
	for _, dir := range c.machine.pkiDirs {
		if n := readNode(ctx, dir, "k3s"); n.sqlite && c.access.given == "" && c.standalone.pkiDir == "" && c.access.ca == "" {
			return n.lacksEtcd()
		}
	}
	return nil
}

func (n node) lacksEtcd() error {
	text := "this node has no etcd: " + n.noEtcd
	if !n.sqlite {
		text += "; run this on a node that has a member, or give one's address as --endpoints"
	}
	return unusable{remoteerr.New(remoteerr.Etcd, remoteerr.NotManaged, errors.New(text))}
}

// namesEtcd reports whether the command line says which etcd is meant. This machine's files and its variables do not:
// they are there whichever cluster the user has in mind.
func (c *loneCluster) namesEtcd() bool {
	s := c.standalone
	if c.access.ca == "" {
		return len(s.endpoints) > 0
	}
	besideKubeconfig := sameFile(filepath.Dir(c.access.ca), filepath.Join(filepath.Dir(s.kubeconfig), "pki/etcd"))
	return s.pkiDir != "" || s.cacert != "" || besideKubeconfig && c.node.distribution == ""
}

func (c *loneCluster) canTunnel() bool { return c.config.Data != nil && c.configErr == nil }

// connect chooses the route. It prefers this node's own member, which needs no API server, to tunnels.
func (c *loneCluster) connect(ctx context.Context) (*fleet, error) {
	tunnels := func() (*fleet, error) { return c.open(ctx, rule{Selector: c.selector}, " of "+c.config.Origin) }
	switch {
	case c.access.given != "":
		return c.open(ctx, rule{Endpoints: c.access.endpoints}, " ("+c.access.given+")")
	case c.onlyTunnels:
		return tunnels()
	case len(c.node.external) > 0:
		return c.open(ctx, rule{Endpoints: c.node.external}, " (this node's API server)")
	}
	address, listens := c.machine.ownEtcd(ctx, c.node, c.dialTimeout)
	if !listens && c.node.noEtcd != "" && (c.node.sqlite || !c.canTunnel()) {
		return nil, c.node.lacksEtcd()
	}
	f, err := c.open(ctx, rule{Endpoints: []string{address}}, " (this node)")
	if err != nil || !c.canTunnel() {
		return f, err
	}
	_, silent := f.EtcdMember(ctx, standaloneKey, address)
	if silent == nil {
		return f, nil
	}
	f.Close()
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	say(c.stderr, "This machine's own etcd is not used: "+causeText(silent))
	if f, err = tunnels(); err == nil {
		f.localErr = silent
	}
	return f, err
}

// standing is how far a client certificate gets with etcd.
type standing int

const (
	refused standing = iota
	limited
	// unhindered also stands for a failure that has nothing to do with the certificate.
	unhindered
)

// open opens a route with the client certificate that gets furthest, and of equals the first. source says where the
// route comes from.
func (c *loneCluster) open(ctx context.Context, r rule, source string) (*fleet, error) {
	best, err := c.openAs(c.first, r, source)
	if err != nil || !c.first.untried.hasCertificate() {
		return best, err
	}
	reached := best.standing(ctx)
	for id := c.first; reached < unhindered && id.untried.hasCertificate(); {
		if id, _, err = id.untried.load(ctx); err != nil {
			break // None of the rest can be used.
		}
		f, err := c.openAs(id, r, source)
		if err != nil {
			break
		}
		if further := f.standing(ctx); further > reached {
			say(c.stderr, "warning: etcd "+map[standing]string{refused: "refuses ", limited: "grants too little to "}[reached]+best.identity)
			best, f, reached = f, best, further
		}
		f.Close()
	}
	if reached == refused {
		say(c.stderr, "warning: etcd refuses every client certificate in the folder")
	}
	return best, nil
}

func (f *fleet) standing(ctx context.Context) standing {
	report, err := f.inspectEtcd(ctx, standaloneKey)
	switch failure, ok := remoteerr.Find(err); {
	case ok && failure.Target == remoteerr.Etcd && failure.Reason == remoteerr.Unauthorized && !isWrongPassword(err):
		return refused
	case f.loader(standaloneKey).Layout.EtcdUser.Data == nil && f.isLimited(ctx, standaloneKey, report):
		return limited
	default:
		return unhindered
	}
}

func (c *loneCluster) openAs(id identity, r rule, source string) (*fleet, error) {
	layout := id.layout
	layout.Kubeconfig, layout.EtcdUser, layout.EtcdPassword = c.config, c.login.user, c.login.password
	r.Distribution, r.NoClientCert = c.distribution, c.access.ca != "" && !c.access.hasCertificate()
	p := r.plan(standaloneKey, c.policy())
	p.profile.Layout = func(types.NamespacedName) kubeconfig.Layout { return layout }
	p.route += source
	how := invocation{
		program: c.program, endpoints: r.Endpoints, flags: c.given(c.flags, "standalone", "endpoints", "pki-dir", "cacert", "cert", "key", "user", "etcd-selector", "distribution"),
		identity: id.name, node: c.node, certificateFiles: c.access.certificateFiles(), conflicting: c.conflictingVariables(),
	}
	if route, tunnels := p.profile.Route.(etcdpool.PortForward); tunnels {
		how.flags = append(how.flags, "--distribution="+c.distribution, "--etcd-selector="+route.Selector)
	}
	return newFleet(nil, how, c.dialTimeout, func(types.NamespacedName) plan { return p })
}

// conflictingVariables returns the variables that are set and that a remedy's etcdctl must not see: it refuses to have
// both a flag and its variable. Those that hold the login stay.
func (c *loneCluster) conflictingVariables() (names []string) {
	for _, flag := range []string{"ENDPOINTS", "CACERT", "CERT", "KEY", "USER", "PASSWORD", "COMMAND_TIMEOUT", "WRITE_OUT"} {
		if name := "ETCDCTL_" + flag; c.machine.getenv(name) != "" && name != c.login.user.Origin && name != c.login.password.Origin {
			names = append(names, name)
		}
	}
	return names
}
