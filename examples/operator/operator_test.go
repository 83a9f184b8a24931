package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const operatorUser = "system:serviceaccount:" + defaultNamespace + ":operator"

func TestMain(m *testing.M) {
	ctrl.SetLogger(logr.Discard())
	klog.SetLogger(logr.Discard())
	testutil.Main(m, testutil.ManagerLeftover)
}

// rig has one API server play both clusters. The operator is a different user
// in each, with only what the manifests grant.
type rig struct {
	*testutil.Cluster
	t     *testing.T
	admin client.Client
	logs  testutil.Logs
}

func newRig(t *testing.T, members int) *rig {
	r := &rig{t: t, Cluster: testutil.NewTestCluster(t, testutil.ClusterOptions{
		APIServer: testutil.NewTestAPIServer(t, testutil.APIServerOptions{}),
		Key:       types.NamespacedName{Namespace: defaultNamespace, Name: "c1"},
		Etcd:      testutil.EtcdOptions{Members: members, SkipReconfigCheck: true},
	})}
	r.admin = testutil.Must(client.New(r.API.AdminConfig(), client.Options{Scheme: testutil.Must(newScheme())}))
	for _, name := range []string{"crd", "rbac", "remote-rbac"} {
		r.apply("config/" + name + ".yaml")
	}
	remote := r.Kubeconfig()
	remote.Client = testutil.Must(r.API.CA.Client("etcdpool-example"))
	testutil.NoError(t, r.admin.Create(t.Context(), testutil.KubeconfigSecret(r.Key, remote)))
	testutil.NoError(t, r.admin.Create(t.Context(), r.EtcdSecret()))
	testutil.Eventually(t, "the CRD is served", func() error {
		return r.admin.Create(t.Context(), &ControlPlane{ObjectMeta: metav1.ObjectMeta{Namespace: defaultNamespace, Name: r.Key.Name}})
	})
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(&r.logs)
		}
	})
	return r
}

func (r *rig) apply(path string) {
	file := testutil.Must(os.Open(path))
	defer file.Close()
	for decoder := yaml.NewYAMLToJSONDecoder(file); ; {
		object := &unstructured.Unstructured{}
		err := decoder.Decode(object)
		if errors.Is(err, io.EOF) {
			return
		}
		testutil.NoError(r.t, err)
		testutil.NoError(r.t, r.admin.Create(r.t.Context(), object, client.FieldValidation("Strict")))
	}
}

// management is the operator's own way to the management cluster.
func (r *rig) management() testutil.Kubeconfig {
	return testutil.Kubeconfig{Server: r.API.URL(), CA: r.Kubeconfig().CA, Token: r.API.IssueToken(operatorUser)}
}

func (r *rig) start(grace time.Duration) (stop func()) {
	return start(r.t, r.management().RESTConfig(), r.logs.Logger(0), settings{namespace: defaultNamespace, grace: grace})
}

// start runs the operator. stop returns when it has stopped.
func start(t *testing.T, management *rest.Config, logger logr.Logger, s settings) (stop func()) {
	options := ctrl.Options{Logger: logger, Controller: config.Controller{SkipNameValidation: new(true)}}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- run(ctx, management, options, s) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("the operator: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// await waits for the reasons of the cluster and of its members, and for what
// else the status flags.
func (r *rig) await(what, want string) Status {
	r.t.Helper()
	var cp *ControlPlane
	testutil.EventuallyEqual(r.t, what, func() (got string) {
		cp = &ControlPlane{}
		testutil.NoError(r.t, r.admin.Get(r.t.Context(), r.Key, cp))
		if c := meta.FindStatusCondition(cp.Status.Conditions, "EtcdClusterHealthy"); c != nil {
			got = c.Reason + ":"
		}
		for _, m := range cp.Status.Members {
			got += " " + m.Condition.Reason
		}
		if cp.Status.Removal != "" {
			got += ", unsafe"
		}
		if cp.Status.Unreachable != "" {
			got += ", " + cp.Status.Unreachable
		}
		return got
	}, want)
	return cp.Status
}

func (r *rig) members() int {
	list, err := r.Node(0).Member.Admin().MemberList(r.t.Context())
	if err != nil {
		return -1
	}
	return len(list.Members)
}

func TestOperatorWorksWithOnlyItsDeclaredPermissions(t *testing.T) {
	t.Parallel()
	r := newRig(t, 3)
	testutil.NoError(t, r.Etcd.MoveLeader(t.Context(), r.Node(0).Member))
	stop := r.start(time.Hour)
	status := r.await("all is well", "Healthy: Healthy Healthy Healthy")
	stopped, leaving := r.Node(1), r.Node(2)
	id := status.Members[2].ID
	if want := strconv.FormatUint(leaving.Member.ID(), 16); id != want {
		t.Fatalf("the ID is %q, want %q", id, want)
	}

	stopped.Member.Stop()
	r.await("the stopped member shows", "NotHealthy: Healthy NotHealthy Healthy")
	request := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"spec": {"removeMembers": [%q]}}`, id))
	testutil.NoError(t, r.admin.Patch(t.Context(), &ControlPlane{ObjectMeta: metav1.ObjectMeta{Namespace: defaultNamespace, Name: r.Key.Name}}, request))
	r.await("the removal is refused", "NotHealthy: Healthy NotHealthy Deleting, unsafe")
	if n := r.members(); n != 3 {
		t.Fatalf("%d members, want 3", n)
	}

	testutil.NoError(t, stopped.Member.Start(t.Context()))
	testutil.EventuallyEqual(t, "the member is removed", r.members, 2)
	r.await("only its Node is left", "NotHealthy: Healthy Healthy Deleting")
	testutil.NoError(t, r.RemoveNode(t.Context(), leaving))
	r.await("the Node's deletion shows", "Healthy: Healthy Healthy")

	// The outage begins while no operator runs, so no pool has seen a success.
	stop()
	r.Relay().Refuse()
	stop = r.start(time.Hour)
	began := r.await("the conditions stand", "Healthy: Healthy Healthy, APIServer/Refused").DownSince
	if began == nil {
		t.Fatal("the start of the outage is not stored")
	}
	stop()
	testutil.EventuallyEqual(t, "a new start would be another second", func() bool { return time.Since(began.Time) > time.Second }, true)
	r.start(time.Since(began.Time) + 2*time.Second)
	status = r.await("the grace ends", "ConnectionDown: ConnectionDown ConnectionDown, APIServer/Refused")
	if !status.DownSince.Equal(began) {
		t.Errorf("a restart moved the start of the outage from %s to %s", began, status.DownSince)
	}
	r.Relay().Heal()
	if status = r.await("the cluster is back", "Healthy: Healthy Healthy"); status.DownSince != nil {
		t.Errorf("still down since %s", status.DownSince)
	}

	// A Node with no pod raises no event in the pool, so only the watch tells of it.
	added := time.Now()
	testutil.NoError(t, r.admin.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: "new", Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""},
	}}))
	r.await("the new Node shows", "NotHealthy: Healthy Healthy NotHealthy")
	if time.Since(added) > interval*2/3 {
		t.Error("the new Node showed only at the periodic pass")
	}

	if lines := r.logs.Lines("forbidden"); len(lines) > 0 {
		t.Errorf("a permission is missing: %s", lines)
	}
	if n := r.API.Count(testutil.Request{User: r.User}); n > 0 {
		t.Errorf("%d requests as the remote cluster's administrator", n)
	}
	if n := r.API.Count(testutil.Request{User: operatorUser, Resource: "controlplanes/status"}); n == 0 || n > 40 {
		t.Errorf("%d writes of the status, want about one for each change", n)
	}
}
