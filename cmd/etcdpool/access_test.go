package main

import (
	"context"
	"errors"
	"io"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const (
	// secretWord is in every password of these tests, and shell.run fails if any output has it.
	secretWord = "hunter2"
	// password has a colon, as the password in NAME:PASSWORD may.
	password = secretWord + ":x"
)

// configureEtcd has testutil start its first member, at which it sets a variable of etcd's that every member reads.
var configureEtcd = sync.OnceFunc(func() { testutil.Must(testutil.NewEtcd(context.Background(), testutil.EtcdOptions{})).Close() })

// startEtcd starts a member that asks for no client certificate, and returns its host and port. With a nil CA it serves
// plain HTTP. With authentication it has the user root, and the user guest who has no role.
func startEtcd(t *testing.T, ca *testutil.CA, authentication bool, changes ...func(*embed.Config)) string {
	t.Helper()
	configureEtcd()
	dir, config := t.TempDir(), embed.NewConfig()
	client, peer := []url.URL{{Scheme: "http", Host: testutil.ClosedAddr(t)}}, []url.URL{{Scheme: "http", Host: testutil.ClosedAddr(t)}}
	if ca != nil {
		pair := testutil.Must(ca.Server())
		client[0].Scheme = "https"
		config.ClientTLSInfo = transport.TLSInfo{CertFile: writeFile(t, dir, "crt", pair.CertPEM), KeyFile: writeFile(t, dir, "key", pair.KeyPEM)}
	}
	config.ListenClientUrls, config.AdvertiseClientUrls, config.ListenPeerUrls, config.AdvertisePeerUrls = client, client, peer, peer
	config.Dir, config.InitialCluster = filepath.Join(dir, "data"), config.InitialClusterFromName(config.Name)
	config.TickMs, config.ElectionMs, config.BcryptCost, config.UnsafeNoFsync, config.EnableGRPCGateway = 20, 100, 4, true, false
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	for _, change := range changes {
		change(config)
	}
	etcd := testutil.Must(embed.StartEtcd(config))
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()
	if ctx, server := t.Context(), etcd.Server; authentication {
		testutil.Must(server.UserAdd(ctx, &pb.AuthUserAddRequest{Name: "root", Password: password}))
		testutil.Must(server.UserAdd(ctx, &pb.AuthUserAddRequest{Name: "guest", Password: password}))
		testutil.Must(server.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: "root", Role: "root"}))
		testutil.Must(server.AuthEnable(ctx, &pb.AuthEnableRequest{}))
	}
	return config.ListenClientUrls[0].Host
}

// firstFrame runs a watch, interrupts it at its first output, and returns that.
func (sh *shell) firstFrame(want exitCode, args string) string {
	sh.t.Helper()
	ctx, interrupt := context.WithTimeout(sh.t.Context(), time.Minute)
	defer interrupt()
	frames, output := io.Pipe()
	code := make(chan exitCode, 1)
	go func() {
		code <- sh.call(ctx, args, output, io.Discard)
		_ = output.Close()
	}()
	frame := make([]byte, 4096)
	n, _ := frames.Read(frame) // The exit code shows a failure.
	interrupt()
	testutil.Must(io.Copy(io.Discard, frames))
	if got := <-code; got != want {
		sh.t.Errorf("%s: %v, want %v", args, got, want)
	}
	return string(frame[:n])
}

func TestStandaloneReachesAnyEtcd(t *testing.T) {
	t.Parallel()
	ca := newCA()
	cacert := writeFile(t, t.TempDir(), "ca.crt", ca.CertPEM)
	open, plain, secure := "http://"+startEtcd(t, nil, false), "http://"+startEtcd(t, nil, true), startEtcd(t, ca, true)
	for name, tc := range map[string]struct {
		flags string
		env   map[string]string
		says  string
	}{
		"plain HTTP":     {flags: "--endpoints " + open, says: "at " + open + " (--endpoints), with no TLS"},
		"a CA alone":     {flags: "--endpoints " + startEtcd(t, ca, false) + " --cacert " + cacert, says: "with no client certificate"},
		"NAME:PASSWORD":  {flags: "--endpoints " + plain + " --user root:" + password, says: "with no TLS, and the password from --user"},
		"TLS and a user": {flags: "--endpoints " + secure + " --cacert " + cacert + " --user root --password " + password, says: "the password from --password"},
		"variables": {
			flags: "--standalone", says: "with no client certificate, and the password from ETCDCTL_PASSWORD",
			env: map[string]string{"ETCDCTL_ENDPOINTS": secure, "ETCDCTL_CACERT": cacert, "ETCDCTL_USER": "root", "ETCDCTL_PASSWORD": password},
		},
		"variables that do not apply": {
			flags: "--endpoints " + open, says: "warning: ETCDCTL_PASSWORD is not used",
			env: map[string]string{"ETCDCTL_CACERT": cacert, "ETCDCTL_PASSWORD": password},
		},
	} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			sh.env, sh.common = tc.env, strings.Fields(tc.flags)
			sh.run(exitHealthy, "status", "standalone/etcd is Healthy", tc.says)
			sh.run(exitHealthy, "doctor --compare-data", "ok expiry", "ok connection", "ok quorum", "ok data")
			sh.run(exitHealthy, "snapshot "+filepath.Join(t.TempDir(), "db"), "Saved")
			if frame := sh.firstFrame(exitHealthy, "status --watch"); !strings.Contains(frame, "is Healthy") {
				t.Errorf("the watch shows %q", frame)
			}
		})
	}
}

