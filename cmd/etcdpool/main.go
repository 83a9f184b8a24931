// Command etcdpool shows how the clusters of a management cluster, and their
// etcd, look to an operator. It changes nothing in any cluster. Installed as
// kubectl-etcdpool it is a kubectl plugin.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// exitCode is also the error of a command that has said all there is to say.
type exitCode int

const (
	exitHealthy exitCode = iota
	exitError
	exitUnhealthy
	exitUnreachable
)

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

// orNil makes an error of any code but exitHealthy.
func (c exitCode) orNil() error {
	if c == exitHealthy {
		return nil
	}
	return c
}

func main() {
	// The libraries would print what remote servers tell them.
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	// A closed terminal must leave no partial snapshot either, but nohup is obeyed.
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	code := run(ctx, os.Args, os.Stdout, os.Stderr)
	stop()
	os.Exit(int(code))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) exitCode {
	root := newRoot(strings.HasPrefix(filepath.Base(args[0]), "kubectl-"))
	root.SetArgs(args[1:])
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.ExecuteContext(ctx)
	if code, said := errors.AsType[exitCode](err); said || err == nil {
		return code
	}
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	_, _ = fmt.Fprintln(stderr, "error:", printable.Line(err.Error()))
	if _, unsafe := errors.AsType[*etcdadmin.UnsafeError](err); unsafe {
		return exitUnhealthy
	}
	if errors.Is(err, remoteerr.ErrConnection) {
		return exitUnreachable
	}
	return exitError
}

func newRoot(asPlugin bool) *cobra.Command {
	root := &cobra.Command{
		Use:   "etcdpool",
		Short: "Inspect the etcd of the clusters in a management cluster",
		Long: `Inspect the etcd of the clusters in a management cluster, with the credentials in
their Secrets. It changes nothing in any cluster.

Exit codes: 0 healthy, 1 the command could not run, 2 unhealthy, 3 unreachable.`,
		SilenceUsage: true, SilenceErrors: true,
	}
	if asPlugin {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl etcdpool"}
	}
	t := &target{kube: genericclioptions.NewConfigFlags(true)}
	t.addFlags(root.PersistentFlags())
	root.AddCommand(newStatus(t), newDoctor(t), newSnapshot(t))
	return root
}
