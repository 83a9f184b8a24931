package pooltest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// This file stands in for the scheduler, the kubelets and the protection of claims, for Options.Pods. Each pod's name
// has a machine, which outlasts the pod.

const (
	syncInterval = 100 * time.Millisecond
	// terminationLag is how long a member runs on after its pod's deletion. An operator must not count on it meanwhile.
	terminationLag  = 300 * time.Millisecond
	claimProtection = "kubernetes.io/pvc-protection"
)

var errPodsOnly = errors.New("with Options.Pods, members come and go with their pods")

// podRun is a pod that the stand-in kubelet has taken on. It is guarded by Cluster.busy.
type podRun struct {
	uid     types.UID
	spec    podSpec
	starts  int32
	failure error     // of the latest start
	deleted time.Time // when the deletion was first seen
}

// PeerURL returns the peer URL for the member in the pod of this name, which need not exist yet. It needs Options.Pods.
// Cluster DNS does not exist in a test, so the code under test must use this URL in place of its own. Any goroutine may
// call it.
func (c *Cluster) PeerURL(pod string) string {
	m := c.find(pod)
	var err error
	if !c.options.Pods {
		err = errors.New("it needs Options.Pods; for a machine's, see Machines")
	} else if m == nil {
		defer c.beginSwitch()()
		m, err = c.machineOfPod(pod)
	}
	if err != nil {
		c.t.Errorf("pooltest: PeerURL of %q: %v", pod, err)
		return ""
	}
	return m.member.PeerURL()
}

func (c *Cluster) machineOfPod(name string) (*machine, error) {
	if m := c.find(name); m != nil {
		return m, nil
	}
	m, err := c.prepare(name)
	if err != nil {
		return nil, err
	}
	m.node.Name = "node-of-" + name
	m.node.Kubelet.Route(name, testutil.EtcdPort, m.member.Relay.Addr())
	return m, nil
}

// kubelet runs the pods of one cluster.
type kubelet struct {
	*Cluster
	pods    typedcorev1.PodInterface
	claims  typedcorev1.PersistentVolumeClaimInterface
	refused map[types.UID]bool
}

// startKubelet runs the stand-in until the test ends.
func (c *Cluster) startKubelet() {
	c.t.Helper()
	core := c.kube.API.Client.CoreV1()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	c.t.Cleanup(func() { cancel(); running.Wait() })
	_, err := core.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.Key.Namespace}}, metav1.CreateOptions{})
	testutil.NoError(c.t, client.IgnoreAlreadyExists(err))
	k := &kubelet{Cluster: c, pods: core.Pods(c.Key.Namespace), claims: core.PersistentVolumeClaims(c.Key.Namespace), refused: map[types.UID]bool{}}
	running.Go(func() { wait.UntilWithContext(ctx, k.sync, syncInterval) })
}

// sync makes one pass. Requests fail when the code under test changes an object meanwhile, and the next pass repeats them.
func (k *kubelet) sync(ctx context.Context) {
	select {
	case k.busy <- struct{}{}:
		defer func() { <-k.busy }()
	case <-ctx.Done():
		return
	}
	claims, err := k.claims.List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	pods, err := k.pods.List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	for _, m := range k.machines {
		if m.pod != nil && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.UID == m.pod.uid }) {
			m.endPod()
		}
	}
	for _, pod := range pods.Items {
		if etcdContainer(&pod) != nil && !k.refused[pod.UID] {
			_ = k.syncPod(ctx, &pod, claims.Items)
		}
	}
	for _, claim := range claims.Items {
		if claim.DeletionTimestamp != nil && slices.Contains(claim.Finalizers, claimProtection) && !isInUse(claim.Name, pods.Items) {
			claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(name string) bool { return name == claimProtection })
			_, _ = k.claims.Update(ctx, &claim, metav1.UpdateOptions{})
		}
	}
}

func isInUse(claim string, pods []corev1.Pod) bool {
	return slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
		return pod.Spec.NodeName != "" && slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim
		})
	})
}

