package main

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"

	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// world is a workload cluster with its ControlPlane in a management cluster. It
// is also the cluster's provider.
type world struct {
	*pooltest.Cluster
	t          *testing.T
	management *rest.Config
	client     client.Client
}

func newWorld(t *testing.T, management *rest.Config, options pooltest.Options) *world {
	options.Key = types.NamespacedName{Namespace: strings.TrimPrefix(t.Name(), "TestRollouts/"), Name: "c1"}
	w := &world{Cluster: pooltest.New(t, options), t: t, management: management}
	w.Publish(management)
	scheme, err := newScheme()
	check(t, err)
	w.client, err = client.New(management, client.Options{Scheme: scheme})
	check(t, err)
	check(t, w.client.Create(t.Context(), &ControlPlane{ObjectMeta: metav1.ObjectMeta{Namespace: w.Key.Namespace, Name: w.Key.Name}}))
	return w
}

func (w *world) ListMachines(context.Context) (machines []machine, _ error) {
	for _, m := range w.Machines() {
		machines = append(machines, machine(m))
	}
	return machines, nil
}

// Each story is told twice: with one operator for each change, and with one that
// is killed after every step. The last has two shards.
func TestRollouts(t *testing.T) {
	t.Parallel()
	const join, leave = "create add start promote ", "remove delete "
	type expect func(spec Spec, steps string)
	management := pooltest.NewManagement(t, "config/crd.yaml")
	for _, tc := range []struct {
		name    string
		cluster pooltest.Options
		story   func(*world, expect)
	}{
		{"replace", pooltest.Options{Members: 3, APIServer: true}, func(w *world, expect expect) {
			expect(Spec{Replicas: 3, Version: versionOf(w.Nodes()[0]) + "1"}, strings.Repeat(join+leave, 3))
		}},
		{"scale", pooltest.Options{Members: 1, Stacked: true}, func(_ *world, expect expect) {
			expect(Spec{Replicas: 3, Version: "cp"}, join+join)
			expect(Spec{Replicas: 1, Version: "cp"}, leave+leave)
		}},
		{"repair", pooltest.Options{Members: 3, APIServer: true}, func(w *world, expect expect) {
			dead := w.Leader()
			w.Crash(dead)
			w.deletePodAndNode(dead)
			expect(Spec{Replicas: 3, Version: "cp"}, leave+join)

			check(w.t, w.DeleteMachine(w.t.Context(), w.Nodes()[0]))
			expect(Spec{Replicas: 3, Version: "cp"}, "drop "+join)
		}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, management, tc.cluster)
			defer w.write()()
			for _, killing := range []bool{false, true} {
				tc.story(w, func(spec Spec, want string) {
					if got := w.reach(spec, killing); got != strings.TrimSpace(want) {
						t.Errorf("killing %t, towards %+v, the steps were\n%s, want\n%s", killing, spec, got, want)
					}
					w.checkMembers(spec)
				})
			}
		})
	}
	t.Run("move", func(t *testing.T) {
		t.Parallel()
		newWorld(t, management, pooltest.Options{Members: 1, APIServer: true}).moveInMidRollout()
	})
}

// reach runs operators until the cluster is as spec asks, and returns their steps.
func (w *world) reach(spec Spec, killing bool) string {
	cp := &ControlPlane{}
	check(w.t, w.client.Get(w.t.Context(), w.Key, cp))
	cp.Spec = spec
	check(w.t, w.client.Update(w.t.Context(), cp))
	cp.Status.Rollout = "not looked at yet"
	check(w.t, w.client.Status().Update(w.t.Context(), cp))

	ctx, stop := context.WithTimeout(w.t.Context(), 4*time.Minute)
	var operators sync.WaitGroup
	var j journal
	began := time.Now()
	operators.Go(func() {
		for ctx.Err() == nil {
			if err := w.operate(ctx, &j, killing); err != nil {
				w.t.Errorf("the operator: %v", err)
				stop()
			}
		}
	})
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		cp = &ControlPlane{}
		err := w.client.Get(ctx, w.Key, cp)
		healthy := meta.IsStatusConditionTrue(cp.Status.Conditions, kcpadapter.ConditionEtcdClusterHealthy)
		return healthy && cp.Status.Rollout == "", err
	})
	stop()
	operators.Wait()
	j.mu.Lock() // A stopped manager may still log.
	defer j.mu.Unlock()
	if err != nil {
		w.t.Fatalf("towards %+v: %v; the log:\n%s", spec, err, strings.Join(j.lines, "\n"))
	}
	w.t.Logf("reached %+v in %v, with %d kills", spec, time.Since(began).Round(time.Second), j.kills)
	if killing && j.kills == 0 {
		w.t.Error("the operator was never killed")
	}
	return strings.Join(slices.Compact(j.steps), " ")
}

