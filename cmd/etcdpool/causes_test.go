package main

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"
	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// serving gives a member another serving certificate.
func serving(t *testing.T, ca *testutil.CA, options testutil.CertOptions) func(*embed.Config) {
	options.Usage = testutil.ServerUsage
	if options.Names == nil {
		options.Names = []string{"127.0.0.1"}
	}
	pair, dir := testutil.Must(ca.Issue(options)), t.TempDir()
	return func(config *embed.Config) {
		config.ClientTLSInfo.CertFile, config.ClientTLSInfo.KeyFile = writeFile(t, dir, "crt", pair.CertPEM), writeFile(t, dir, "key", pair.KeyPEM)
	}
}

// trusting has a member demand a certificate from a CA, with one of the names if there are any.
func trusting(t *testing.T, ca *testutil.CA, names ...string) func(*embed.Config) {
	return func(config *embed.Config) {
		info := &config.ClientTLSInfo
		info.ClientCertAuth, info.TrustedCAFile, info.AllowedHostnames = true, writeFile(t, t.TempDir(), "ca", ca.CertPEM), names
	}
}

func TestTheDoctorNamesOnlyACauseThatItHasSeen(t *testing.T) {
	t.Parallel()
	ca := newCA()
	for name, tc := range map[string]struct {
		change       func(*embed.Config)
		says, spares string
	}{
		"an allow-list":      {trusting(t, ca, "apiserver.example"), "--client-cert-allowed-hostname", "clock"},
		"another CA trusted": {trusting(t, newCA()), "etcd does not trust the client certificate's CA", "clock"},
		"another CA serves":  {serving(t, newCA(), testutil.CertOptions{CommonName: "stranger"}), "is for CN=stranger", "clock"},
		"another name":       {serving(t, ca, testutil.CertOptions{Names: []string{"etcd.example"}}), "lacks this address", "the CA"},
		"another name and CA": {
			serving(t, newCA(), testutil.CertOptions{CommonName: "stranger", Names: []string{"etcd.example"}}), "is for CN=stranger", "is trusted",
		},
		"expired": {serving(t, ca, testutil.CertOptions{Lifetime: -time.Minute}), "serving certificate or its CA is out of date", "firewall"},
		"a user with no role": {func(config *embed.Config) {
			config.GRPCAdditionalServerOptions = []grpc.ServerOption{grpc.ChainUnaryInterceptor(
				func(ctx context.Context, request any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					if strings.HasSuffix(info.FullMethod, "Maintenance/Status") {
						return nil, rpctypes.ErrGRPCPermissionDenied
					}
					return next(ctx, request)
				})}
		}, "this user lacks a role", "ok quorum"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sh := newShell(t)
			sh.machine.etcd = startEtcd(t, ca, false, tc.change)
			writePKI(t, sh.machine.pkiDirs[0], ca, "ca", "healthcheck-client")
			if report, _ := sh.run(exitUnreachable, "doctor --standalone", "BROKEN", tc.says); strings.Contains(strings.Join(strings.Fields(report), " "), tc.spares) {
				t.Errorf("%q is in:\n%s", tc.spares, report)
			}
			sh.run(exitUnreachable, "status --standalone", "is Unreachable")
		})
	}
}

func TestAnotherCertificateInTheFolderIsTried(t *testing.T) {
	t.Parallel()
	sh, ca := newShell(t), newCA()
	sh.machine.etcd = startEtcd(t, ca, false, trusting(t, ca, "apiserver.example"))
	dir, allowed := sh.machine.pkiDirs[0], testutil.Must(ca.Issue(testutil.CertOptions{Names: []string{"apiserver.example"}}))
	_, refused, _ := writePKI(t, dir, ca, "ca", "healthcheck-client")
	writeFile(t, dir, "apiserver-etcd-client.key", allowed.KeyPEM)
	sh.run(exitHealthy, "doctor --standalone", "warning: etcd refuses "+refused, "with "+writeFile(t, dir, "apiserver-etcd-client.crt", allowed.CertPEM))
	sh.run(exitUnreachable, "doctor --standalone --cert "+refused+" --key "+strings.Replace(refused, ".crt", ".key", 1))
}

