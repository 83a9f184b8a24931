package etcdpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/keeper"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// discovery follows the pods of a PortForward. It keeps a few words about each
// and no informer, so users' cache options cannot affect it.
type discovery struct {
	route PortForward
	etcd  *etcdconn.Conn
	stop  context.CancelFunc
	done  chan struct{}

	pods map[string]podFacts // by name; the follower's goroutine owns it
}

type podFacts struct {
	name, node string
	running    bool // and not terminating
	created    int64
}

// discover follows route's pods, unless the run does already. Like
// stopDiscovery, it belongs to the refresh loop.
func (r *run) discover(route PortForward) {
	if r.discovery != nil && r.discovery.route == route {
		return
	}
	r.stopDiscovery()
	core, err := corev1client.NewForConfigAndClient(r.api.Transport().Client(r.options.UserAgent))
	if err != nil {
		r.etcd.SetRouteError(err)
		return
	}
	pods := core.Pods(route.Namespace)
	ctx, stop := context.WithCancel(r.ctx)
	d := &discovery{route: route, etcd: r.etcd, stop: stop, done: make(chan struct{})}
	r.discovery = d
	go func() {
		defer close(d.done)
		r.api.Follow(ctx, apiconn.Follower{
			Sink: d, ListTimeout: r.options.APITimeout, FirstFromMemory: true,
			Source: &toolscache.ListWatch{
				ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
					options.LabelSelector = route.Selector
					return pods.List(ctx, options)
				},
				WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
					options.LabelSelector = route.Selector
					return pods.Watch(ctx, options)
				},
			},
		})
	}()
}

func (r *run) stopDiscovery() {
	if d := r.discovery; d != nil {
		d.stop()
		<-d.done
		r.discovery = nil
	}
}

// The members that are known stay in use until a list says otherwise: held
// tunnels work without the API server.
func (d *discovery) Stale()                   {}
func (d *discovery) Watching(context.Context) {}

func (d *discovery) Failed(err error) {
	if !errors.Is(err, remoteerr.ErrConnection) {
		err = remoteerr.New(remoteerr.Etcd, remoteerr.TunnelFailed,
			fmt.Errorf("listing the pods %q in %s: %w", d.route.Selector, d.route.Namespace, err))
	}
	d.etcd.SetRouteError(err)
}

func (d *discovery) Replace(list runtime.Object) error {
	d.pods = map[string]podFacts{}
	err := meta.EachListItem(list, func(object runtime.Object) error {
		d.note(watch.Event{Type: watch.Added, Object: object})
		return nil
	})
	d.publish()
	return err
}

func (d *discovery) Apply(event watch.Event) {
	if d.note(event) {
		d.publish()
	}
}

// note reports whether the event has changed anything that matters here.
func (d *discovery) note(event watch.Event) bool {
	pod, ok := event.Object.(*corev1.Pod)
	if !ok {
		return false
	}
	before := d.pods[pod.Name]
	if event.Type == watch.Deleted || pod.Spec.NodeName == "" {
		delete(d.pods, pod.Name)
	} else {
		d.pods[pod.Name] = podFacts{
			name: pod.Name, node: pod.Spec.NodeName, created: pod.CreationTimestamp.Unix(),
			running: pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil,
		}
	}
	return d.pods[pod.Name] != before
}

// publish names one pod for each node: a running one if it can, and the newest.
func (d *discovery) publish() {
	best := map[string]podFacts{}
	for _, pod := range d.pods {
		rival, contested := best[pod.node]
		newer := cmp.Or(cmp.Compare(pod.created, rival.created), cmp.Compare(pod.name, rival.name)) > 0
		if !contested || pod.running && !rival.running || pod.running == rival.running && newer {
			best[pod.node] = pod
		}
	}
	var endpoints []etcdconn.Endpoint
	for _, node := range slices.Sorted(maps.Keys(best)) {
		endpoints = append(endpoints, etcdconn.Endpoint{
			Node: node, Pod: types.NamespacedName{Namespace: d.route.Namespace, Name: best[node].name},
			Port: d.route.Port, ServerName: d.route.ServerName,
		})
	}
	d.etcd.SetEndpoints(endpoints)
}

// dialMember opens a socket or a tunnel to an etcd member.
func (r *run) dialMember(ctx context.Context, to etcdconn.Endpoint) (net.Conn, error) {
	if !to.Tunnelled() {
		if dial := *r.directDial.Load(); dial != nil {
			return dial(ctx, "tcp", to.Address)
		}
		return new(net.Dialer).DialContext(ctx, "tcp", to.Address)
	}
	conn, err := r.api.Tunnel(ctx, to.Pod, to.Port)
	if failure, ok := remoteerr.Find(err); ok && failure.Reason == remoteerr.Timeout && r.api.Status().State == keeper.Connected {
		failure.Target = remoteerr.Etcd // The API server takes new connections, so the kubelet is silent.
	}
	return conn, err
}
