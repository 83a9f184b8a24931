package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

const defaultDialTimeout = 10 * time.Second

// target is the flags that say where the clusters are and how they are reached.
type target struct {
	machine machine
	// program is the command's name as it was typed.
	program string
	// flags has every flag. The other two sets have the flags that belong to only one mode. --user is in neither: it is
	// kubectl's with a management cluster, and etcdctl's without.
	flags, managementOnly, standaloneOnly *pflag.FlagSet

	distribution string
	selector     string
	allowExec    []string
	dialTimeout  time.Duration

	kube          *genericclioptions.ConfigFlags
	etcdEndpoints []string
	noEtcd        []string
	profiles      string

	standalone standaloneFlags
}

func newTarget(m machine, program string, flags *pflag.FlagSet) *target {
	t := &target{
		machine: m, program: program, flags: flags, distribution: "kubeadm", kube: genericclioptions.NewConfigFlags(true),
		managementOnly: pflag.NewFlagSet("", pflag.ContinueOnError), standaloneOnly: pflag.NewFlagSet("", pflag.ContinueOnError),
	}
	flags.Var(keywordFlag{&t.distribution}, "distribution", "The kind of the clusters: kubeadm, rke2 or k3s")
	flags.StringVar(&t.selector, "etcd-selector", "", "The label selector of the etcd pods in kube-system, if it is not the distribution's")
	flags.Var(listFlag{&t.allowExec, splitPaths}, "allow-exec", "The exec `plugins` that a cluster's kubeconfig may run on this machine")
	flags.DurationVar(&t.dialTimeout, "dial-timeout", defaultDialTimeout, "How long to wait for each connection to a cluster")

	user := t.kube.AuthInfoName
	flags.StringVar(user, "user", "", "etcd's user, as NAME or NAME:PASSWORD. With a management cluster it is the kubeconfig's user")
	t.kube.AuthInfoName = nil // AddFlags then leaves the flag out.
	t.kube.AddFlags(t.managementOnly)
	t.kube.AuthInfoName = user
	t.managementOnly.Lookup("cache-dir").Hidden = true
	t.managementOnly.Var(listFlag{&t.etcdEndpoints, splitEndpoints}, "etcd-endpoints", "The `addresses` of CLUSTER's external etcd, which is reached with its Secrets")
	t.managementOnly.Var(listFlag{&t.noEtcd, splitList}, "no-etcd", "The clusters that have no etcd of yours, as `names` or patterns such as 'eks-*'")
	t.managementOnly.Var(singleFlag{&t.profiles}, "profiles", "A YAML `file` that says how each cluster of a mixed fleet is reached")
	t.standalone.add(t.standaloneOnly)
	flags.AddFlagSet(t.managementOnly)
	flags.AddFlagSet(t.standaloneOnly)
	return t
}

func (t *target) isStandalone() bool { return firstGiven(t.standaloneOnly) != "" }

func (t *target) policy() kubeconfig.Policy { return kubeconfig.Policy{AllowExec: t.allowExec} }

// args returns the check of a command's arguments. The first must be CLUSTER, which
// standalone mode leaves out. others is how many more arguments there must be.
func (t *target) args(others int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		switch {
		case !t.isStandalone():
			if err := cobra.ExactArgs(1+others)(command, args); err != nil {
				return fmt.Errorf("%w: the usage is %q, or --standalone in place of CLUSTER", err, command.Use)
			}
			return nil
		case len(args) > others && firstGiven(t.standaloneOnly) == "--password":
			return errors.New("--password works without a management cluster, so give no CLUSTER; for a managed cluster, name the password's Secret in --profiles")
		case len(args) > others:
			return fmt.Errorf("%s works without a management cluster, so give no CLUSTER. Put commas between addresses; for a managed cluster's external etcd, pass --etcd-endpoints",
				firstGiven(t.standaloneOnly))
		case len(args) < others:
			return fmt.Errorf("an argument is missing: the usage is %q", strings.Replace(command.Use, " CLUSTER", "", 1))
		default:
			return nil
		}
	}
}

