package etcdpool_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// labelledPod is a running pod with etcd's label, in which nothing listens.
type labelledPod struct {
	name, controller string
	container        corev1.Container
}

func runningImage(name, image string, command ...string) corev1.Container {
	return corev1.Container{Name: name, Image: image, Command: command}
}

// addLabelledPod returns the pod's name. Of pods that are created in the same
// second, the one with the later name counts as newer.
func (f *fixture) addLabelledPod(node string, p labelledPod) string {
	f.t.Helper()
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: p.name + "-" + f.ID, Labels: map[string]string{"component": "etcd", testutil.ClusterLabel: f.ID}},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{p.container}},
	}
	if p.controller != "" {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: p.controller, Name: "owner", UID: "owner", Controller: new(true)}}
	}
	pods := f.API.Client.CoreV1().Pods(metav1.NamespaceSystem)
	pod = testutil.Must(pods.Create(f.t.Context(), pod, metav1.CreateOptions{}))
	pod.Status.Phase = corev1.PodRunning
	testutil.Must(pods.UpdateStatus(f.t.Context(), pod, metav1.UpdateOptions{}))
	return pod.Name
}

func TestTheMembersOwnPodIsUsed(t *testing.T) {
	t.Parallel()
	etcd, shell := runningImage("etcd", "etcd"), runningImage("shell", "busybox")
	proxy := &labelledPod{"etcd-proxy-a", "DaemonSet", runningImage("etcd-proxy", "alpine/socat")}
	for name, tc := range map[string]struct {
		own   *labelledPod // nil for the static pod
		other labelledPod
	}{
		"static, beside a backup job":       {nil, labelledPod{"nightly", "Job", etcd}},
		"static, beside a shell":            {nil, labelledPod{"shell", "", shell}},
		"static, beside a look-alike":       {nil, labelledPod{"events", "DaemonSet", etcd}},
		"a proxy, beside a job":             {proxy, labelledPod{"nightly", "Job", etcd}},
		"a proxy, beside a copy of it":      {proxy, labelledPod{"etcd-proxy-debug", "", proxy.container}},
		"a StatefulSet's, beside an agent":  {&labelledPod{"db-0", "StatefulSet", etcd}, labelledPod{"metrics", "DaemonSet", shell}},
		"a bare one, beside an agent":       {&labelledPod{"db", "", etcd}, labelledPod{"metrics", "DaemonSet", shell}},
		"a bare one, beside etcd's own CLI": {&labelledPod{"db", "", etcd}, labelledPod{"defrag", "", runningImage("etcd", "etcd", "/bin/etcdctl")}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1))
			node := f.Node(0)
			if tc.own != nil {
				testutil.NoError(t, node.DeletePod(t.Context(), node.Pod))
				node.Kubelet.Route(f.addLabelledPod(node.Name, *tc.own), testutil.EtcdPort, node.Member.Relay.Addr())
			}
			f.addLabelledPod(node.Name, tc.other)
			testutil.NoError(t, readEtcd(t.Context(), f.member(0)))
		})
	}
}

func TestBystandersMakeNoNodeAndNoVerdict(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(2))
	etcd, node := runningImage("etcd", "etcd"), f.Node(0)
	for worker, pod := range map[string]labelledPod{"worker-1": {"nightly", "Job", etcd}, "worker-2": {"shell", "", runningImage("shell", "busybox")}} {
		name := f.addLabelledPod(worker, pod)
		defer func() { testutil.NoError(t, node.DeletePod(t.Context(), name)) }()
	}
	f.addLabelledPod(node.Name, labelledPod{"look-alike", "", etcd})
	if nodes := testutil.Must(f.pool.EtcdNodes(t.Context(), f.Key)); !slices.Equal(nodes, []string{node.Name, f.Node(1).Name}) {
		t.Fatalf("the nodes are %v", nodes)
	}

	member := f.member(0)
	testutil.NoError(t, node.DeletePod(t.Context(), node.Pod))
	testutil.Eventually(t, "the look-alike is tried", func() error {
		node.Kubelet.Relay.Cut()
		return hasReason(readEtcd(t.Context(), member), remoteerr.TunnelFailed, "look-alike")
	})
	testutil.NoError(t, node.CreatePod(t.Context(), node.Pod, map[string]string{"component": "etcd"}))
	testutil.Eventually(t, "the new static pod is followed", func() error { return readEtcd(t.Context(), member) })
}

func TestOnlyEtcdsOwnPodCanRefuseForIt(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		pod  labelledPod
		want remoteerr.Reason
	}{
		"k3s's proxy":        {labelledPod{"etcd-proxy-a", "DaemonSet", runningImage("etcd-proxy", "alpine/socat")}, remoteerr.TunnelFailed},
		"socat, called etcd": {labelledPod{"relay", "DaemonSet", runningImage("etcd", "registry.test:5000/socat:1.8")}, remoteerr.TunnelFailed},
		"etcd's gateway":     {labelledPod{"front", "", runningImage("etcd", "etcd", "etcd", "gateway", "start")}, remoteerr.TunnelFailed},
		"anything else":      {labelledPod{"front", "", runningImage("envoy", "envoy")}, remoteerr.TunnelFailed},
		"etcd by its name":   {labelledPod{"db-0", "StatefulSet", runningImage("etcd", "custom", "/start.sh")}, remoteerr.Refused},
		"etcd by its image":  {labelledPod{"db-0", "DaemonSet", runningImage("main", "registry.test/etcd@sha256:0")}, remoteerr.Refused},
		"etcd by command":    {labelledPod{"db-0", "", runningImage("main", "custom", "/usr/bin/etcd")}, remoteerr.Refused},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, members(1))
			node := f.Node(0)
			testutil.NoError(t, node.DeletePod(t.Context(), node.Pod))
			f.addLabelledPod(node.Name, tc.pod)
			failure := wantReason(t, errOf(f.pool.EtcdMember(t.Context(), f.Key, node.Name)), tc.want, "connection refused")
			wantEqual(t, "the target", failure.Target, remoteerr.Etcd)
		})
	}
}

