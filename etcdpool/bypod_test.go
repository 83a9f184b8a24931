package etcdpool_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// podSet is a fixture on a route by pod. Each member is named after its pod, and the pods are all on the first node.
type podSet struct {
	*fixture
	route etcdpool.PortForward
	pods  typedcorev1.PodInterface
}

func newPodSet(t *testing.T, size int, options ...option) *podSet {
	t.Helper()
	c := testutil.NewTestCluster(t, members(size))
	s := &podSet{
		fixture: &fixture{Cluster: c, t: t, secrets: testutil.NewSecretStore(c.Secrets()...), logs: &testutil.Logs{}},
		route:   etcdpool.PortForward{Selector: "set=" + c.ID, ByPod: true}, pods: c.API.Client.CoreV1().Pods(metav1.NamespaceSystem),
	}
	for i := range size {
		s.run(s.create(i, 0))
	}
	s.connect(options...)
	return s
}

// connect gives the set a new pool.
func (s *podSet) connect(options ...option) {
	s.pool = newPool(s.t, s.secrets, s.logs.Logger(0), append(options, func(o *etcdpool.Options) { o.Profile.Route = s.route })...)
}

func (s *podSet) name(member int) string { return s.Node(member).Member.Name }

// create makes a member's pod on a node, and leaves it pending.
func (s *podSet) create(member, node int) *corev1.Pod {
	s.Node(node).Kubelet.Route(s.name(member), testutil.EtcdPort, s.Node(member).Member.Relay.Addr())
	return s.add(s.ID, s.name(member), s.Node(node).Name, "StatefulSet/db", runningImage("etcd", "etcd"))
}

// add makes a pod with the label set. owner is "Kind/name", or "orphan" for a pod whose StatefulSet is gone, or empty.
func (s *podSet) add(set, name, node, owner string, container corev1.Container) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"set": set, testutil.ClusterLabel: s.ID}},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{container}},
	}
	if kind, ownerName, owned := strings.Cut(owner, "/"); owned {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: kind, Name: ownerName, UID: "owner", Controller: new(true)}}
	} else if owner == "orphan" {
		pod.Labels[appsv1.StatefulSetPodNameLabel] = name
	}
	return testutil.Must(s.pods.Create(s.t.Context(), pod, metav1.CreateOptions{}))
}

func (s *podSet) run(pod *corev1.Pod) *corev1.Pod {
	pod.Status.Phase = corev1.PodRunning
	return testutil.Must(s.pods.UpdateStatus(s.t.Context(), pod, metav1.UpdateOptions{}))
}

func (s *podSet) delete(name string) { testutil.NoError(s.t, s.Node(0).DeletePod(s.t.Context(), name)) }

func (s *podSet) read(member int) error {
	c, err := s.pool.EtcdMember(s.t.Context(), s.Key, s.name(member))
	if err != nil {
		return err
	}
	return readEtcd(s.t.Context(), c)
}

func (s *podSet) awaitMembers(want ...string) {
	s.t.Helper()
	testutil.Eventually(s.t, "the members", func() error {
		got, err := s.pool.EtcdNodes(s.t.Context(), s.Key)
		if err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("got %v, want %v", got, want)
		}
		return err
	})
}

func TestByPodOnlyEtcdsPodsAreMembers(t *testing.T) {
	t.Parallel()
	type pod struct {
		name, owner string
		container   corev1.Container
		member      bool
	}
	etcd, shell, custom := runningImage("etcd", "etcd"), runningImage("shell", "busybox"), runningImage("main", "custom")
	proxy, withPort := runningImage("etcd", "etcd", "etcd", "grpc-proxy"), custom
	withPort.Ports = []corev1.ContainerPort{{ContainerPort: testutil.EtcdPort}}
	proxy.Ports = withPort.Ports
	shared := newPodSet(t, 1)
	for name, pods := range map[string][]pod{
		"a-set-beside-others": {
			{"db-0", "StatefulSet/db", etcd, true},
			{"db-1", "StatefulSet/db", etcd, true},
			{"backup", "Job/backup", etcd, false},
			{"copy", "", etcd, false},
			{"agent-0", "StatefulSet/agent", shell, false},
		},
		"a-set-for-each":       {{"a-0", "StatefulSet/a", etcd, true}, {"b-0", "StatefulSet/b", etcd, true}},
		"half-orphaned":        {{"db-0", "StatefulSet/db", etcd, true}, {"db-1", "orphan", etcd, true}},
		"a-new-image":          {{"db-0", "StatefulSet/db", etcd, true}, {"db-1", "StatefulSet/db", custom, true}},
		"named-like-a-proxy":   {{"haproxy-db-0", "StatefulSet/haproxy-db", etcd, true}},
		"bare":                 {{"a", "", etcd, true}, {"backup", "Job/backup", etcd, false}, {"agent-0", "StatefulSet/agent", shell, false}},
		"known-by-a-flag":      {{"a", "", runningImage("main", "custom", "/run", "--listen-client-urls=https://[::]:2379"), true}, {"b", "", withPort, false}},
		"an-unknown-image":     {{"db-0", "StatefulSet/db", custom, true}, {"a", "", withPort, true}, {"shell", "", shell, false}},
		"nothing-but-the-rest": {{"backup", "Job/backup", etcd, false}, {"shell", "", shell, false}, {"front-0", "StatefulSet/front", proxy, false}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := &podSet{fixture: new(*shared.fixture), route: shared.route, pods: shared.pods}
			set := s.ID + "-" + name
			s.t, s.route.Selector = t, "set="+set
			var want []string
			for _, p := range pods {
				s.add(set, set+"-"+p.name, s.Node(0).Name, p.owner, p.container)
				if p.member {
					want = append(want, set+"-"+p.name)
				}
			}
			s.connect()
			slices.Sort(want)
			wantEqual(t, "the members", fmt.Sprint(testutil.Must(s.pool.EtcdNodes(t.Context(), s.Key))), fmt.Sprint(want))
		})
	}
}

