package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// fleet is an open pool, and how it reaches each cluster.
type fleet struct {
	*etcdpool.Pool
	admin *etcdadmin.Admin
	// management is nil in standalone mode.
	management  *management
	credentials kubeconfig.Source
	dialTimeout time.Duration
	plan        func(types.NamespacedName) plan
	// localErr is why standalone mode has passed over this machine's own member.
	localErr error
	seen     addressBook
}

// plan is how one cluster is reached.
type plan struct {
	// profile has its Layout set. With hosted, its Route lacks the members.
	profile etcdpool.Profile
	hosted  *hostedPods
	// route says it in words that follow "etcd".
	route string
}

// direct reports whether etcd is reached without the cluster's API server.
func (p plan) direct() bool {
	_, direct := p.profile.Route.(etcdpool.Direct)
	return direct
}

// byAddress reports whether etcd is reached at addresses that the user has given.
func (p plan) byAddress() bool { return p.direct() && p.hosted == nil }

func newFleet(m *management, dialTimeout time.Duration, planFor func(types.NamespacedName) plan) (*fleet, error) {
	f := &fleet{management: m, credentials: noSecrets, dialTimeout: cmp.Or(dialTimeout, defaultDialTimeout), plan: planFor}
	if m != nil {
		f.credentials = kubeconfig.Secrets{Reader: m.client}
	}
	var err error
	f.Pool, err = etcdpool.New(etcdpool.Options{Credentials: f.credentials, ProfileFor: f.profile, DialTimeout: f.dialTimeout})
	f.admin = etcdadmin.New(f.Pool)
	return f, err
}

func (f *fleet) profile(ctx context.Context, key types.NamespacedName) (_ etcdpool.Profile, err error) {
	p := f.plan(key)
	if route, ok := p.profile.Route.(etcdpool.Direct); ok && p.hosted != nil {
		p.profile.Route, err = f.management.routeTo(ctx, *p.hosted, route.ServerName)
	}
	return p.profile, err
}

// loader reads a cluster's credentials as the pool does.
func (f *fleet) loader(key types.NamespacedName) kubeconfig.Loader {
	profile := f.plan(key).profile
	return kubeconfig.Loader{Source: f.credentials, Cluster: key, Layout: profile.Layout(key), Policy: profile.Policy}
}

// clusterKey returns the cluster that args begin with or, in standalone mode, the only one.
func (f *fleet) clusterKey(ctx context.Context, args []string) (types.NamespacedName, error) {
	if f.management == nil {
		return standaloneKey, nil
	}
	return f.management.key(ctx, args[0])
}

// noSecrets is the source of a pool whose credentials all come from files.
var noSecrets kubeconfig.SourceFunc = func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
	return nil, kubeconfig.ErrNotFound
}

// checkRoute returns what the pool has against a route, less the name of its option.
func checkRoute(route etcdpool.Route) error {
	pool, err := etcdpool.New(etcdpool.Options{Credentials: noSecrets, Profile: etcdpool.Profile{Route: route}})
	if err != nil {
		for range 3 { // the package, the option and its field
			err = cmp.Or(errors.Unwrap(err), err)
		}
		return err
	}
	pool.Close()
	return nil
}