func TestTheWrongWayToEtcdIsNamed(t *testing.T) {
	t.Parallel()
	mutual := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	cacert := " --cacert " + writeFile(t, t.TempDir(), "ca.crt", mutual.CA().CertPEM)
	plain, secure := startEtcd(t, nil, true), startEtcd(t, mutual.CA(), true)
	for name, tc := range map[string]struct {
		flags         string
		cause, remedy string
	}{
		"a wrong password": {
			"http://" + plain + " --user root:" + secretWord, "with the password from --user: etcd refused the user or the password", "Check the user and the password",
		},
		"a user that is not split": {
			secure + cacert + " --user root:" + password + " --password " + password, "refused the user or the password", "all of --user is the name",
		},
		"no password":             {"http://" + plain, "was given no user and password", "Pass --user"},
		"no password over TLS":    {secure + cacert, "was given no user and password", "Pass --user"},
		"TLS to a plain server":   {plain + cacert, "plain HTTP, which needs http:// endpoints", "give --endpoints as http://"},
		"plain to a TLS server":   {"http://" + secure, "expects TLS", "give --endpoints as https://host:port, and pass --cacert"},
		"a certificate is wanted": {mutual.Endpoints()[0] + cacert, "certificate required", "pass --cert and --key"},
	} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			sh.common = strings.Fields("--endpoints " + tc.flags)
			report, _ := sh.run(exitUnreachable, "doctor", tc.cause, tc.remedy)
			status, _ := sh.run(exitUnreachable, "status", tc.cause)
			sh.run(exitUnreachable, "snapshot "+filepath.Join(t.TempDir(), "db"), tc.cause, tc.remedy)
			if strings.Count(report, "Remedy:") != 1 {
				t.Errorf("want one remedy in:\n%s", report)
			}
			for _, foreign := range []string{"Policy", "layout", "Layout", "Other members"} {
				if strings.Contains(report+status, foreign) {
					t.Errorf("%q is in:\n%s%s", foreign, report, status)
				}
			}
		})
	}

	// Any user may see the status, but only root the data.
	sh := newShell(t)
	sh.common = []string{"--endpoints", "http://" + plain, "--user", "guest:" + password}
	sh.run(exitUnhealthy, "doctor --compare-data", "ok quorum", "BROKEN data", "--user that has the role root")
	sh.run(exitError, "snapshot -", "permission denied", "--user that has the role root")
}

func TestOlderReleasesRefuseInOtherWords(t *testing.T) {
	t.Parallel()
	for refusal, want := range map[string]string{
		"rpc error: code = Unknown desc = auth: user name is empty": "Pass --user",
		"rpc error: code = Unknown desc = auth: permission denied":  "the role root",
		"open etcd.db: permission denied":                           "",
	} {
		if got := accessRemedy(errors.New(refusal), console{standalone: true}).text(); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%s: got %q, want %q", refusal, got, want)
		}
	}
}

func TestProfilesReachAnyEtcd(t *testing.T) {
	t.Parallel()
	s, ca := newSite(t, testutil.EtcdOptions{}), newCA()
	plain, secure := "http://"+startEtcd(t, nil, true), startEtcd(t, ca, true)
	s.store(
		testutil.TLSSecret(types.NamespacedName{Namespace: s.Key.Namespace, Name: "store"}, "etcd", ca.CertPEM, nil),
		&corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Namespace: s.Key.Namespace, Name: "store-root"},
			StringData: map[string]string{"password": password, "old": secretWord},
		},
	)
	const root = ", user: root, password: {secret: '{name}-root'}"
	for _, tc := range []struct {
		entry string
		code  exitCode
		says  string
	}{
		{"endpoints: ['" + plain + "']" + root, exitHealthy, "ok Secret " + s.Key.Namespace + "/store-root ok parsing"},
		{"endpoints: ['" + secure + "'], noClientCert: true" + root, exitHealthy, "store-etcd and " + s.Key.Namespace + "/store-root"},
		{"endpoints: ['" + secure + "']" + root, exitUnreachable, "BROKEN Secret"}, // A password does not waive the certificate.
		{"endpoints: ['" + plain + "']", exitUnreachable, "a user and a password in --profiles"},
		{"endpoints: ['" + plain + "'], user: root, password: {secret: store-root, key: old}", exitUnreachable, "the password in its Secret"},
		{"endpoints: ['" + plain + "'], user: root, password: {secret: gone}", exitUnreachable, "BROKEN Secret"},
	} {
		profiles := writeFile(t, t.TempDir(), "fleet.yaml", []byte("clusters: [{match: store, noAPIServer: true, "+tc.entry+"}]"))
		s.run(tc.code, "doctor store --profiles "+profiles, tc.says)
	}
	s.run(exitHealthy, "doctor prod --etcd-endpoints http://"+startEtcd(t, nil, false), "ok Secret none is needed", "ok quorum", "ok readiness")

	// With a management cluster, --user is still kubectl's.
	s.run(exitHealthy, "status prod --user user")
	s.shell().refuses(exitError, "status prod --user nobody", `"nobody" does not exist`)
	s.shell().refuses(exitError, "status --user root:"+password, "for etcd's user, pass --standalone")
}
