//go:build real

package realworld

import (
	"crypto/rand"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// A gateway is a real program between a pool and an API server.
type gateway struct {
	*program
	// way has the address and the trust that lead through the gateway, and no credentials.
	way testutil.Kubeconfig
	// endsTLS is set if no client certificate can reach the API server.
	endsTLS bool
}

// A route is a way to an API server. start puts a gateway before the address backend, which serves under ca.
type route struct {
	name  string
	start func(t *testing.T, backend string, ca *testutil.CA) gateway
}

var (
	direct          = route{"direct", startNothing}
	nginxHTTP1      = route{"nginx-http1", nginxProxy(nginxOptions{})}
	nginxUnbuffered = route{"nginx-unbuffered", nginxProxy(nginxOptions{Unbuffered: true})}
	nginxHTTP2      = route{"nginx-http2", nginxProxy(nginxOptions{HTTP2: true})}
	nginxStream     = route{"nginx-stream", startNginxStream}
	traefikHTTP     = route{"traefik-http", startTraefikHTTP}
	traefikTCP      = route{"traefik-tcp", startTraefikTCP}
	squid           = route{"squid", startSquid}
)

// routes are the ordinary ways to an API server.
var routes = []route{direct, nginxHTTP1, nginxUnbuffered, nginxHTTP2, nginxStream, traefikHTTP, traefikTCP, squid}

func startNothing(_ *testing.T, backend string, ca *testutil.CA) gateway {
	return gateway{way: testutil.Kubeconfig{Server: "https://" + backend, CA: ca.CertPEM}}
}

// passingTLS returns the settings of a gateway that passes TLS through, and the way to it.
func passingTLS(t *testing.T, backend string, ca *testutil.CA) (settings, testutil.Kubeconfig) {
	s := settings{Dir: t.TempDir(), Debian: located(t, "TEST_DEBIAN"), Listen: testutil.ClosedAddr(t), Backend: backend}
	return s, testutil.Kubeconfig{Server: "https://" + s.Listen, CA: ca.CertPEM}
}

// endingTLS is passingTLS for a gateway that serves under a CA of its own.
func endingTLS(t *testing.T, backend string, ca *testutil.CA) (settings, testutil.Kubeconfig) {
	own := testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	pair := testutil.Must(own.Server())
	s, way := passingTLS(t, backend, own)
	s.Cert, s.Key = write(t, s.Dir, "tls.crt", pair.CertPEM), write(t, s.Dir, "tls.key", pair.KeyPEM)
	s.BackendCA = write(t, s.Dir, "backend.crt", ca.CertPEM)
	return s, way
}

func nginxProxy(options nginxOptions) func(*testing.T, string, *testutil.CA) gateway {
	return func(t *testing.T, backend string, ca *testutil.CA) gateway {
		s, way := endingTLS(t, backend, ca)
		s.nginxOptions = options
		return gateway{program: runNginx(t, s, "nginx-http.conf"), way: way, endsTLS: true}
	}
}

func startNginxStream(t *testing.T, backend string, ca *testutil.CA) gateway {
	s, way := passingTLS(t, backend, ca)
	return gateway{program: runNginx(t, s, "nginx-stream.conf"), way: way}
}

func runNginx(t *testing.T, s settings, config string) *program {
	return run(t, listens("tcp", s.Listen), s.fromDebian("nginx", "-p", s.Dir, "-c", s.render(t, config))...)
}

func startTraefikHTTP(t *testing.T, backend string, ca *testutil.CA) gateway {
	s, way := endingTLS(t, backend, ca)
	return gateway{program: runTraefik(t, s, "traefik-http.yaml"), way: way, endsTLS: true}
}

func startTraefikTCP(t *testing.T, backend string, ca *testutil.CA) gateway {
	s, way := passingTLS(t, backend, ca)
	return gateway{program: runTraefik(t, s, "traefik-tcp.yaml"), way: way}
}

// runTraefik waits for the routes too. traefik listens before it has read them, and serves a made-up certificate meanwhile.
func runTraefik(t *testing.T, s settings, routes string) *program {
	routed := func() error {
		conn, err := tls.Dial("tcp", s.Listen, &tls.Config{InsecureSkipVerify: true})
		if err != nil {
			return err
		}
		defer conn.Close()
		if strings.HasPrefix(conn.ConnectionState().PeerCertificates[0].Subject.CommonName, "TRAEFIK") {
			return errors.New("traefik has no routes yet")
		}
		return nil
	}
	return run(t, routed, located(t, "TEST_TRAEFIK"),
		"--global.checkNewVersion=false", "--global.sendAnonymousUsage=false",
		"--entryPoints.kubernetes.address="+s.Listen, "--providers.file.filename="+s.render(t, routes))
}

func startSquid(t *testing.T, backend string, ca *testutil.CA) gateway {
	s, way := passingTLS(t, backend, ca)
	way.Server, way.ProxyURL = "https://"+backend, "http://"+s.Listen

	// squid names its shared memory after the service, and leaves it behind when it is killed.
	service := "etcdpool" + rand.Text()[:16]
	t.Cleanup(func() {
		for _, segment := range testutil.Must(filepath.Glob("/dev/shm/" + service + "-*")) {
			testutil.NoError(t, os.Remove(segment))
		}
	})
	config := s.render(t, "squid.conf")
	command := s.fromDebian("squid", "-N", "-d", "1", "-n", service, "-f", config)
	if os.Geteuid() == 0 {
		// If squid gave up root by itself, the kernel would no longer kill it with the test.
		command = append([]string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL"}, command...)
		for _, path := range []string{config, s.Dir, filepath.Dir(s.Dir)} {
			testutil.NoError(t, os.Chmod(path, 0o755))
		}
	}
	return gateway{program: run(t, listens("tcp", s.Listen), command...), way: way}
}

// fromDebian returns the command that runs an unpacked program with its unpacked libraries.
func (s settings) fromDebian(name string, args ...string) []string {
	libraries := testutil.Must(filepath.Glob(filepath.Join(s.Debian, "usr/lib/*-linux-*")))
	return append([]string{"env", "LD_LIBRARY_PATH=" + strings.Join(libraries, ":"), filepath.Join(s.Debian, "usr/sbin", name)}, args...)
}