func (t *target) open(ctx context.Context, stderr io.Writer) (*fleet, error) {
	if err := t.checkFlags(); err != nil {
		return nil, err
	}
	if t.isStandalone() {
		return t.openStandalone(ctx, stderr)
	}
	var rs rules
	if t.profiles != "" {
		data, err := readFile(ctx, typedPath(t.profiles))
		if err != nil {
			return nil, fmt.Errorf("--profiles: %w", err)
		}
		if rs, err = parseRules(data); err != nil {
			return nil, fmt.Errorf("--profiles %s: %w", t.profiles, err)
		}
	}
	m, err := openManagement(t.kube, rs)
	if err != nil {
		return nil, err
	}
	how := invocation{program: t.program, flags: t.given(t.flags, "etcd-endpoints"), endpoints: t.etcdEndpoints, kubectlFlags: t.kubectlFlags()}
	return newFleet(m, how, t.dialTimeout, func(key types.NamespacedName) plan { return t.complete(rs.find(key), key).plan(key, t.policy()) })
}

// given returns the flags of a set that are on the command line, as they can be typed again. It leaves out the named
// ones, and any that may hold a credential.
func (t *target) given(flags *pflag.FlagSet, except ...string) (args []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		secret := flag.Name == "password" || flag.Name == "token" || flag.Name == "server" && strings.Contains(flag.Value.String(), "@")
		if flag.Changed && !secret && !slices.Contains(except, flag.Name) {
			for _, value := range valuesOf(flag) {
				args = append(args, "--"+flag.Name+"="+value)
			}
		}
	})
	return args
}

// kubectlFlags returns the flags with which kubectl reaches the management cluster.
func (t *target) kubectlFlags() []string {
	return t.given(t.flags, "namespace", "etcd-endpoints", "no-etcd", "profiles", "standalone", "distribution", "etcd-selector", "allow-exec", "dial-timeout")
}

// complete applies the flags to a cluster's rule.
func (t *target) complete(r rule, key types.NamespacedName) rule {
	if r.Distribution == "" {
		r.Distribution, r.Selector = t.distribution, cmp.Or(r.Selector, t.selector)
	}
	if len(t.etcdEndpoints) > 0 {
		r.Endpoints, r.Hosted, r.NoEtcd = t.etcdEndpoints, nil, false
	}
	r.NoEtcd = r.NoEtcd || slices.ContainsFunc(t.noEtcd, func(pattern string) bool { return matches(strings.ToLower(pattern), key) })
	return r
}

// with runs a command on one cluster.
func (t *target) with(command *cobra.Command, args []string, run func(*fleet, types.NamespacedName) error) error {
	f, err := t.open(command.Context(), command.ErrOrStderr())
	if err != nil {
		return err
	}
	defer f.Close()
	key, err := f.clusterKey(command.Context(), args)
	if err != nil {
		return err
	}
	return run(f, key)
}

// completionWait is how long a shell may be held up by the management cluster.
const completionWait = 5 * time.Second

// completeCluster offers the clusters' names for the first argument. For all other arguments, and in standalone mode,
// it offers nothing and returns the parameter "then" as the shell's directive.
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
		keys, _ := f.management.clusters(ctx, splitName(typed, f.management.namespace).Namespace) // Completion cannot show an error.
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

// addCompletion adds cobra's completion command. Set root's output first: cobra captures it at this point.
func addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	if command, _, err := root.Find([]string{"completion"}); err == nil {
		// cobra checks the arguments only of a runnable command, so set RunE to make an unknown shell an error.
		command.RunE = func(command *cobra.Command, _ []string) error { return command.Help() }
	}
}

// completeFlag offers a flag's values.
func completeFlag(command *cobra.Command, flag string, values ...string) {
	// It fails only for a flag that is not defined.
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
}
