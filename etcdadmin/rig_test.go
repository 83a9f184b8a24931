package etcdadmin_test

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestMain(m *testing.M) { testutil.Main(m) }

var key = types.NamespacedName{Namespace: "default", Name: "c1"}

func newPool(t testing.TB, secrets *testutil.SecretStore, route etcdpool.Route) *etcdpool.Pool {
	t.Helper()
	p, err := etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: secrets}, Profile: etcdpool.Profile{Route: route}})
	testutil.NoError(t, err)
	t.Cleanup(p.Close)
	return p
}

// direct returns a pool whose nodes are those of members.
func direct(t testing.TB, ca *testutil.CA, members ...*testutil.Member) *etcdpool.Pool {
	t.Helper()
	return newPool(t, testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", ca.CertPEM, ca.KeyPEM)), routeTo(members...))
}

func routeTo(members ...*testutil.Member) (route etcdpool.Direct) {
	for _, m := range members {
		route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Address: m.Relay.Addr(), Node: m.Node})
	}
	return route
}

// summary is "node=health" for each member, the quorum and the disagreements.
func summary(r etcdadmin.Report) string {
	var parts []string
	for _, m := range r.Members {
		parts = append(parts, fmt.Sprintf("%s=%v", m.Node, m.Health))
	}
	if r.Quorum {
		parts = append(parts, fmt.Sprintf("quorum+%d", r.FaultTolerance))
	}
	for _, d := range r.Disagreements {
		parts = append(parts, fmt.Sprintf("%s(%s)", d.Kind, d.Node))
	}
	return strings.Join(parts, " ")
}

const allHealthy = "cp-1=Healthy cp-2=Healthy cp-3=Healthy quorum+1"

// await inspects until the summary is want.
func await(t *testing.T, admin *etcdadmin.Admin, want string) (report etcdadmin.Report) {
	t.Helper()
	testutil.Eventually(t, want, func() (err error) {
		report, err = admin.Inspect(t.Context(), key)
		if err == nil && summary(report) != want {
			err = fmt.Errorf("got %s: %+v", summary(report), report)
		}
		return err
	})
	return report
}

func wantReason(t *testing.T, err error, want remoteerr.Reason) {
	t.Helper()
	if failure, ok := remoteerr.Find(err); !ok || failure.Reason != want || failure.Name != key.String() {
		t.Errorf("got %v, want a connection error for %s with the reason %s", err, key, want)
	}
}
