package main

import (
	"context"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// completionWait is how long a shell may be held up by the management cluster.
const completionWait = 5 * time.Second

// completeCluster offers the clusters' names for the first argument. then is for
// all other arguments.
func (t *target) completeCluster(then cobra.ShellCompDirective) cobra.CompletionFunc {
	return func(command *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) > 0 || t.isStandalone() {
			return nil, then
		}
		ctx, cancel := context.WithTimeout(command.Context(), completionWait)
		defer cancel()
		f, err := t.open(ctx, io.Discard)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		defer f.Close()
		keys, _ := f.management.clusters(ctx, splitName(typed, f.management.namespace).Namespace) // A prompt has no room for an error.
		var names []cobra.Completion
		for _, key := range keys {
			name := key.Name
			if strings.Contains(typed, "/") {
				name = key.String()
			}
			if strings.HasPrefix(name, typed) {
				names = append(names, printable.Line(name))
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

// addCompletion adds cobra's command, which writes to the output that root has now.
func addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	if command, _, err := root.Find([]string{"completion"}); err == nil {
		// Only a command that can run refuses an unknown shell.
		command.RunE = func(command *cobra.Command, _ []string) error { return command.Help() }
	}
}

// completeFlag offers a flag's values.
func completeFlag(command *cobra.Command, flag string, values ...string) {
	// It fails only for a flag that is not defined.
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
}
