//go:build e2e

package e2e

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/exec"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// runsCommands runs etcd itself, the only program in its image, on both protocols.
func runsCommands(t *testing.T, c *cluster, o *operator) {
	behindGateway, err := etcdpool.New(etcdpool.Options{
		Credentials: c.secrets(t), WrapTransport: func(next http.RoundTripper) http.RoundTripper { return noSPDY{next} },
	})
	must(t, "make a pool", err)
	defer behindGateway.Close()

	pod := types.NamespacedName{Namespace: metav1.NamespaceSystem, Name: "etcd-" + c.nodes[0].name}
	for protocol, pool := range map[string]*etcdpool.Pool{"SPDY": o.pool, "WebSocket": behindGateway} {
		for _, tc := range []struct {
			command, stdin, stdout, stderr string
			code                           int
		}{
			{command: "etcd --version", stdout: "etcd Version: 3."},
			{command: "etcd --no-such-flag", stderr: "-no-such-flag", code: 2},
			{command: "etcd --config-file /dev/stdin", stdin: "listen-peer-urls: from-the-input\n", stderr: "from-the-input", code: 1},
		} {
			var stdout, stderr strings.Builder
			options := etcdpool.ExecOptions{Command: strings.Fields(tc.command), Stdout: &stdout, Stderr: &stderr, AllowFalseSuccess: true}
			if tc.stdin != "" {
				options.Stdin = strings.NewReader(tc.stdin)
			}
			err := pool.Exec(bounded(t), key, pod, options)
			exit, exited := errors.AsType[exec.CodeExitError](err)
			if err != nil && !exited || exit.Code != tc.code || !strings.Contains(stdout.String(), tc.stdout) || !strings.Contains(stderr.String(), tc.stderr) {
				t.Errorf("%s, %s: got %v, %.200q and %.400q", protocol, tc.command, err, &stdout, &stderr)
			}
		}
		err := pool.Exec(bounded(t), key, pod, etcdpool.ExecOptions{Command: []string{"no-such-program"}})
		if !apierrors.IsInternalError(err) {
			t.Errorf("%s: a program that is not there gave %v", protocol, err)
		}
	}
}

// noSPDY does what a gateway does that carries only WebSockets.
type noSPDY struct{ next http.RoundTripper }

func (g noSPDY) RoundTrip(r *http.Request) (*http.Response, error) {
	if strings.HasPrefix(r.Header.Get("Upgrade"), "SPDY") {
		return &http.Response{StatusCode: http.StatusBadRequest, Request: r}, nil
	}
	return g.next.RoundTrip(r)
}
