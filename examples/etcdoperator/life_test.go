package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/goetcdpool/go-etcdpool/pooltest"
)

func TestMain(m *testing.M) {
	ctrl.SetLogger(logr.Discard())
	// In controller-runtime v0.24.1, a controller's queue can leave this goroutine when it shuts down.
	goleak.VerifyTestMain(m, goleak.IgnoreTopFunction("sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue.(*priorityqueue[...]).handleReadyItems.func1.1"))
}

// The stages share one cluster, since each starts where the one before has ended.
func TestAClustersWholeLife(t *testing.T) {
	c, kube, config := setUp(t)
	l := &life{T: t, Cluster: c, kube: kube, writer: startWriter(t, c), watch: startWatch(t, c, kube)}

	t.Log("each pass is made by a new operator, which is also killed just before and just after each of its actions")
	k := &killer{kills: map[string]int{}}
	stop := background(t, func(ctx context.Context) { k.run(ctx, c, config, kube.RESTMapper(), &l.said) })
	l.settle("")
	l.wantPassword()
	l.restartAll()
	pods := l.podUIDs()
	id := l.restoreOn("store-1")
	if !slices.Equal(l.podUIDs(), pods) {
		t.Error("the operator has deleted a pod without consent")
	}
	l.set("clusterID", id)
	l.settle("1")
	l.wantPassword()
	l.wantNoWriteLost()
	stop()
	k.wantCovered(t)

	t.Log("the real program removes a member whose claim is deleted, and so its pool knows the etcd that is then replaced")
	options := ctrl.Options{Metrics: server.Options{BindAddress: "0"}, Logger: funcr.New(func(_, line string) { l.said.add(line) }, funcr.Options{Verbosity: 4})}
	options.Controller.SkipNameValidation = new(true)
	background(t, func(ctx context.Context) {
		if err := run(ctx, config, options, c.Key.Namespace, c.PeerURL); err != nil {
			t.Error(err)
		}
	})
	check(t, kube.Delete(t.Context(), &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: c.Key.Namespace, Name: "store-2"}}))
	l.await("the member is removed", func() error { return l.hasVoters(2) })
	id = l.restoreOn("store-0")
	l.set("clusterID", id)
	l.await("the cluster grows again", func() error { return l.hasVoters(2) })
	l.wantNoWriteLost()
}

// life acts as a cluster's administrator, and judges the operator by the servers.
type life struct {
	*testing.T
	*pooltest.Cluster
	kube   client.Client
	writer *writer
	watch  *watch
	said   transcript
}

func (l *life) restartAll() {
	pods, before := l.podUIDs(), l.writer.progress(l.T)
	l.set("restart", "1")
	l.settle("1")
	if now := l.podUIDs(); slices.ContainsFunc(pods, func(uid types.UID) bool { return slices.Contains(now, uid) }) {
		l.Errorf("the pods were %v, and are %v", pods, now)
	}
	if n := len(l.writer.keys()) - len(before); n < 3 {
		l.Errorf("only %d writes got through during the restarts", n)
	}
}

// restoreOn takes a snapshot, restores it in one pod, and waits until the operator asks for consent. It returns the new
// cluster ID. The writes between the snapshot and the restore are lost, as they must be, and all others have to last.
func (l *life) restoreOn(pod string) string {
	inSnapshot := l.writer.progress(l.T)
	snapshot := l.snapshot()
	_, err := l.Etcd().Put(l.Context(), "too late", "")
	check(l.T, err)
	l.wantNoWriteLost()
	l.watch.except(func() { l.writer.goBack(inSnapshot, func() { l.Restore(snapshot, pod) }) })

	restored, err := l.Etcd().Get(l.Context(), "too late")
	check(l.T, err)
	if restored.Count != 0 {
		l.Error("the restore has not gone back")
	}
	id := strconv.FormatUint(restored.Header.ClusterId, 16)
	l.await("the operator asks for consent", func() error { return l.said.find("set clusterID to " + id) })
	return id
}

