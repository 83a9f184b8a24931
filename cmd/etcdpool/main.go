// Command etcdpool shows how Kubernetes clusters and their etcd look to an
// operator, through a management cluster or with none. It changes nothing in any
// cluster. Installed as kubectl-etcdpool it is a kubectl plugin.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// exitCode is the process's exit status. A command returns it as an error when there is no message left to print.
type exitCode int

const (
	exitHealthy exitCode = iota
	exitError
	exitUnhealthy
	exitUnreachable
)

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

// orNil returns nil for exitHealthy, and any other code as an error.
func (c exitCode) orNil() error {
	if c == exitHealthy {
		return nil
	}
	return c
}

func main() {
	// Silence the libraries' logs, which would print text that remote servers have sent.
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	// Catch SIGHUP too, so that closing the terminal leaves no partial snapshot. Under nohup it stays ignored.
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	code := run(ctx, thisMachine(), os.Args, os.Stdout, os.Stderr)
	stop()
	os.Exit(int(code))
}

func run(ctx context.Context, m machine, args []string, stdout, stderr io.Writer) exitCode {
	program, args := args[0], args[1:]
	// To complete a plugin's arguments, kubectl runs a program named kubectl_complete-<plugin>.
	// Under that name, turn the arguments into cobra's request for completions.
	if strings.HasPrefix(filepath.Base(program), "kubectl_complete-") {
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	root := newRoot(m, program)
	stdout, stderr = interruptible{ctx, stdout}, interruptible{ctx, stderr}
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	addCompletion(root)
	err := root.ExecuteContext(ctx)
	if code, said := errors.AsType[exitCode](err); said || err == nil {
		return code
	}
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	say(stderr, "error: "+ownWords.Replace(hideStrayWord(err, args).Error()))
	if _, unsafe := errors.AsType[*etcdadmin.UnsafeError](err); unsafe {
		return exitUnhealthy
	}
	if errors.Is(err, remoteerr.ErrConnection) {
		return exitUnreachable
	}
	return exitError
}

func newRoot(m machine, program string) *cobra.Command {
	root := &cobra.Command{
		Use:   "etcdpool",
		Short: "Inspect the etcd of Kubernetes clusters",
		Example: `  etcdpool status -A                           # every cluster of a management cluster
  etcdpool doctor prod                         # what is broken, and the commands that mend it
  sudo etcdpool doctor --standalone            # on a control-plane node
  sudo etcdpool snapshot --standalone etcd.db  # also with no quorum
  etcdpool status --endpoints http://10.0.0.1:2379 --user root`,
		Long: `Inspect the etcd of Kubernetes clusters. It changes nothing in any cluster.

Name a CLUSTER to use its Secrets in a management cluster. With no management cluster, pass
--standalone or etcdctl's flags instead. Only then is ETCDCTL_* read.

Exit codes: 0 healthy, 1 the command could not run, 2 not shown to be healthy, 3 unreachable.`,
		Version:      versionLine(),
		SilenceUsage: true, SilenceErrors: true,
		PersistentPreRunE: refuseMissingValues,
	}
	root.SetVersionTemplate("{{.Version}}")
	root.SetFlagErrorFunc(hideValues)
	root.SetHelpFunc(showHelp(root.HelpFunc()))
	if strings.HasPrefix(filepath.Base(program), "kubectl-") {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl etcdpool"}
	}
	t := newTarget(m, program, root.PersistentFlags())
	completeFlag(root, "distribution", "kubeadm", "rke2", "k3s")
	root.AddCommand(newStatus(t), newDoctor(t), newSnapshot(t), newVersion())
	addEtcdctlCommands(root)
	return root
}

// pipeGrace is how long a read or a write may go on after an interrupt.
const pipeGrace = time.Second

// untilInterrupted runs a read or a write, which takes no context and on a pipe may never end. It stops waiting
// pipeGrace after ctx ends. The goroutine that makes the call may then last until the command exits.
func untilInterrupted[T int | []byte](ctx context.Context, call func() (T, error)) (nothing T, _ error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call()
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
	}
	select {
	case r := <-done:
		return r.value, r.err
	case <-time.After(pipeGrace):
		return nothing, ctx.Err()
	}
}

// interruptible is a writer that gives up after an interrupt, so that a stalled reader cannot keep the command running.
type interruptible struct {
	ctx  context.Context
	next io.Writer
}

func (w interruptible) Write(data []byte) (int, error) {
	data = bytes.Clone(data) // The write may outlast this call.
	return untilInterrupted(w.ctx, func() (int, error) { return w.next.Write(data) })
}

func newVersion() *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Show the command's own version",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(command *cobra.Command, _ []string) error {
			_, err := io.WriteString(command.OutOrStdout(), versionLine())
			return err
		},
	}
}

func versionLine() string {
	info, _ := debug.ReadBuildInfo()
	return fmt.Sprintf("etcdpool %s, %s %s/%s\n", version(info), runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// version returns the main module's version, which names the commit. info may be nil.
func version(info *debug.BuildInfo) string {
	if info == nil || info.Main.Version == "" {
		return "(devel)"
	}
	return info.Main.Version
}
