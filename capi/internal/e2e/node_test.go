//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// balancer is the address of the workload cluster's HAProxy.
const balancer = "10.88.0.1:6443"

// node is a machine of hack/e2e. They are numbered from 1, and no number is used twice.
type node int

func (n node) name() string    { return fmt.Sprintf("cp-%d", n) }
func (n node) etcdURL() string { return fmt.Sprintf("https://10.88.0.%d:2379", 10+n) }

func namesOf(nodes []node) (names []string) {
	for _, n := range nodes {
		names = append(names, n.name())
	}
	return names
}

// do runs a verb of hack/e2e/node.sh.
func (n node) do(ctx context.Context, verb string, args ...string) error {
	log, err := os.Create(inSandbox("state", n.name()+"-"+verb+".log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.CommandContext(ctx, inSandbox("scripts", "node.sh"), append([]string{verb, n.name()}, args...)...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Run(); err != nil {
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("node.sh %s %s: %w\n%s", verb, n.name(), err, output)
	}
	return nil
}

// root returns a path that leads to the node's own /.
func (n node) root() (string, error) {
	pid, err := os.ReadFile(inSandbox("state", n.name(), "pid"))
	return "/proc/" + string(bytes.TrimSpace(pid)) + "/root", err
}

// etcdState is what one member says of itself and of its cluster.
type etcdState struct {
	version  string
	leads    bool
	voters   []string // sorted
	learners int
}

// askEtcd goes straight to the node's member.
func (n node) askEtcd(ctx context.Context) (state etcdState, _ error) {
	pki := inSandbox("state", n.name(), "etc/kubernetes/pki/etcd")
	config, err := transport.TLSInfo{
		TrustedCAFile: pki + "/ca.crt", CertFile: pki + "/healthcheck-client.crt", KeyFile: pki + "/healthcheck-client.key",
	}.ClientConfig()
	if err != nil {
		return state, err
	}
	etcd, err := testutil.NewAdmin(config, n.etcdURL())
	if err != nil {
		return state, err
	}
	defer etcd.Close()
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), 10*time.Second)
	defer cancel()
	list, err := etcd.MemberList(ctx)
	if err != nil {
		return state, err
	}
	for _, member := range list.Members {
		if member.IsLearner {
			state.learners++
		} else {
			state.voters = append(state.voters, member.Name)
		}
	}
	slices.Sort(state.voters)
	status, err := etcd.Status(ctx, n.etcdURL())
	if err != nil {
		return state, err
	}
	state.version, state.leads = status.Version, status.Leader == status.Header.MemberId
	return state, nil
}

// tunnelsOpened counts the port-forwards that the API servers have ever accepted, by their audit logs.
func tunnelsOpened() (count int) {
	for _, path := range testutil.Must(filepath.Glob(inSandbox("state", "cp-*", "log/audit/tunnels.log"))) {
		count += strings.Count(string(testutil.Must(os.ReadFile(path))), `"code":101`)
	}
	return count
}
