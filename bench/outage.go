package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// filesPerSilentCluster is what one costs the process of Servers, at most: a
// frozen relay keeps the sockets that its clients have given up.
const filesPerSilentCluster = 4

// outageKinds are the ways in which many clusters are silent.
var outageKinds = []struct {
	name, heading string
	measure       func(*outage, context.Context) error
}{
	{"cut", "Connected, then silent", (*outage).cutHealthy},
	{"tcp", "First dial, TCP silent", (*outage).admitPastSilentTCP},
	{"tls", "First dial, TLS silent", (*outage).admitPastSilentTLS},
}

// outageOptions are set by flags.
type outageOptions struct {
	clusters int
	lasts    time.Duration
	awaited  bool
	profiler profiler
}

// outage is one pool with many clusters that are silent, and a few that are not.
// The silent ones share an endpoint and Secrets, and so do the others. The pool
// still reads, parses and dials for each cluster on its own.
type outage struct {
	outageOptions
	*pooled
	*rig
	// The silent clusters are at the endpoint flaky.
	steady, flaky Endpoint
	heading       string
	figures       figures

	silent []*silentCluster
	byKey  map[types.NamespacedName]*silentCluster
	// dropsSYN has the silent clusters' new dials hang.
	dropsSYN atomic.Bool
	dials    dials
	reads    reads
}

// silentCluster counts what the pool has done for a cluster.
type silentCluster struct {
	key          types.NamespacedName
	dials, reads atomic.Int64
}

// runOutages gives each kind servers of its own, so that none pays for the last
// one's sockets. It returns what it has measured also with an error.
func runOutages(ctx context.Context, options outageOptions, chosen func(name string) bool) (results []*outage, _ error) {
	for _, kind := range outageKinds {
		if !chosen(kind.name) {
			continue
		}
		progress(fmt.Sprintf("%d silent: %s", options.clusters, kind.name))
		o := &outage{outageOptions: options, heading: kind.heading, figures: figures{}}
		if err := o.run(ctx, kind.name, kind.measure); err != nil {
			return results, fmt.Errorf("%d silent clusters: %s: %w", options.clusters, kind.name, err)
		}
		results = append(results, o)
	}
	return results, nil
}

func (o *outage) run(ctx context.Context, name string, measure func(*outage, context.Context) error) error {
	files, err := fileLimit()
	if err != nil {
		return err
	}
	// A third of the files is left for reconnects.
	if most := files * 2 / 3 / filesPerSilentCluster; o.clusters > most {
		return fmt.Errorf("the limit on open files allows %d: raise it with ulimit -n, or lower -silent", most)
	}
	if o.rig, err = startRig(ctx); err != nil {
		return err
	}
	defer o.rig.close()
	if err := o.startPool(ctx); err != nil {
		return err
	}
	defer func() {
		o.stop()
		o.pooled = nil // The results outlive the pool.
	}()
	// One cluster pays beforehand for what all share.
	if _, _, err := o.admit(ctx, healthyKey("first")); err != nil {
		return err
	}
	return o.profiler.around("silent-"+name, func() error { return measure(o, ctx) })
}

func healthyKey(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: "default", Name: "healthy-" + name}
}

