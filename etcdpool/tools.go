package etcdpool

import (
	"context"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/apicache"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// StableConfig returns a configuration from which to build any of client-go's
// clients: dynamic, discovery, metadata or generated. It does no I/O, holds no
// credentials, and is the caller's to change.
//
// Those clients are like the pool's own. They follow rotations and moves, share the
// cluster's connection and rate limit, send a mutation at most once, give typed
// errors, and fail with the reason Closed once the cluster is forgotten. Their
// informers are client-go's, which serve old data in an outage and may list again
// after it. A request other than a watch or a log has APITimeout to finish.
//
// The configuration's Host is made up, and differs for each cluster. A tool that would dial the Host itself, as
// client-go's exec and port-forward do, fails at once: use [Pool.Exec] or [Pool.DialPod]. To give another process a
// kubeconfig, use [Pool.RESTConfig].
//
// You may set its user agent, impersonation or wrappers, but no TLS option. Redirects are not followed. A resumed
// watch can end with 410 Gone, as for [Pool.Clientset]. Stop your informers when the cluster is forgotten.
func (p *Pool) StableConfig(key types.NamespacedName) *rest.Config {
	h := p.reserveHandle(key)
	return apicache.StableConfig(key, p.options.UserAgent, apicache.Parts{
		API: h.api, Scheme: p.options.Scheme, Mapper: h.mapper, Cache: h.cache, Client: h.client, LiveClient: h.liveClient,
	})
}

// ExecOptions say what [Pool.Exec] runs. The command has no terminal.
type ExecOptions struct {
	// Command is the program and its arguments, which no shell interprets. They travel in the request's URL, so audit
	// logs show them. They may take up at most 512 KiB of the URL.
	Command []string
	// Container may be empty if the pod has only one.
	Container string
	// Stdin is the command's input. Default: none. Exec does not wait for a Read
	// that is under way when the command ends.
	Stdin io.Reader
	// Stdout and Stderr get the command's output. The goroutine that called Exec writes to both, so they may be the
	// same writer. Nothing interrupts a Write. Default: the output is dropped.
	Stdout, Stderr io.Writer
	// AllowFalseSuccess lets a command with Stdin run over a WebSocket if a gateway or RBAC refuses SPDY. Over a
	// WebSocket the API server reports success even if its own connection to the kubelet is cut during the command, so
	// check the command's output. Default: such a command is refused before it starts.
	AllowFalseSuccess bool
}

// Exec runs a command in a pod, at most once, and blocks until it has ended.
//
// It returns nil only if the far end has reported the exit code 0. Another code gives a CodeExitError of
// k8s.io/client-go/util/exec, and a command that the runtime could not run gives a StatusError. A failure to get
// through gives a connection error as from [Pool.DialPod], and so does a stream that breaks. The connection error has
// MaybeSent set if the command may have started.
//
// Only ctx limits how long the command runs. When ctx ends, Exec returns and closes the stream, but most runtimes leave
// the command running.
//
// It asks for SPDY, and for a WebSocket if a gateway or RBAC turns that down: see [ExecOptions.AllowFalseSuccess]. A
// command with no Stdin also ends when pings go unanswered for twice ProbeInterval plus ProbeTimeout. If a command
// ends with much of its input unread, the far end may reset the stream before the output and the exit code have come.
func (p *Pool) Exec(ctx context.Context, key, pod types.NamespacedName, options ExecOptions) error {
	command := stream.Command{
		Pod: pod, Container: options.Container, Args: options.Command,
		Stdin: options.Stdin, Stdout: options.Stdout, Stderr: options.Stderr, AllowFalseSuccess: options.AllowFalseSuccess,
	}
	if err := command.Check(); err != nil {
		return fmt.Errorf("etcdpool: Exec: %w", err)
	}
	a, err := p.use(key, remoteerr.APIServer)
	if err != nil {
		return err
	}
	return a.api.Exec(ctx, command)
}
