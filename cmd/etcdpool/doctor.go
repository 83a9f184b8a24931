package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// finding is a broken step.
type finding struct {
	cause  error
	remedy string
	code   exitCode
}

func broken(cause error, remedy string) *finding { return &finding{cause, remedy, exitUnreachable} }

// step returns what it saw, or what is broken.
type step struct {
	name  string
	check func(context.Context) (string, *finding)
}

func newDoctor(t *target) *cobra.Command {
	return &cobra.Command{
		Use:   "doctor CLUSTER",
		Short: "Walk the way to a cluster's etcd, and name the first broken step",
		Args:  cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			return t.with(command.Context(), args[0], func(f *fleet, key types.NamespacedName) error {
				return walk(command.Context(), command.OutOrStdout(), (&examination{fleet: f, key: key}).steps())
			})
		},
	}
}

func walk(ctx context.Context, w io.Writer, steps []step) error {
	for _, s := range steps {
		saw, found := s.check(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if found != nil {
			_, _ = fmt.Fprintf(w, "BROKEN  %-15s %s\n\nRemedy: %s\n", s.name, errorText(found.cause), printable.Line(found.remedy))
			return found.code // It says more than a failed write would.
		}
		if _, err := fmt.Fprintf(w, "ok      %-15s %s\n", s.name, printable.Line(saw)); err != nil {
			return err
		}
	}
	return nil
}