func (o *outage) startPool(ctx context.Context) (err error) {
	var err1, err2 error
	o.steady, err1 = o.newEndpoint()
	o.flaky, err2 = o.newEndpoint()
	healthy, err3 := o.newKeys(ctx, 1, o.rig, o.steady)
	silent, err4 := o.newKeys(ctx, 1, o.rig, o.flaky)
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return err
	}
	o.byKey = map[types.NamespacedName]*silentCluster{}
	for i := range o.clusters {
		c := &silentCluster{key: types.NamespacedName{Namespace: "default", Name: "silent-" + strconv.Itoa(i)}}
		o.silent, o.byKey[c.key] = append(o.silent, c), c
	}
	secretsOf := func(owner types.NamespacedName) func(types.NamespacedName) kubeconfig.Layout {
		return func(types.NamespacedName) kubeconfig.Layout { return kubeconfig.ClusterAPILayout(owner) }
	}
	o.reads.source = kubeconfig.SourceFunc(o.readSecret)
	// Every limit and timing is the default.
	o.pooled, err = newPooled(ctx, o.rig, etcdpool.Options{
		Credentials: &o.reads,
		ProfileFor: func(_ context.Context, key types.NamespacedName) (etcdpool.Profile, error) {
			c, isSilent := o.byKey[key]
			if !isSilent {
				return etcdpool.Profile{Layout: secretsOf(healthy[0]), Dial: o.dials.dial}, nil
			}
			return etcdpool.Profile{Layout: secretsOf(silent[0]), Dial: o.dialerOf(c)}, nil
		},
	})
	return err
}

func (o *outage) readSecret(ctx context.Context, req kubeconfig.Request) (map[string][]byte, error) {
	if c, isSilent := o.byKey[req.Cluster]; isSilent {
		c.reads.Add(1)
	}
	return kubeconfig.Secrets{Reader: o.management}.Read(ctx, req)
}

func (o *outage) dialerOf(c *silentCluster) dialFunc {
	return o.dials.watch(func(ctx context.Context, network, address string) (net.Conn, error) {
		c.dials.Add(1)
		if o.dropsSYN.Load() {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	})
}

// countSilent returns how many of the silent clusters pass a test.
func (o *outage) countSilent(test func(*silentCluster) bool) (n int) {
	for _, c := range o.silent {
		if test(c) {
			n++
		}
	}
	return n
}

// beginCounting returns a function that notes what the pool has done since.
func (o *outage) beginCounting() (end func()) {
	for _, c := range o.silent {
		c.dials.Store(0)
		c.reads.Store(0)
	}
	o.dials.take()
	o.reads.take()
	start := time.Now()
	return func() {
		f := o.figures
		f["lasted"] = time.Since(start).Seconds()
		f["dials"], f["dials peak"], f["dials burst"] = o.dials.take()
		f["reads"], f["reads peak"], f["reads burst"] = o.reads.take()
		f["reads rate"] = f["reads"] / f["lasted"]
		f["dialled"] = float64(o.countSilent(wasDialled))
		f["retried"] = float64(o.countSilent(wasRetried))
		f["read"] = float64(o.countSilent(wasRead))
	}
}

func wasDialled(c *silentCluster) bool { return c.dials.Load() > 0 }
func wasRetried(c *silentCluster) bool { return c.dials.Load() > 1 }
func wasRead(c *silentCluster) bool    { return c.reads.Load() > 0 }

func (o *outage) callAPI(ctx context.Context, key types.NamespacedName) error {
	live, err := o.liveClient(ctx, key)
	if err != nil {
		return err
	}
	return live.Get(ctx, types.NamespacedName{Name: o.Nodes[0]}, &corev1.Node{})
}

func (o *outage) callEtcd(ctx context.Context, key types.NamespacedName) error {
	etcd, err := o.pool.Etcd(ctx, key)
	if err == nil {
		_, err = etcd.Get(ctx, "key")
	}
	return err
}

// untilGood repeats a call until it works, and returns the seconds since start.
func untilGood(ctx context.Context, start time.Time, key types.NamespacedName, call func(context.Context, types.NamespacedName) error) (float64, error) {
	err := await(ctx, "cluster "+key.Name, func() error { return call(ctx, key) })
	return time.Since(start).Seconds(), err
}

// admit times a new cluster's first good API call and then its first good etcd
// call, both from the same start.
func (o *outage) admit(ctx context.Context, key types.NamespacedName) (api, etcd float64, err error) {
	defer o.pool.Forget(key)
	start := time.Now()
	if api, err = untilGood(ctx, start, key, o.callAPI); err != nil {
		return 0, 0, err
	}
	etcd, err = untilGood(ctx, start, key, o.callEtcd)
	return api, etcd, err
}
