package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// standaloneKey names the one cluster of standalone mode.
var standaloneKey = types.NamespacedName{Namespace: "standalone", Name: "etcd"}

// openStandalone says on stderr which etcd it has chosen.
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
	direct := rule{Distribution: t.distribution, Endpoints: access.endpoints}
	if err := direct.validate(); err != nil {
		return nil, fmt.Errorf("%s: %w", access.given, err)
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
		if errors.Is(apiErr, kubeconfig.ErrExpired) { // It may be why the user is here, and etcd does not need it.
			warnings = append(warnings, unusable{apiErr})
		} else if apiErr != nil {
			return nil, unusable{apiErr}
		}
	}
	for _, warning := range warnings {
		say(stderr, "warning: "+warning.Error())
	}

	open := func(r rule, source string) (*fleet, error) {
		p := r.plan(standaloneKey, t.policy())
		p.profile.Layout = func(types.NamespacedName) kubeconfig.Layout { return layout }
		p.route += source
		return newFleet(nil, t.dialTimeout, func(types.NamespacedName) plan { return p })
	}
	f, err := open(direct, " ("+cmp.Or(access.given, "this node")+")")
	// A node's own member needs no API server. Elsewhere, the kubeconfig is the way.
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

// load returns the layout of the first client certificate that can be used, its
// name, and what is wrong with those before it.
func (p pki) load(ctx context.Context) (_ kubeconfig.Layout, client string, passedOver []error, _ error) {
	ca, err := readItem(ctx, p.ca)
	if err != nil {
		return kubeconfig.Layout{}, "", nil, fmt.Errorf("etcd's CA: %w", err)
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

// load takes a key with no certificate for the CA's.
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

// unusable is a loader's error about a file. It has the exit code of a bad Secret.
type unusable struct{ cause error }

func (u unusable) Unwrap() error { return u.cause }

func (u unusable) Error() string {
	if failure, ok := remoteerr.Find(u.cause); ok && failure.Err != nil {
		return strings.ReplaceAll(failure.Err.Error(), "Policy.AllowExec", "--allow-exec")
	}
	return u.cause.Error()
}