// journal is what the operators have logged.
type journal struct {
	mu           sync.Mutex
	lines, steps []string
	kills        int
}

// note records a line, and reports whether it tells of a step that was completed.
func (j *journal) note(line string) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, time.Now().Format(time.StampMilli)+" "+line)
	if _, rest, found := strings.Cut(line, `"action"="`); found {
		action, _, _ := strings.Cut(rest, `"`)
		j.steps = append(j.steps, action)
	}
	return strings.Contains(line, `"done"=true`)
}

// operate runs one operator. If it is killed, its only worker ends in the middle of
// a pass, before the status is written. Its lease is given up, to save the wait.
func (w *world) operate(ctx context.Context, j *journal, killing bool) error {
	ctx, kill := context.WithCancel(ctx)
	defer kill()
	logger := funcr.New(func(_, line string) {
		if stepped := j.note(line); stepped && killing {
			j.kills++
			kill()
			runtime.Goexit()
		}
	}, funcr.Options{})
	options := ctrl.Options{Logger: logger, Controller: config.Controller{SkipNameValidation: new(true)}}
	return run(ctx, w.management, options, settings{
		namespace: w.Key.Namespace, grace: -1, providerFor: func(types.NamespacedName) provider { return w },
	})
}

// checkMembers looks at etcd and the machines past the operator and its pool.
func (w *world) checkMembers(spec Spec) {
	list, err := w.Etcd().MemberList(w.t.Context())
	check(w.t, err)
	var voters []string
	for _, m := range list.Members {
		if m.IsLearner || versionOf(m.Name) != spec.Version {
			w.t.Errorf("towards %+v, this member is left: %v", spec, m)
		}
		voters = append(voters, m.Name)
	}
	if slices.Sort(voters); len(voters) != spec.Replicas || !slices.Equal(voters, w.Nodes()) {
		w.t.Errorf("towards %+v, the members are %v and the machines %v", spec, voters, w.Nodes())
	}
}

// write puts new keys until finish is called, which checks that each put that
// succeeded is still there.
func (w *world) write() (finish func()) {
	etcd, err := w.Pool.Etcd(w.t.Context(), w.Key)
	check(w.t, err)
	var written []string
	tried := 0
	put := func(ctx context.Context) (bool, error) {
		tried++
		key := fmt.Sprintf("/writer/%d", tried)
		_, err := etcd.Put(ctx, key, "")
		if err == nil {
			written = append(written, key)
		}
		return err == nil, nil
	}
	ctx, stop := context.WithCancel(w.t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) { _, _ = put(ctx) }, 100*time.Millisecond)
	})
	return func() {
		stop()
		writer.Wait()
		// The same client must work on the machines that there are now.
		check(w.t, wait.PollUntilContextTimeout(w.t.Context(), 100*time.Millisecond, time.Minute, true, put))
		stored, err := w.Etcd().Get(w.t.Context(), "/writer/", clientv3.WithPrefix())
		check(w.t, err)
		lost := sets.New(written...)
		for _, kv := range stored.Kvs {
			lost.Delete(string(kv.Key))
		}
		w.t.Logf("%d of %d puts succeeded", len(written), tried)
		if len(lost) > 0 || len(written) < tried/10 {
			w.t.Errorf("%d of %d puts succeeded, and these are lost: %v", len(written), tried, sets.List(lost))
		}
	}
}

// deletePodAndNode does what a cloud's controllers do for a machine that is gone.
func (w *world) deletePodAndNode(node string) {
	remote, err := client.New(w.RESTConfig(), client.Options{})
	check(w.t, err)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: "etcd-" + node}}
	check(w.t, remote.Delete(w.t.Context(), pod, client.GracePeriodSeconds(0)))
	check(w.t, remote.Delete(w.t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}))
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
