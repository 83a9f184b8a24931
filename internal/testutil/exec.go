package testutil

import (
	"context"
	"io"
	"net/http"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
)

// A Process is a command that a kubelet has been asked to run.
type Process struct {
	Container      string
	Args           []string
	Stdin          io.Reader // nil if there is none
	Stdout, Stderr io.Writer
}

// A Shell runs a process. ctx ends when the kubelet is closed. For an exit code,
// it returns a CodeExitError of k8s.io/utils/exec.
type Shell func(ctx context.Context, p Process) error

// SetShell chooses what runs commands. With none, each succeeds at once.
func (k *Kubelet) SetShell(shell Shell) { k.set(func() { k.shell = shell }) }

func (k *Kubelet) exec(w http.ResponseWriter, r *http.Request) {
	opts, err := remotecommand.NewOptions(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	var shell Shell
	k.set(func() { shell = k.shell })
	remotecommand.ServeExec(w, r, shell, r.PathValue("pod"), "", r.PathValue("container"), r.URL.Query()["command"], opts,
		streamIdle, streamCreation, remotecommand.SupportedStreamingProtocols)
}

// ExecInContainer implements the runtimes' Executor.
func (s Shell) ExecInContainer(ctx context.Context, _, _, container string, args []string,
	in io.Reader, out, errOut io.WriteCloser, _ bool, _ <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	if s == nil {
		return nil
	}
	return s(ctx, Process{Container: container, Args: args, Stdin: in, Stdout: out, Stderr: errOut})
}
