package pooltest_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// complaints passes on the errors with which the stand-in kubelet fails its test.
type complaints struct {
	testing.TB
	messages chan string
}

func (c complaints) Errorf(format string, args ...any) { c.messages <- fmt.Sprintf(format, args...) }

func TestPodsRunMembersWhoseDataLastsAsLongAsItsVolume(t *testing.T) {
	t.Parallel()
	ctx, tb := t.Context(), complaints{t, make(chan string, 16)}
	c := pooltest.New(tb, pooltest.Options{Pods: true, PlainHTTP: true, Key: client.ObjectKey{Namespace: "store", Name: "test"}})
	kube := testutil.Must(client.New(c.RESTConfig(), client.Options{}))
	meta := metav1.ObjectMeta{Namespace: "store", Name: "solo"}
	newPod := func(dataDir string, flags ...string) *corev1.Pod {
		return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
			Containers: []corev1.Container{{
				Name: "db", Image: "etcd", VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}, Args: flags,
				Command: []string{"/bin/etcd", "--data-dir=" + dataDir, "--initial-advertise-peer-urls=" + c.PeerURL("solo")},
			}},
			Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "solo"}}}},
		}}
	}
	newClaim := func() *corev1.PersistentVolumeClaim {
		return &corev1.PersistentVolumeClaim{ObjectMeta: meta, Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
		}}
	}
	remove := func(object client.Object) {
		testutil.NoError(t, kube.Delete(ctx, object))
		testutil.EventuallyEqual(t, "it is gone", func() bool { return kube.Get(ctx, client.ObjectKeyFromObject(object), object) != nil }, true)
	}
	// writes runs a pod, and returns how often the key has been written, this time included.
	writes := func(pod *corev1.Pod) int64 {
		testutil.NoError(t, kube.Create(ctx, pod))
		testutil.Must(c.Etcd().Get(ctx, "key"))
		testutil.Must(c.Etcd().Put(ctx, "key", "value"))
		return testutil.Must(c.Etcd().Get(ctx, "key")).Kvs[0].Version
	}

	testutil.NoError(t, kube.Create(ctx, newClaim()))
	for i, tc := range []struct {
		dataDir string
		want    int64
	}{{"/data/etcd", 1}, {"/data/etcd", 2}, {"/database", 1}, {"/database", 1}, {"/data/etcd", 3}} {
		pod := newPod(tc.dataDir)
		if got := writes(pod); got != tc.want {
			t.Errorf("pod %d has seen %d writes, want %d", i, got, tc.want)
		}
		remove(pod)
	}
	remove(newClaim())
	testutil.NoError(t, kube.Create(ctx, newClaim()))
	pod := newPod("/data/etcd")
	if got := writes(pod); got != 1 {
		t.Errorf("a new claim has seen %d writes", got)
	}

	t.Log("the pool and the switches know the member by its pod")
	testutil.Eventually(t, "the pool finds the pod", func() error {
		_, err := c.Pool.EtcdMember(ctx, c.Key, "solo")
		return err
	})
	c.StopMember("solo")
	testutil.EventuallyEqual(t, "the pod is not ready", func() bool {
		return kube.Get(ctx, client.ObjectKeyFromObject(pod), pod) == nil && len(pod.Status.ContainerStatuses) == 1 && !pod.Status.ContainerStatuses[0].Ready
	}, true)
	c.Heal()
	put(t, c, "solo", "key")
	if err := c.DeleteMachine(ctx, "solo"); err == nil || len(tb.messages) > 0 {
		t.Errorf("DeleteMachine says %v, and the kubelet has %d complaints", err, len(tb.messages))
	}
	remove(pod)

	for flag, says := range map[string]string{
		"--cert-file=tls.crt":                            "--cert-file is not supported",
		"--name=$(POD)":                                  "with no variable",
		"--listen-client-urls=https://0.0.0.0:2379":      "must be plain HTTP",
		"--initial-advertise-peer-urls=http://solo:2380": "Cluster.PeerURL",
	} {
		pod := newPod("/data/etcd", flag)
		testutil.NoError(t, kube.Create(ctx, pod))
		testutil.EventuallyEqual(t, "the kubelet complains", func() int { return len(tb.messages) }, 1)
		if got := <-tb.messages; !strings.Contains(got, says) {
			t.Errorf("%s: got %q", flag, got)
		}
		remove(pod)
	}
}
