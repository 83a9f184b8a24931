package pooltest_test

import (
	"bytes"
	"maps"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

func TestAManagersOwnPoolFollowsThePublishedSecrets(t *testing.T) {
	t.Parallel()
	ctrl.SetLogger(logr.Discard())
	owner := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "example.com/v1", Kind: "Plane"}}

	management := pooltest.NewManagement(t, "testdata/*.yaml")
	c := pooltest.New(t, pooltest.Options{Members: 1, APIServer: true})
	c.Publish(management)
	etcdOnly := c.Another(pooltest.Options{Members: 1, Auth: true})
	etcdOnly.Publish(management)

	mgr := testutil.Must(ctrl.NewManager(management, ctrl.Options{Metrics: server.Options{BindAddress: "0"}}))
	pool := testutil.Must(kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: owner}))
	direct := testutil.Must(kcpadapter.NewPool(mgr, kcpadapter.Options{Pool: etcdpool.Options{ProfileFor: etcdOnly.ProfileFor}}))
	etcdOnly.Notify(direct)
	stopped := make(chan error)
	go func() { stopped <- mgr.Start(t.Context()) }()
	t.Cleanup(func() { testutil.NoError(t, <-stopped) })

	works := func(pool *etcdpool.Pool, key client.ObjectKey) {
		testutil.Eventually(t, "the manager's pool works", func() error {
			etcd, err := pool.Etcd(t.Context(), key)
			if err != nil {
				return err
			}
			_, err = etcd.Put(t.Context(), "key", "value")
			return err
		})
	}
	for _, flip := range []func(){func() {}, c.RotateCA, func() { c.Cut(); c.MoveEndpoint() }} {
		flip()
		works(pool, c.Key)
	}
	for _, flip := range []func(){func() {}, etcdOnly.RotatePassword, func() { etcdOnly.Cut(); etcdOnly.MoveEndpoint() }} {
		flip()
		works(direct, etcdOnly.Key)
	}

	for _, want := range c.Secrets() {
		var secret corev1.Secret
		testutil.NoError(t, mgr.GetAPIReader().Get(t.Context(), client.ObjectKeyFromObject(&want), &secret))
		if !maps.EqualFunc(secret.Data, want.Data, bytes.Equal) {
			t.Errorf("%s is out of date", want.Name)
		}
	}
}
