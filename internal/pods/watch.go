// Package pods finds a cluster's etcd members by following their pods. It keeps a few facts about each pod and uses no
// informer, so users' selectors and transforms cannot affect it.
package pods

import (
	"context"
	"errors"
	"fmt"
	"math"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/goetcdpool/go-etcdpool/internal/apiclient"
	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// sink is the [apiclient.Sink] for etcd's pods. It keeps the podFacts of each pod, and sends the cluster the endpoints
// that result. Only its follower uses it, so it needs no lock.
type sink struct {
	cluster *cluster.Cluster
	job     state.WatchPods
	byName  map[string]podFacts
	sets    etcdSets
	// failing is set when a failure is logged, and cleared by the next list, so that a run of failures is logged once.
	failing bool
}

// bytesPerMember, times the greatest number of members allowed, is the limit on the size of the list of pods. It is
// about ten times the size of kubeadm's etcd pod.
const bytesPerMember = 128 << 10

// Watch follows the pods that job names until ctx ends. It sends the cluster the endpoints that the pods give, and any
// failure to list or watch them.
func Watch(ctx context.Context, c *cluster.Cluster, api *apiclient.Client, job state.WatchPods, maxMembers int) {
	known := &sink{cluster: c, job: job}
	core, err := corev1client.NewForConfigAndClient(api.Own())
	if err != nil {
		known.Publish(apiclient.Currency{Err: err})
		return
	}
	client := core.Pods(job.Route.Namespace)
	api.Follow(ctx, apiclient.Follower{
		Name: "etcd's pods", Sink: known, FirstFromMemory: true, ListsAfterRotation: true,
		MaxList: apiclient.Limit{Bytes: min(maxMembers, math.MaxInt/bytesPerMember) * bytesPerMember, Option: "Limits.Members"},
		Source: &toolscache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				if l := c.Snapshot().APILink(); l != nil && options.ResourceVersion == "0" {
					if list := l.Conn.PodsAhead(ctx, job.Route); list != nil {
						return list, nil
					}
				}
				options.LabelSelector = job.Route.Selector
				return client.List(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.LabelSelector = job.Route.Selector
				return client.Watch(ctx, options)
			},
		},
	})
}

// Flush has nothing to wait for.
func (p *sink) Flush() error { return nil }

// Publish reports failures, and ignores proofs. The known members stay in use until a list says otherwise, because open
// tunnels work without the API server.
func (p *sink) Publish(currency apiclient.Currency) {
	err := currency.Err
	if err == nil {
		return
	}
	if !errors.Is(err, remoteerr.ErrConnection) {
		err = remoteerr.New(remoteerr.Etcd, remoteerr.TunnelFailed,
			fmt.Errorf("listing the pods %q in %s: %w", p.job.Route.Selector, p.job.Route.Namespace, err))
	}
	p.cluster.Send(state.PodsFailed{ID: p.job.ID, Err: err})
	if p.byName != nil && !p.failing { // Before the first list, the cluster reports the error itself.
		p.failing = true
		p.cluster.Log().Info("Keeping the etcd members that are known, since their pods cannot be listed", "err", err)
	}
}

func (p *sink) Replace(list runtime.Object) error {
	before := p.byName
	p.byName, p.failing = map[string]podFacts{}, false
	err := meta.EachListItem(list, func(object runtime.Object) error {
		p.note(watch.Event{Type: watch.Added, Object: object})
		return nil
	})
	var advanced []string
	for name, facts := range p.byName {
		if was, known := before[name]; known && facts.advancedFrom(was) {
			advanced = append(advanced, name)
		}
	}
	p.publish(advanced...)
	return err
}

func (p *sink) Apply(event watch.Event) {
	switch before, now := p.note(event); {
	case now.advancedFrom(before):
		p.publish(now.name)
	case now != before:
		p.publish()
	}
}

// note records an event, and returns the facts of its pod before and after. They are zero for a pod that does not count.
func (p *sink) note(event watch.Event) (before, now podFacts) {
	pod, ok := event.Object.(*corev1.Pod)
	if !ok {
		return before, now
	}
	before = p.byName[pod.Name]
	facts, usable := factsOf(pod)
	if p.job.Route.ByPod {
		facts = facts.asMember(pod, p.job.Route.Port)
	}
	if usable && event.Type != watch.Deleted {
		p.byName[pod.Name] = facts
	} else {
		delete(p.byName, pod.Name)
	}
	return before, p.byName[pod.Name]
}

func (p *sink) publish(advanced ...string) {
	listed := state.PodsListed{ID: p.job.ID, Advanced: advanced}
	if p.job.Route.ByPod {
		p.sets = p.sets.after(p.byName)
		listed.Endpoints = chooseByPod(p.byName, p.sets, p.job.Route)
	} else {
		listed.Endpoints = choose(p.byName, p.job.Route)
	}
	p.cluster.Send(listed)
}