func (l *life) set(key, value string) {
	config := &corev1.ConfigMap{}
	config.Namespace, config.Name = l.Key.Namespace, l.Key.Name
	check(l.T, l.kube.Patch(l.Context(), config, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"data": {%q: %q}}`, key, value))))
}

func (l *life) pods() []corev1.Pod {
	var pods corev1.PodList
	check(l.T, l.kube.List(l.Context(), &pods))
	return pods.Items
}

// podUIDs lists the pods that are not being deleted.
func (l *life) podUIDs() (uids []types.UID) {
	for _, pod := range l.pods() {
		if pod.DeletionTimestamp == nil {
			uids = append(uids, pod.UID)
		}
	}
	return uids
}

// settle waits for three voters in pods that have been made for this restart.
func (l *life) settle(restart string) {
	l.Helper()
	l.await("three voters are up to date", func() error {
		current := slices.DeleteFunc(l.pods(), func(pod corev1.Pod) bool {
			ready := len(pod.Status.ContainerStatuses) == 1 && pod.Status.ContainerStatuses[0].Ready
			return !ready || pod.DeletionTimestamp != nil || !strings.HasSuffix(pod.Annotations["revision"], "existing "+restart)
		})
		if len(current) != 3 {
			return fmt.Errorf("%d pods are", len(current))
		}
		return l.hasVoters(3)
	})
}

func (l *life) hasVoters(want int) error {
	urls, err := voters(l.Context(), l.Cluster)
	if err == nil && len(urls) != want {
		return fmt.Errorf("the voters are %v", urls)
	}
	return err
}

func (l *life) snapshot() []byte {
	// A snapshot is one member's copy, and any member may be asked. So first see that each has all that was written.
	l.Heal()
	stream, err := l.Etcd().SnapshotWithVersion(l.Context())
	check(l.T, err)
	defer stream.Snapshot.Close()
	data, err := io.ReadAll(stream.Snapshot)
	check(l.T, err)
	return data
}

func (l *life) wantPassword() {
	l.Helper()
	var secret corev1.Secret
	check(l.T, l.kube.Get(l.Context(), l.Key, &secret))
	stranger, err := clientv3.New(clientv3.Config{Endpoints: l.Etcd().Endpoints(), Logger: zap.NewNop()})
	check(l.T, err)
	defer stranger.Close()
	if _, err := stranger.Get(l.Context(), "key"); !errors.Is(err, rpctypes.ErrUserEmpty) {
		l.Errorf("a read with no password gets %v", err)
	}
	_, err = stranger.Authenticate(l.Context(), "root", string(secret.Data["password"]))
	check(l.T, err)
}

func (l *life) wantNoWriteLost() {
	l.Helper()
	keys := l.writer.progress(l.T)
	reply, err := l.Etcd().Get(l.Context(), "write/", clientv3.WithPrefix())
	check(l.T, err)
	stored := map[string]bool{}
	for _, kv := range reply.Kvs {
		stored[string(kv.Key)] = true
	}
	if missing := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return stored[key] }); len(missing) > 0 {
		l.Errorf("%d of %d acknowledged writes are lost: %v", len(missing), len(keys), missing)
	}
}

func (l *life) await(what string, condition func() error) {
	l.Helper()
	start := time.Now()
	if err := await(l.Context(), condition); err != nil {
		l.Fatalf("waiting until %s: %v; the operator said last:\n%s", what, err, l.said.tail())
	}
	l.Logf("%s after %v", what, time.Since(start).Round(time.Second))
}

// await polls until a condition holds, and after three minutes returns its last error.
func await(ctx context.Context, condition func() error) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	for {
		if err := condition(); err == nil || !pause(ctx, 200*time.Millisecond) {
			return err
		}
	}
}

// pause reports whether the time has passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// background runs a function until it is stopped, or the test ends.
func background(t *testing.T, do func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { do(ctx) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

// transcript holds what an operator has logged or returned.
type transcript struct {
	mu    sync.Mutex
	lines []string
}

func (s *transcript) add(line string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lines = append(s.lines, line)
}

func (s *transcript) find(text string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.ContainsFunc(s.lines, func(line string) bool { return strings.Contains(line, text) }) {
		return fmt.Errorf("it has not said %q", text)
	}
	return nil
}

func (s *transcript) tail() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(s.lines[max(0, len(s.lines)-10):], "\n")
}