func TestByPodMembersShareANodeAndAreKnownByTheirPods(t *testing.T) {
	t.Parallel()
	s := newPodSet(t, 3)
	admin := etcdadmin.New(s.pool)
	s.awaitMembers(s.name(0), s.name(1), s.name(2))
	report := testutil.Must(admin.Inspect(t.Context(), s.Key))
	wantEqual(t, "disagreements", len(report.Disagreements), 0)
	for i, node := range s.Nodes() {
		m, _ := report.MemberOn(s.name(i))
		wantEqual(t, "the member of "+s.name(i), m.ID, node.Member.ID())
		wantEqual(t, "its node", m.Node, s.name(i))
	}

	gone := 2
	if s.leader() == gone {
		gone = 1
	}
	s.delete(s.name(gone))
	s.awaitMembers(s.name(0), s.name(3-gone))
	wantReason(t, s.read(gone), remoteerr.TunnelFailed, fmt.Sprintf("no etcd pod named %q", s.name(gone)))
	testutil.NoError(t, admin.RemoveNode(t.Context(), s.Key, s.name(gone)))
	report = testutil.Must(admin.Inspect(t.Context(), s.Key))
	_, found := report.MemberOn(s.name(gone))
	wantEqual(t, "members", len(report.Members), 2)
	wantEqual(t, "the deleted pod has a member", found, false)

	s.connect(func(o *etcdpool.Options) { o.Limits.Members = 1 })
	wantReason(t, s.read(0), remoteerr.TooLarge, "more than 1 pods")
}

func TestByPodAPodThatIsMadeAgainIsFollowedAtOnce(t *testing.T) {
	t.Parallel()
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	s := newPodSet(t, 1, noTrials)
	s.add(s.ID, s.ID+"-copy", s.Node(0).Name, "", runningImage("etcd", "etcd"))
	client := testutil.Must(s.pool.EtcdMember(t.Context(), s.Key, s.name(0)))
	for name, advance := range map[string]func(*corev1.PodStatus){
		"it runs": func(status *corev1.PodStatus) { status.Phase = corev1.PodRunning },
		"it is ready": func(status *corev1.PodStatus) {
			status.ContainerStatuses = []corev1.ContainerStatus{{Name: "etcd", Ready: true}}
		},
		"it restarts": func(status *corev1.PodStatus) {
			status.ContainerStatuses = []corev1.ContainerStatus{{Name: "etcd", RestartCount: 1, State: running}}
		},
	} {
		s.delete(s.name(0))
		s.awaitMembers() // The copy does not stand in.
		s.Node(0).Member.Relay.Refuse()
		pod := s.create(0, 0)
		s.awaitMembers(s.name(0))
		s.awaitMemberState(0, etcdpool.StateDown)

		s.Node(0).Member.Relay.Heal()
		advance(&pod.Status)
		testutil.Must(s.pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{}))
		testutil.Eventually(t, "the pod is used once "+name, func() error { return readEtcd(t.Context(), client) })
	}
}

func TestByPodAFallbackIsNamedAfterThePod(t *testing.T) {
	t.Parallel()
	s := newPodSet(t, 1)
	s.route.Fallback = &etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Node: s.name(0), Address: s.Node(0).Member.Relay.Addr()}}}
	for _, fault := range []func(){s.Node(0).Kubelet.Stop, s.cutOff} {
		fault()
		s.connect()
		testutil.NoError(t, s.read(0))
		s.awaitMembers(s.name(0))
	}
}