func TestTheQuorumStandsWhileProxyPodsRefuse(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, members(3))
	pool := newPool(t, testutil.NewSecretStore(c.Secrets()...), new(testutil.Logs).Logger(0), func(o *etcdpool.Options) {
		o.Profile.Route = etcdpool.PortForward{Selector: "app=etcd-proxy," + c.NodeSelector()}
	})
	addProxyPod(t, c.Node(0))
	for _, node := range c.Nodes()[1:] {
		node.Kubelet.Route(addProxyPod(t, node), testutil.EtcdPort, testutil.ClosedAddr(t))
	}
	report := testutil.Must(etcdadmin.New(pool).Inspect(t.Context(), c.Key))
	wantEqual(t, "the quorum", report.Quorum, true)
	for i, want := range []etcdadmin.Health{etcdadmin.Healthy, etcdadmin.Unknown, etcdadmin.Unknown} {
		wantEqual(t, "the health of "+report.Members[i].Name, report.Members[i].Health, want)
	}
}

func TestAKubeletThatRejectsTheAPIServerIsNamed(t *testing.T) {
	t.Parallel()
	for name, front := range map[string]bool{"directly": false, "behind a gateway": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster := members(1)
			cluster.Front = front
			f := newFixture(t, cluster)
			f.Node(0).Kubelet.RejectAPIServer(true)
			failure := wantReason(t, errOf(f.pool.EtcdMember(t.Context(), f.Key, f.Node(0).Name)), remoteerr.TunnelFailed, "kubelet", f.Node(0).Name)
			wantEqual(t, "the target", failure.Target, remoteerr.Etcd)
			wantReason(t, errOf(f.pool.DialPod(t.Context(), f.Key, f.pod(0), testutil.EtcdPort)), remoteerr.TunnelFailed, "kubelet")
			wantEqual(t, "the cluster's state", f.status().State, etcdpool.StateConnected)

			f.Node(0).Kubelet.RejectAPIServer(false)
			f.awaitMemberState(0, etcdpool.StateConnected)
		})
	}
}

func TestARefusalSaysNothingOfAnEtcdThatDoesNotListenOnLoopback(t *testing.T) {
	t.Parallel()
	listening := func(urls string) corev1.Container {
		return runningImage("etcd", "etcd", "etcd", "--listen-client-urls="+urls)
	}
	for name, tc := range map[string]struct {
		container corev1.Container
		want      etcdadmin.Health
	}{
		"as a file tells it, and ready": {runningImage("etcd", "etcd", "etcd", "--config-file=etcd.yaml"), etcdadmin.Unknown},
		"on loopback too":               {listening("https://192.0.2.3:2379,https://127.0.0.1:2379"), etcdadmin.Unhealthy},
		"on every address":              {listening("https://[::]:2379"), etcdadmin.Unhealthy},
		"on its own alone":              {listening("https://192.0.2.3:2379"), etcdadmin.Unknown},
		"on another port":               {listening("https://127.0.0.1:12379"), etcdadmin.Unknown},
		"as a script tells it":          {runningImage("etcd", "etcd", "sh", "-c", `exec etcd --listen-client-urls "https://${POD_IP}:2379"`), etcdadmin.Unknown},
		"as a variable tells it": {
			corev1.Container{Name: "etcd", Image: "etcd", Env: []corev1.EnvVar{{Name: "ETCD_LISTEN_CLIENT_URLS", Value: "https://$(POD_IP):2379"}}}, etcdadmin.Unknown,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testutil.NewTestCluster(t, testutil.ClusterOptions{})
			f := &fixture{Cluster: c, t: t}
			testutil.NoError(t, c.Node(0).DeletePod(t.Context(), c.Node(0).Pod))
			pods := c.API.Client.CoreV1().Pods(metav1.NamespaceSystem)
			pod := testutil.Must(pods.Get(t.Context(), f.addLabelledPod(c.Node(0).Name, labelledPod{"db", "StatefulSet", tc.container}), metav1.GetOptions{}))
			pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "etcd", Ready: true}}
			testutil.Must(pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{}))
			pool := testutil.Must(etcdpool.New(etcdpool.Options{
				Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore(c.Secrets()...)}, Profile: etcdpool.Profile{Route: etcdpool.PortForward{Selector: c.Selector()}},
			}))
			defer pool.Close()
			testutil.Eventually(t, "the member's health", func() error {
				report, _ := etcdadmin.New(pool).Inspect(t.Context(), c.Key)
				if m, _ := report.MemberOn(c.Node(0).Name); m.Cause == nil || m.Health != tc.want || strings.Contains(m.Cause.Error(), "loopback") != (tc.want == etcdadmin.Unknown) {
					return fmt.Errorf("got %+v", m)
				}
				return nil
			})
		})
	}
}
