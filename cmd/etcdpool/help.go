package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const helpWidth = 100

// flagGroups sorts the flags that all commands share by what the user is doing. The flags that it leaves out are kubectl's.
var flagGroups = []struct {
	title string
	names []string
}{
	{"To choose a management cluster", []string{"kubeconfig", "context", "namespace"}},
	{"To say where its clusters have their etcd", []string{"etcd-endpoints", "no-etcd", "profiles"}},
	{"To work on a node, with no management cluster", []string{"standalone", "pki-dir", "cluster-kubeconfig"}},
	{"To reach any etcd, as etcdctl does", []string{"endpoints", "cacert", "cert", "key", "user", "password"}},
	{"To adjust any of these", []string{"distribution", "etcd-selector", "allow-exec", "dial-timeout"}},
}

// showHelp is the help of every command that has examples. fallback serves cobra's own commands.
func showHelp(fallback func(*cobra.Command, []string)) func(*cobra.Command, []string) {
	return func(command *cobra.Command, args []string) {
		if command.Example == "" {
			fallback(command, args)
			return
		}
		_, _ = io.WriteString(command.OutOrStdout(), helpText(command)) // cobra takes no error from here.
	}
}

func helpText(command *cobra.Command) string {
	var b strings.Builder
	section := func(title, body string) {
		if body != "" {
			b.WriteString("\n" + title + ":\n" + body)
		}
	}
	examples := strings.ReplaceAll(command.Example, "etcdpool ", command.Root().DisplayName()+" ")
	b.WriteString("Examples:\n" + examples + "\n\n" + cmp.Or(command.Long, command.Short+".") + "\n")

	var commands strings.Builder
	for _, sub := range command.Commands() {
		if sub.IsAvailableCommand() {
			fmt.Fprintf(&commands, "  %-12s%s\n", sub.Name(), sub.Short)
		}
	}
	section("Commands", commands.String())
	if command.Runnable() {
		section("Usage", "  "+command.UseLine()+"\n")
	}
	section("Flags", command.LocalNonPersistentFlags().FlagUsagesWrapped(helpWidth))

	shared := command.Root().PersistentFlags()
	var grouped, others []string
	for _, group := range flagGroups {
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		flags.SortFlags = false
		for _, name := range group.names {
			flags.AddFlag(shared.Lookup(name))
		}
		grouped = append(grouped, group.names...)
		section(group.title, strings.ReplaceAll(flags.FlagUsagesWrapped(helpWidth), " (default [])", ""))
	}
	shared.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden && !slices.Contains(grouped, flag.Name) {
			others = append(others, "--"+flag.Name)
		}
	})
	var lines strings.Builder
	for names := range slices.Chunk(others, 4) {
		lines.WriteString("      " + strings.Join(names, ", ") + "\n")
	}
	section("To reach the management cluster, as kubectl does", lines.String())
	return b.String()
}
