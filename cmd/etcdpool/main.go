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
	program, args := filepath.Base(args[0]), args[1:]
	// To complete a plugin's arguments, kubectl runs a program named kubectl_complete-<plugin>.
	// Under that name, turn the arguments into cobra's request for completions.
	if strings.HasPrefix(program, "kubectl_complete-") {
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	root := newRoot(m, strings.HasPrefix(program, "kubectl-"))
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

func newRoot(m machine, asPlugin bool) *cobra.Command {
	root := &cobra.Command{
		Use:   "etcdpool",
		Short: "Inspect the etcd of Kubernetes clusters",
		Long: `Inspect the etcd of the clusters in a management cluster, with the credentials in
their Secrets. It changes nothing in any cluster.

With no management cluster, leave out CLUSTER and pass --standalone, --pki-dir,
--cluster-kubeconfig, or etcdctl's --endpoints, --cacert, --cert, --key and
--password. Only then is --user etcd's user, and only then are these six also
read from ETCDCTL_*.

Exit codes: 0 healthy, 1 the command could not run, 2 unhealthy, 3 unreachable.`,
		Example: `  etcdpool status -A
  etcdpool doctor prod
  sudo etcdpool doctor --standalone
  sudo etcdpool snapshot --pki-dir /etc/kubernetes/pki etcd.db
  etcdpool status --endpoints http://127.0.0.1:2379 --user root`,
		SilenceUsage: true, SilenceErrors: true,
		PersistentPreRunE: refuseSwallowedLogin,
	}
	root.SetFlagErrorFunc(hideValues)
	if asPlugin {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl etcdpool"}
	}
	t := newTarget(m, root.PersistentFlags())
	completeFlag(root, "distribution", "kubeadm", "rke2", "k3s")
	root.AddCommand(newStatus(t), newDoctor(t), newSnapshot(t), newVersion())
	return root
}

// machine describes the host that the command runs on.
type machine struct {
	getenv func(string) string
	// stdin is read only for a password, and only if it is a terminal. It may be nil.
	stdin *os.File
	// pkiDirs are where control-plane nodes keep their certificates.
	pkiDirs []string
	// etcd is the address at which a control-plane node's own member listens.
	etcd string
}

func thisMachine() machine {
	return machine{
		getenv:  os.Getenv,
		stdin:   os.Stdin,
		pkiDirs: []string{"/etc/kubernetes/pki", "/var/lib/rancher/rke2/server/tls", "/var/lib/rancher/k3s/server/tls"},
		etcd:    "127.0.0.1:2379",
	}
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
			info, _ := debug.ReadBuildInfo()
			_, err := fmt.Fprintf(command.OutOrStdout(), "etcdpool %s, %s %s/%s\n", version(info), runtime.Version(), runtime.GOOS, runtime.GOARCH)
			return err
		},
	}
}

// version returns the main module's version, which names the commit. info may be nil.
func version(info *debug.BuildInfo) string {
	if info == nil || info.Main.Version == "" {
		return "(devel)"
	}
	return info.Main.Version
}
