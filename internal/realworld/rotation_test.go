//go:build real

package realworld

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func followsRotations(t *testing.T, s *site) {
	t.Run("Kubeconfig", func(t *testing.T) { s.each(t, followsTheKubeconfig) })
	t.Run("EtcdCA", func(t *testing.T) { followsTheEtcdCA(t, s) })
}

// followsTheKubeconfig gives the operator another user. Calls must work throughout, and the
// server's audit log must show that calls and new streams have moved to that user.
func followsTheKubeconfig(t *testing.T, o *operator) {
	api, oldToken, name := o.site.API, o.token, o.site.addAccount(t)
	o.publish(o.newKubeconfig(api.SecondCA))
	testutil.EventuallyEqual(t, "calls are the new user's", func() bool {
		testutil.NoError(t, readAccount(t.Context(), o.live, name))
		return api.Count(testutil.Request{User: o.user, URI: name}) > 0
	}, true)
	api.RevokeToken(oldToken)
	testutil.NoError(t, o.echo(t.Context(), name))
	wantEqual(t, "the new user's commands", api.Count(testutil.Request{User: o.user, Resource: "pods/exec"}), 1)
}

// followsTheEtcdCA restarts the members one by one, under a CA that does not accept the old certificates.
func followsTheEtcdCA(t *testing.T, s *site) {
	next := testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	for _, m := range s.Etcd.Members() {
		m.SetCAs(next, next)
		testutil.NoError(t, m.Restart(t.Context()))
		s.addKey(t)
	}
	s.Etcd.SetCA(next)
	s.each(t, func(t *testing.T, o *operator) {
		o.publish(s.EtcdSecret())
		o.awaitHealthy(t)
		usesItsClients(t, o)
	})
}
