package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// passes times health passes: few of Cluster API's, which are slow, or else many.
func (t *trial) passes(ctx context.Context, few, many int) ([]float64, error) {
	if _, slow := t.subject.(*clusterAPI); slow {
		many = few
	}
	return timed(t.samples(many), func() error { return t.pass(ctx, t.key) })
}

// traffic returns how many connections and API requests there have been.
func (t *trial) traffic() (connections, requests float64, err error) {
	sockets, err1 := t.rig.sockets()
	byKind, err2 := t.rig.requests()
	for _, n := range byKind {
		requests += float64(n)
	}
	return float64(sockets.Accepted), requests, errors.Join(err1, err2)
}

// loopback takes the costs of a pass as medians over batches, which leaves out
// what happens once in ten seconds whether or not there are passes: the probes.
func (t *trial) loopback(ctx context.Context) error {
	if _, err := t.passes(ctx, 3, 50); err != nil {
		return err
	}
	runtime.GC()
	samples := map[string][]float64{}
	err := t.profiler.around("loopback", func() error {
		for range 7 {
			connections0, requests0, err0 := t.traffic()
			bytes0, cpu0 := allocated(), cpuSeconds()
			times, err1 := t.passes(ctx, 10, 200)
			cpu, bytes := cpuSeconds(), allocated()
			connections, requests, err2 := t.traffic()
			if err := errors.Join(err0, err1, err2); err != nil {
				return err
			}
			samples["loopback"] = append(samples["loopback"], times...)
			for name, total := range map[string]float64{
				"cpu": cpu - cpu0, "allocation": bytes - bytes0, "connections": connections - connections0, "requests": requests - requests0,
			} {
				samples[name] = append(samples[name], total/float64(len(times)))
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	for name, values := range samples {
		t.figures[name] = median(values)
	}
	return nil
}

func (t *trial) rtt50(ctx context.Context) error {
	return t.distant(ctx, "rtt50", Fault{RTT: 50 * time.Millisecond})
}

func (t *trial) rtt100(ctx context.Context) error {
	return t.distant(ctx, "rtt100", Fault{RTT: 100 * time.Millisecond, Setup: time.Second})
}

func (t *trial) distant(ctx context.Context, name string, link Fault) error {
	link.Index = t.endpoint.Index
	if err := t.rig.set(link); err != nil {
		return err
	}
	return t.profiler.around(name, func() error {
		times, err := t.passes(ctx, 7, 41)
		t.figures[name] = median(times)
		return err
	})
}

// first times the pool on clusters that it has never seen, and Cluster API on
// the one that it is connected to.
func (t *trial) first(ctx context.Context) error {
	link := Fault{RTT: 50 * time.Millisecond, Index: t.endpoint.Index}
	switch t.subject.(type) {
	case *limit:
		return nil
	case *clusterAPI:
		return t.distant(ctx, "first", link)
	}
	keys, err := t.newKeys(ctx, t.samples(9))
	if err := errors.Join(err, t.rig.set(link)); err != nil {
		return err
	}
	t.added = append(t.added, keys...)
	return t.profiler.around("first", func() error {
		times, err := timed(len(keys), func() error {
			key := keys[0]
			keys = keys[1:]
			return t.pass(ctx, key)
		})
		t.figures["first"] = median(times)
		return err
	})
}

// silenced runs do while a node's kubelet is frozen.
func (t *trial) silenced(node int, do func() error) error {
	if err := t.rig.set(Fault{Kubelet: true, Index: node, Freeze: true}); err != nil {
		return err
	}
	return errors.Join(do(), t.rig.set(Fault{Kubelet: true, Index: node}))
}

// silent gives Cluster API its worst case, the member that it asks first. For
// the pool it tries each member, and keeps the worst.
func (t *trial) silent(ctx context.Context) error {
	switch s := t.subject.(type) {
	case *clusterAPI:
		return t.silenced(0, func() error {
			times, err := timed(1, func() error { return s.passFrom(ctx, t.key, t.rig.Nodes[0]) })
			t.figures["silent first"] = median(times)
			return err
		})
	case *pooled:
		return t.profiler.around("silent", func() error { return t.silentPool(ctx, s) })
	}
	return nil
}

func (t *trial) silentPool(ctx context.Context, p *pooled) error {
	var healthy, first, later, slowest []float64
	for i, node := range t.rig.Nodes {
		if err := await(ctx, "a healthy pass", func() error { return p.pass(ctx, t.key) }); err != nil {
			return err
		}
		times, err := t.passes(ctx, 0, 100)
		if err != nil {
			return err
		}
		healthy = append(healthy, times...)
		if err := t.silenced(i, func() (err error) {
			times, err = timed(1+t.samples(100), func() error { return p.passWithout(ctx, t.key, node) })
			return err
		}); err != nil {
			return err
		}
		first, later, slowest = append(first, times[0]), append(later, median(times[1:])), append(slowest, slices.Max(times[1:]))
	}
	t.figures["silent first"], t.figures["silent later"] = slices.Max(first), slices.Max(later)
	t.figures["silent slowest"], t.figures["silent healthy"] = slices.Max(slowest), median(healthy)
	return nil
}

func (t *trial) getter(ctx context.Context) error {
	s, ok := t.subject.(apiSubject)
	if !ok {
		return nil
	}
	get := func() error {
		_, err := s.client(ctx, t.key)
		return err
	}
	if err := t.profiler.around("getter", func() (err error) {
		if t.figures["getter"], err = perCall(t.samples(1_000_000), 1, get); err == nil {
			t.figures["getter 64"], err = perCall(t.samples(1_000_000), 64, get)
		}
		return err
	}); err != nil {
		return err
	}
	if _, ok := s.(*pooled); !ok {
		return nil
	}

	if err := t.rig.set(Fault{Index: t.endpoint.Index, Refuse: true, Cut: true}); err != nil {
		return err
	}
	refused := func() error {
		err := get()
		if failure, ok := remoteerr.Find(err); ok && failure.BreakerOpen {
			return nil
		}
		return errors.Join(errors.New("the breaker did not refuse"), err)
	}
	if err := await(ctx, "the breaker to open", refused); err != nil {
		return err
	}
	return t.profiler.around("refusal", func() (err error) {
		t.figures["refusal"], err = perCall(t.samples(50_000), 1, refused)
		return err
	})
}

// moveLimit is how long a subject gets to follow a move.
const moveLimit = 5 * time.Second

// move leaves the old address working, so that only the Secret tells of the move.
func (t *trial) move(ctx context.Context) error {
	s, ok := t.subject.(apiSubject)
	if !ok {
		return nil
	}
	return t.profiler.around("move", func() error {
		var times []float64
		for range t.samples(7) {
			// Moves are rare: let the last one finish. Six use up the cluster's urgent
			// work, and then a connection is kept for ten times as long as its dial took.
			pause(ctx, time.Second)
			seconds, err := t.moveOnce(ctx, s)
			if err != nil {
				return err
			}
			times = append(times, seconds)
			if math.IsInf(times[0], 1) {
				break
			}
		}
		t.figures["move"] = median(times)
		return nil
	})
}

// moveOnce returns infinity if the subject is at the old address after moveLimit.
func (t *trial) moveOnce(ctx context.Context, s apiSubject) (float64, error) {
	to, err := t.rig.newEndpoint()
	if err != nil {
		return 0, err
	}
	start := time.Now()
	if err := t.rig.management.Update(ctx, kubeconfigSecret(t.key, to)); err != nil {
		return 0, err
	}
	for {
		config, err := s.restConfig(ctx, t.key)
		if err != nil {
			return 0, err
		}
		if config.Host == to.URL {
			break
		}
		if time.Since(start) > moveLimit {
			return math.Inf(1), nil
		}
		if !pause(ctx, time.Millisecond) {
			return 0, ctx.Err()
		}
	}
	live, err := s.liveClient(ctx, t.key)
	if err != nil {
		return 0, err
	}
	if err := live.Get(ctx, types.NamespacedName{Name: t.rig.Nodes[0]}, &corev1.Node{}); err != nil {
		return 0, fmt.Errorf("calling the new address: %w", err)
	}
	return time.Since(start).Seconds(), nil
}
