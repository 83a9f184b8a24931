package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

func TestShardsHaveTheirOwnElections(t *testing.T) {
	if got := fmt.Sprint([]string{shard("").election(), shard("a").election()}); got != "[operator operator-a]" {
		t.Errorf("got %s", got)
	}
	for name, valid := range map[string]bool{"eu-1": true, "": false, "EU": false, "a,b": false} {
		if _, err := parseShard(name); (err == nil) != valid {
			t.Errorf("%q: got %v", name, err)
		}
	}
}

// assign gives a ControlPlane its shard, and fields of its spec, in one write.
func assign(t *testing.T, c client.Client, key types.NamespacedName, to shard, spec string) {
	t.Helper()
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {%q: %q}}, "spec": {%s}}`, shardLabel, to, spec)
	cp := &ControlPlane{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}
	check(t, c.Patch(t.Context(), cp, client.RawPatch(types.MergePatchType, patch)))
}

func awaitLine(t *testing.T, logs *testutil.Logs, parts ...string) {
	t.Helper()
	testutil.Eventually(t, fmt.Sprintf("the log has %q", parts), func() error {
		if len(logs.Lines(parts...)) == 0 {
			return fmt.Errorf("it has:\n%s", logs)
		}
		return nil
	})
}

// stepsIn returns the actions that an operator has completed.
func stepsIn(logs *testutil.Logs) string {
	var j journal
	for _, line := range logs.Lines(`"done"=true`) {
		j.note(line)
	}
	return strings.Join(slices.Compact(j.steps), " ")
}

// stalling is a provider whose list hangs once a second machine has started.
type stalling struct {
	provider
	stalled atomic.Bool
	resume  chan struct{}
}

func (p *stalling) ListMachines(ctx context.Context) ([]machine, error) {
	if machines, err := p.provider.ListMachines(ctx); err == nil && len(machines) > 1 && !slices.ContainsFunc(machines, func(m machine) bool { return !m.Started }) {
		p.stalled.Store(true)
		<-p.resume
	}
	return p.provider.ListMachines(ctx)
}

// moveInMidRollout moves a cluster that has a learner, while the old shard is in
// the middle of a pass. That pass goes on when the new shard has finished, and so
// finds a machine whose member its report lacks.
func (w *world) moveInMidRollout() {
	t := w.t
	defer w.write()()
	slow := &stalling{provider: w, resume: make(chan struct{})}
	var logsA, logsB testutil.Logs
	run := func(name shard, logs *testutil.Logs, p provider) {
		// At this verbosity controller-runtime logs the end of each pass.
		start(t, w.management, logs.Logger(5), settings{namespace: w.Key.Namespace, shard: name, grace: -1, providerFor: func(types.NamespacedName) provider { return p }})
	}
	run("a", &logsA, slow)
	run("b", &logsB, w)
	resume := sync.OnceFunc(func() { close(slow.resume) })
	defer resume()
	awaitLine(t, &logsB, "Starting workers")

	assign(t, w.client, w.Key, "a", `"replicas": 3, "version": "cp"`)
	testutil.EventuallyEqual(t, "the first shard has started a learner", slow.stalled.Load, true)
	moved := time.Now()
	assign(t, w.client, w.Key, "b", "")
	awaitLine(t, &logsB, `"action"="promote"`)
	t.Logf("the new shard tried its first step within %v", time.Since(moved))
	testutil.Eventually(t, "the rollout is over", func() error {
		cp := &ControlPlane{}
		check(t, w.client.Get(t.Context(), w.Key, cp))
		if len(cp.Status.Members) != 3 || cp.Status.Rollout != "" || !meta.IsStatusConditionTrue(cp.Status.Conditions, kcpadapter.ConditionEtcdClusterHealthy) {
			return fmt.Errorf("the status is %+v after %q", cp.Status, stepsIn(&logsB))
		}
		return nil
	})

	before := stepsIn(&logsA)
	logsA.Reset()
	resume()
	awaitLine(t, &logsA, "Reconcile successful")
	got := strings.Join([]string{before, stepsIn(&logsB), stepsIn(&logsA)}, "|")
	if want := "create add start|promote create add start promote|"; got != want {
		t.Errorf("the steps of the old shard, the new and the old were\n%s, want\n%s", got, want)
	}
	w.checkMembers(Spec{Replicas: 3, Version: "cp"})
}
