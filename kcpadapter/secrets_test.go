package kcpadapter_test

import (
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// operator returns the configuration of a user who has only these verbs, on the
// Secrets of the cluster's namespace.
func (r *rig) operator(verbs ...string) (config *rest.Config, user string) {
	ctx, rbac := r.t.Context(), r.API.Client.RbacV1()
	user = r.ID + "-operator"
	meta := metav1.ObjectMeta{Name: user}
	testutil.Must(rbac.Roles(r.Key.Namespace).Create(ctx, &rbacv1.Role{
		ObjectMeta: meta,
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"secrets"}, Verbs: verbs}},
	}, metav1.CreateOptions{}))
	testutil.Must(rbac.RoleBindings(r.Key.Namespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: meta,
		RoleRef:    rbacv1.RoleRef{Kind: "Role", Name: user},
		Subjects:   []rbacv1.Subject{{Kind: "User", Name: user}},
	}, metav1.CreateOptions{}))
	return testutil.Kubeconfig{Server: r.API.URL(), CA: r.API.CA.CertPEM, Token: r.API.IssueToken(user)}.RESTConfig(), user
}

func TestKeptClientsFollowAMovedEndpoint(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	r := newRig(t, testutil.ClusterOptions{})
	hideSecrets := cache.Options{DefaultLabelSelector: labels.SelectorFromSet(labels.Set{"no": "match"})}
	r.manage(r.API.AdminConfig(), manager.Options{Cache: hideSecrets}, kcpadapter.Options{})
	r.start()
	clientset := testutil.Must(r.pool.Clientset(ctx, r.Key))
	etcd := testutil.Must(r.pool.Etcd(ctx, r.Key))
	member := testutil.Must(r.pool.EtcdMember(ctx, r.Key, r.Node(0).Name))
	use := func() {
		t.Helper()
		_, err := clientset.CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{})
		testutil.NoError(t, err)
		_, err = etcd.Put(ctx, "k", "v")
		testutil.NoError(t, err)
		_, err = member.Status(ctx, "")
		testutil.NoError(t, err)
	}
	use()

	// The first move may reach the pool through the watch's first list.
	for range 2 {
		began := time.Now()
		from, to := r.move()
		// Nothing has failed, so only the watch can have told the pool.
		r.awaitEndpoint(to)
		t.Logf("the API moved after %v", time.Since(began))
		testutil.EventuallyEqual(t, "connections to the old address", from.Open, 0)
		use()
		t.Logf("the old address was left, and all clients had answered, after %v", time.Since(began))
	}
}

func TestWatchReportsDeletionAndCreation(t *testing.T) {
	t.Parallel()
	r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
	config, _ := r.operator("get", "list", "watch")
	r.manage(config, manager.Options{}, kcpadapter.Options{
		Namespaces: []string{r.Key.Namespace, "forbidden", r.Key.Namespace},
		Pool:       etcdpool.Options{Breaker: breaker.Options{MinBackoff: time.Hour, MaxBackoff: time.Hour}},
	})
	r.start()
	testutil.Eventually(t, "a call works", func() error { return r.callAPI(t.Context()) })
	_, to := r.move()
	r.awaitEndpoint(to) // The watch has synced.

	r.deleteKubeconfig()
	testutil.EventuallyEqual(t, "the reason", r.reason, remoteerr.CredentialsMissing)
	r.create(r.KubeconfigSecret())
	testutil.Eventually(t, "a call works again", func() error { return r.callAPI(t.Context()) })
}

func TestChangeBeforeTheWatchSyncsIsNotMissed(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*rig){
		"update": func(r *rig) {
			_, to := r.move()
			r.start()
			r.awaitEndpoint(to)
		},
		"deletion": func(r *rig) {
			r.deleteKubeconfig()
			r.start()
			testutil.EventuallyEqual(r.t, "the reason", r.reason, remoteerr.CredentialsMissing)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
			r.manage(r.API.AdminConfig(), manager.Options{}, kcpadapter.Options{})
			testutil.NoError(t, r.callAPI(t.Context()))
			change(r)
		})
	}
}

func TestForbiddenWatchIsLoggedOnceAndThePoolStillRecovers(t *testing.T) {
	t.Parallel()
	for forbidden, allowed := range map[string][]string{"list": {"get"}, "watch": {"get", "list"}} {
		t.Run(forbidden, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, testutil.ClusterOptions{NoEtcd: true})
			config, user := r.operator(allowed...)
			r.manage(config, manager.Options{}, kcpadapter.Options{Namespaces: []string{r.Key.Namespace}})
			r.start()
			await(t, "the manager has started its controllers", r.mgr.Elected())
			testutil.Eventually(t, "a call works", func() error { return r.callAPI(t.Context()) })

			from, to := r.move()
			from.Cut()
			testutil.Eventually(t, "a call works again", func() error { return r.callAPI(t.Context()) })
			r.awaitEndpoint(to)

			// A try is at most two requests that count as lists.
			testutil.EventuallyEqual(t, "a third try has begun", func() bool {
				return r.API.Count(testutil.Request{User: user, Verb: "list", Resource: "secrets"}) > 4
			}, true)
			if len(r.logs.Lines("forbidden")) != 1 || len(r.logs.Lines("Cannot watch Secrets", "allow list and watch")) != 1 {
				t.Errorf("want one line on the watch, with the remedy; got:\n%s", &r.logs)
			}
		})
	}
}

func TestNewPoolRejectsBadOptions(t *testing.T) {
	t.Parallel()
	options := manager.Options{}
	options.Metrics.BindAddress = "0"
	mgr := testutil.Must(manager.New(testutil.SharedAPIServer(t).AdminConfig(), options))
	for want, options := range map[string]kcpadapter.Options{
		`"a,b" in Options.Namespaces`: {Namespaces: []string{"a,b"}},
		`"" in Options.Namespaces`:    {Namespaces: []string{"a", ""}},
		"DialTimeout":                 {Pool: etcdpool.Options{DialTimeout: -1}},
	} {
		if _, err := kcpadapter.NewPool(mgr, options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want one with %s", err, want)
		}
	}
}