func (k *kubelet) syncPod(ctx context.Context, pod *corev1.Pod, claims []corev1.PersistentVolumeClaim) error {
	m, err := k.machineOfPod(pod.Name)
	switch {
	case err != nil:
		return k.refuse(pod, err)
	case m.dead:
		return nil
	case pod.DeletionTimestamp != nil:
		return k.terminate(ctx, m, pod)
	case m.pod == nil:
		return k.schedule(ctx, m, pod, claims)
	}
	if !m.member.Running() && !m.stopped {
		m.startContainer()
	}
	return k.report(ctx, m, pod)
}

// refuse fails the test, once for each pod.
func (k *kubelet) refuse(pod *corev1.Pod, cause error) error {
	k.refused[pod.UID] = true
	k.t.Errorf("pooltest: the stand-in kubelet cannot run the pod %s: %v", pod.Name, cause)
	return cause
}

// schedule binds a pod to its machine's node, once its claim exists.
func (k *kubelet) schedule(ctx context.Context, m *machine, pod *corev1.Pod, claims []corev1.PersistentVolumeClaim) error {
	spec, err := readPod(pod, m.member.PeerURL())
	if err != nil {
		return k.refuse(pod, err)
	}
	if pod.Spec.NodeName != "" && pod.Spec.NodeName != m.node.Name {
		return k.refuse(pod, fmt.Errorf("there is no node %s: leave the pod's nodeName empty", pod.Spec.NodeName))
	}
	volume := string(pod.UID)
	if spec.claim != "" {
		i := slices.IndexFunc(claims, func(c corev1.PersistentVolumeClaim) bool { return c.Name == spec.claim && c.DeletionTimestamp == nil })
		if i < 0 {
			return nil
		}
		volume = string(claims[i].UID) + spec.dir
	}
	if err := client.IgnoreAlreadyExists(m.node.Register(ctx)); err != nil {
		return err
	}
	if pod.Spec.NodeName == "" {
		binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, UID: pod.UID}, Target: corev1.ObjectReference{Kind: "Node", Name: m.node.Name}}
		if err := k.pods.Bind(ctx, binding, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	m.member.SetVolume(volume)
	m.pod = &podRun{uid: pod.UID, spec: spec}
	k.change(func() { m.started = true })
	delete(k.removed, m)
	return nil
}

func (k *kubelet) terminate(ctx context.Context, m *machine, pod *corev1.Pod) error {
	if m.pod != nil {
		if m.pod.deleted.IsZero() {
			m.pod.deleted = time.Now()
		}
		if time.Since(m.pod.deleted) < terminationLag {
			return nil
		}
		m.endPod()
	}
	return k.pods.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64), Preconditions: &metav1.Preconditions{UID: &pod.UID}})
}

// report writes the pod's status if it has changed. No probe is run: a pod is ready while its member runs.
func (k *kubelet) report(ctx context.Context, m *machine, pod *corev1.Pod) error {
	status := corev1.ContainerStatus{Name: m.pod.spec.container, Ready: m.member.Running(), RestartCount: max(m.pod.starts-1, 0)}
	if old := pod.Status.ContainerStatuses; len(old) == 1 && old[0].Ready == status.Ready && old[0].RestartCount == status.RestartCount {
		return nil
	}
	ready := corev1.ConditionFalse
	if status.Ready {
		ready, status.State.Running = corev1.ConditionTrue, &corev1.ContainerStateRunning{StartedAt: metav1.Now()}
	} else {
		status.State.Waiting = &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}
		if m.pod.failure != nil {
			status.State.Waiting.Message = m.pod.failure.Error()
		}
	}
	pod.Status.Phase, pod.Status.ContainerStatuses = corev1.PodRunning, []corev1.ContainerStatus{status}
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}
	_, err := k.pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	return err
}

// startContainer starts the stopped member of a machine that has a pod. If etcd refuses, the kubelet tries again.
func (m *machine) startContainer() {
	if m.pod.failure = m.member.Run(m.pod.spec.flags); m.pod.failure == nil {
		m.pod.starts++
	}
}

func (m *machine) endPod() {
	m.member.Stop()
	m.pod, m.stopped = nil, false
}