func TestACertificateWhoseUserHasNoRole(t *testing.T) {
	t.Parallel()
	sh, ca := newShell(t), newCA()
	sh.machine.etcd = startEtcd(t, ca, true, trusting(t, ca), func(config *embed.Config) { config.QuotaBackendBytes = 24 << 10 })
	dir, root := sh.machine.pkiDirs[0], testutil.Must(ca.Client("root"))
	writePKI(t, dir, ca, "ca", "healthcheck-client")
	sh.run(exitHealthy, "doctor --standalone", "WARNING quota", "asks for root's password", "--user=root --command-timeout=10m defrag")
	sh.run(exitError, "snapshot --standalone -", "has the role root")

	writeFile(t, dir, "apiserver-etcd-client.crt", root.CertPEM)
	writeFile(t, dir, "apiserver-etcd-client.key", root.KeyPEM)
	sh.run(exitHealthy, "snapshot --standalone "+t.TempDir()+"/db", "grants too little", "apiserver-etcd-client.crt")
}

func TestAMemberThatListsNoOthers(t *testing.T) {
	t.Parallel()
	mute := testutil.NewTestRelay(t, testutil.ClosedAddr(t))
	mute.Freeze()
	for _, command := range []string{"doctor", "snapshot -"} {
		newShell(t).run(exitUnreachable, command+" --dial-timeout 500ms --endpoints http://"+mute.Addr(), "started with no quorum", "member/snap/db")
	}

	c := pooltest.New(t, pooltest.Options{Members: 1, PlainHTTP: true})
	testutil.NoError(t, c.CreateMachine(t.Context(), "cp-2"))
	machines := c.Machines()
	testutil.Must(c.Etcd().MemberAddAsLearner(t.Context(), []string{machines[1].PeerURL}))
	testutil.NoError(t, c.StartMachine(t.Context(), "cp-2", "cp-1="+machines[0].PeerURL+",cp-2="+machines[1].PeerURL))
	var learner string
	testutil.EventuallyEqual(t, "the learner serves", func() bool {
		for _, m := range testutil.Must(c.Etcd().MemberList(t.Context())).Members {
			if m.IsLearner && len(m.ClientURLs) > 0 {
				learner = m.ClientURLs[0]
			}
		}
		return learner != ""
	}, true)
	newShell(t).run(exitUnreachable, "doctor --endpoints "+learner, "Give a voter's address")
}

func TestAMistypedEndpointIsNotBlamedOnTheMembers(t *testing.T) {
	t.Parallel()
	good, typo := "http://"+startEtcd(t, nil, false), testutil.ClosedAddr(t)
	for endpoints, code := range map[string]exitCode{"http://" + typo: exitUnreachable, good + ",http://" + typo: exitUnhealthy} {
		report, _ := newShell(t).run(code, "doctor --endpoints "+endpoints, "Nothing accepts connections at "+typo+". Check the address and the port.")
		if strings.Contains(report, "member list and") || strings.Contains(report, "etcd is not running") {
			t.Errorf("the cluster is blamed:\n%s", report)
		}
	}
}

