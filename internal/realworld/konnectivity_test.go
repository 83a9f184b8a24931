//go:build real

package realworld

import (
	"errors"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// konnectivity carries an API server's connections to the kubelets, set up as Kubernetes documents it:
// the API server speaks gRPC to the server over a Unix socket, and the agent dials the server.
type konnectivity struct {
	server, agent *program
	// flag makes an API server use it.
	flag string
}

func startKonnectivity(t *testing.T) *konnectivity {
	folder, dir := located(t, "TEST_KONNECTIVITY"), t.TempDir()
	ca := testutil.Must(testutil.NewCA(testutil.CertOptions{}))
	serving, client := testutil.Must(ca.Server()), testutil.Must(ca.Client("agent"))
	caFile := write(t, dir, "ca.crt", ca.CertPEM)
	socket, agents, health := filepath.Join(dir, "socket"), testutil.ClosedAddr(t), testutil.ClosedAddr(t)
	spare := func() string { return port(testutil.ClosedAddr(t)) }

	k := &konnectivity{flag: "--egress-selector-config-file=" + settings{Dir: dir, Listen: socket}.render(t, "egress.yaml")}
	k.server = run(t, listens("unix", socket), filepath.Join(folder, "server"),
		"--mode=grpc", "--uds-name="+socket, "--delete-existing-uds-file", "--server-port=0",
		"--cluster-ca-cert="+caFile,
		"--cluster-cert="+write(t, dir, "server.crt", serving.CertPEM), "--cluster-key="+write(t, dir, "server.key", serving.KeyPEM),
		"--agent-bind-address=127.0.0.1", "--agent-port="+port(agents),
		"--health-bind-address=127.0.0.1", "--health-port="+port(health),
		"--admin-bind-address=127.0.0.1", "--admin-port="+spare())
	k.agent = run(t, hasAgent(health), filepath.Join(folder, "agent"),
		"--proxy-server-host=127.0.0.1", "--proxy-server-port="+port(agents), "--ca-cert="+caFile,
		"--agent-cert="+write(t, dir, "agent.crt", client.CertPEM), "--agent-key="+write(t, dir, "agent.key", client.KeyPEM),
		"--health-server-host=127.0.0.1", "--health-server-port="+spare(),
		"--admin-bind-address=127.0.0.1", "--admin-server-port="+spare())
	return k
}

// hasAgent returns a check that an agent has connected to the server with this health address.
func hasAgent(health string) func() error {
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	return func() error {
		resp, err := client.Get("http://" + health + "/readyz")
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return errors.New("the server has no agent")
		}
		return nil
	}
}
