//go:build unix

package starve

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// siteVariable holds a site, as JSON, in the operator's environment.
const siteVariable = "STARVE_SITE"

// site is a cluster that the operator reaches under several keys.
type site struct {
	Secrets  []*corev1.Secret
	Key      types.NamespacedName
	Selector string
	// Node has the pod Pod, and Doomed is the node whose member the test may kill.
	Node, Pod, Doomed string
	Keys              int
	// Idle has the operator use short timings, and make no call once it has connected to Doomed.
	Idle bool
}

// observation is one line of the operator's output.
type observation struct {
	Kind, Text string
	// Began is when a read began.
	Began time.Time
	Lost  float64
}

// The kinds of observation.
const (
	ready     = "ready"
	blame     = "blame"      // of something that is healthy
	foundDead = "found dead" // of the doomed member
	unlabeled = "unlabeled"  // a cached read of Node that lacks the label
	labeled   = "labeled"
	lost      = "lost"
)

const label = "written"

// operator uses a pool with default options as hard as it can, until its input ends.
type operator struct {
	site
	ctx   context.Context
	pool  *etcdpool.Pool
	admin *etcdadmin.Admin
	work  sync.WaitGroup

	mu sync.Mutex
}

func runOperator() {
	ctx, cancel := context.WithCancel(context.Background())
	o, registry := &operator{ctx: ctx}, prometheus.NewRegistry()
	if err := json.Unmarshal([]byte(os.Getenv(siteVariable)), &o.site); err != nil {
		panic(err)
	}
	options := etcdpool.Options{
		Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(o.Secrets...)}, Metrics: registry,
		Profile: etcdpool.Profile{
			Route:  etcdpool.PortForward{Selector: o.Selector},
			Layout: func(types.NamespacedName) kubeconfig.Layout { return kubeconfig.ClusterAPILayout(o.Key) },
		},
	}
	if o.Idle {
		options.ProbeInterval, options.ProbeTimeout, options.DialTimeout = 2*time.Second, time.Second, 3*time.Second
	}
	o.pool = testutil.Must(etcdpool.New(options))
	defer o.pool.Close()
	o.admin = etcdadmin.New(o.pool)
	o.work.Go(o.listen)
	for i := range o.Keys {
		o.use(types.NamespacedName{Namespace: "default", Name: strconv.Itoa(i)})
	}
	o.say(observation{Kind: ready})

	_, _ = io.Copy(io.Discard, os.Stdin)
	for _, family := range testutil.Must(registry.Gather()) {
		if family.GetName() == "etcdpool_process_lost_seconds_total" {
			o.say(observation{Kind: lost, Lost: family.GetMetric()[0].GetCounter().GetValue()})
		}
	}
	cancel()
	o.work.Wait()
}

func (o *operator) say(what observation) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ctx.Err() == nil {
		_, _ = os.Stdout.Write(append(testutil.Must(json.Marshal(what)), '\n'))
	}
}

func (o *operator) blame(what string, err error) {
	if err != nil {
		o.say(observation{Kind: blame, Text: what + ": " + err.Error()})
	}
}

func (o *operator) listen() {
	for e := range o.pool.Subscribe(o.ctx) {
		switch {
		case e.Type == etcdpool.EventMemberDown && e.Node == o.Doomed:
			o.say(observation{Kind: foundDead})
		case e.Type == etcdpool.EventMemberDown, e.Type == etcdpool.EventDisconnected, e.Type == etcdpool.EventDegraded:
			o.say(observation{Kind: blame, Text: fmt.Sprint(e)})
		}
	}
}

// use connects to a cluster, and keeps calling it in the background.
func (o *operator) use(key types.NamespacedName) {
	ctx, node := o.ctx, types.NamespacedName{Name: o.Node}
	if o.Idle {
		testutil.Must(o.pool.EtcdMember(ctx, key, o.Doomed))
		return
	}
	cached, live := testutil.Must(o.pool.Client(ctx, key)), testutil.Must(o.pool.LiveClient(ctx, key))
	etcd := testutil.Must(o.pool.EtcdMember(ctx, key, o.Node))
	o.repeat(func() {
		began, got := time.Now(), &corev1.Node{}
		err := cached.Get(ctx, node, got)
		o.blame("a cached read", err)
		if err == nil {
			o.say(observation{Kind: map[bool]string{true: labeled, false: unlabeled}[got.Labels[label] != ""], Began: began})
		}
	})
	o.repeat(func() { o.blame("a live read", live.Get(ctx, node, &corev1.Node{})) })
	o.repeat(func() {
		_, err := etcd.Get(ctx, "key")
		o.blame("a read from etcd", err)
	})
	o.repeat(func() {
		report, err := o.admin.Inspect(ctx, key)
		o.blame("an inspection", err)
		for _, m := range report.Members {
			if m.Node != o.Doomed && m.Health == etcdadmin.Unhealthy {
				o.blame("an unhealthy member", m.Cause)
			}
		}
	})
	o.work.Go(func() {
		pod := types.NamespacedName{Namespace: "kube-system", Name: o.Pod}
		o.blame("a quiet command", o.pool.Exec(ctx, key, pod, etcdpool.ExecOptions{Command: []string{"sleep"}}))
	})
}

func (o *operator) repeat(call func()) {
	o.work.Go(func() {
		for o.ctx.Err() == nil {
			call()
			time.Sleep(100 * time.Millisecond)
		}
	})
}