func TestCertificatesNearTheirEndAreWarnedOf(t *testing.T) {
	t.Parallel()
	const soon = 3*24*time.Hour + time.Hour
	sh, ca := newShell(t), newCA()
	sh.machine.etcd = startEtcd(t, ca, false, serving(t, ca, testutil.CertOptions{Lifetime: soon}))
	dir := sh.machine.pkiDirs[0]
	writePKI(t, dir, ca, "ca", "healthcheck-client")
	sh.run(exitHealthy, "doctor --standalone", "WARNING certificates", "the serving certificate of default, at ", "(in 3 days)", "kubeadm certs renew")
	for _, name := range []string{"etcd/peer.crt", "etcd/server.crt", "apiserver-etcd-client.crt"} {
		file := writeFile(t, dir, name, testutil.Must(ca.Issue(testutil.CertOptions{Lifetime: -time.Hour})).CertPEM)
		sh.run(exitUnhealthy, "doctor --standalone", "BROKEN certificates", file, "(expired)")
	}
	newShell(t).run(exitHealthy, "doctor --pki-dir "+dir+" --endpoints "+sh.machine.etcd, "WARNING certificates", "(expired)")

	s := newSite(t, testutil.EtcdOptions{})
	s.editKubeconfig(func(k *testutil.Kubeconfig) {
		k.Client = testutil.Must(s.API.CA.Issue(testutil.CertOptions{CommonName: s.User, Organizations: []string{"system:masters"}, Lifetime: soon}))
	})
	s.run(exitHealthy, "doctor prod", "WARNING expiry time runs out for the api-client-certificate", "ok certificates", "ok quota")
	s.run(exitHealthy, "doctor prod --no-etcd prod", "ok certificates the first certificate to expire is the API server's serving certificate")
}

// From Kubernetes 1.35 on, a WebSocket tunnel needs the verb create too.
func TestAUserWhoMayOnlyGetTunnels(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	rbac, name := s.API.Client.RbacV1(), metav1.ObjectMeta{Name: s.ID + "-getter"}
	testutil.Must(rbac.Roles(metav1.NamespaceSystem).Create(t.Context(), &rbacv1.Role{ObjectMeta: name, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"pods", "pods/portforward"}, Verbs: []string{"get", "list", "watch"}},
	}}, metav1.CreateOptions{}))
	testutil.Must(rbac.RoleBindings(metav1.NamespaceSystem).Create(t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: name, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: name.Name}, Subjects: []rbacv1.Subject{{Kind: "User", Name: name.Name}},
	}, metav1.CreateOptions{}))
	testutil.EventuallyEqual(t, "the role counts", func() bool {
		return testutil.Must(s.API.Client.AuthorizationV1().SubjectAccessReviews().Create(t.Context(), &authorizationv1.SubjectAccessReview{
			Spec: authorizationv1.SubjectAccessReviewSpec{User: name.Name, ResourceAttributes: &authorizationv1.ResourceAttributes{Namespace: metav1.NamespaceSystem, Verb: "list", Resource: "pods"}},
		}, metav1.CreateOptions{})).Status.Allowed
	}, true)
	getter := testutil.Must(s.API.CA.Client(name.Name))
	s.editKubeconfig(func(k *testutil.Kubeconfig) { k.Client = getter })
	s.run(exitHealthy, "doctor prod", "WARNING RBAC", "from 1.35 on", "ok tunnel")

	s.editKubeconfig(func(k *testutil.Kubeconfig) {
		k.Client, k.Server = getter, s.front(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			if strings.HasSuffix(r.URL.Path, "/portforward") {
				r.Method = http.MethodPost // The real server then checks the verb create.
			}
			next.ServeHTTP(w, r)
		})
	})
	if out := s.run(exitUnreachable, "doctor prod", "BROKEN RBAC", "may not create"); strings.Contains(string(out), "kubelet") {
		t.Errorf("the kubelet is blamed:\n%s", out)
	}
}

func TestTheDoctorSucceedsOnlyAfterARead(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{})
	s.editKubeconfig(func(k *testutil.Kubeconfig) {
		k.Server = s.front(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			if r.URL.Path != "/readyz" && !strings.HasSuffix(r.URL.Path, "/kube-system") {
				next.ServeHTTP(w, r)
				return
			}
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusForbidden)
			_ = json.NewEncoder(w).Encode(metav1.Status{
				TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, Status: metav1.StatusFailure, Reason: metav1.StatusReasonForbidden, Code: http.StatusForbidden,
			})
		})
	})
	s.run(exitUnhealthy, "doctor prod --no-etcd prod", "UNKNOWN etcd", "nothing has shown")
}
