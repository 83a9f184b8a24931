package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// parallelClusters bounds the sockets that a status of a large fleet holds.
const parallelClusters = 64

func newStatus(t *target) *cobra.Command {
	var all bool
	var output string
	command := &cobra.Command{
		Use:   "status [CLUSTER]",
		Short: "Show a cluster's etcd members, or every cluster in the namespace",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			switch {
			case output != "" && output != "json" && output != "yaml":
				return fmt.Errorf("unknown --output %q: it is json or yaml", output)
			case all && len(args) > 0:
				return errors.New("give either a cluster or --all-namespaces")
			}
			f, err := t.open()
			if err != nil {
				return err
			}
			defer f.Close()
			keys, err := f.chosen(command.Context(), args, all)
			if err != nil {
				return err
			}
			summaries := f.inspect(command.Context(), keys)
			if err := command.Context().Err(); err != nil {
				return err
			}
			if err := printStatus(command.OutOrStdout(), summaries, output, len(args) > 0); err != nil {
				return err
			}
			worst := exitHealthy
			for _, s := range summaries {
				worst = max(worst, s.code)
			}
			return worst.orNil()
		},
	}
	command.Flags().BoolVarP(&all, "all-namespaces", "A", false, "Show the clusters of all namespaces")
	command.Flags().StringVarP(&output, "output", "o", "", "Print json or yaml in place of a table")
	return command
}

func (f *fleet) chosen(ctx context.Context, args []string, allNamespaces bool) ([]types.NamespacedName, error) {
	if len(args) > 0 {
		key, err := f.key(ctx, args[0])
		return []types.NamespacedName{key}, err
	}
	namespace, where := f.namespace, "the namespace "+f.namespace
	if allNamespaces {
		namespace, where = "", "any namespace"
	}
	keys, err := f.clusters(ctx, namespace)
	if err == nil && len(keys) == 0 {
		err = fmt.Errorf("found no Secret named <cluster>-kubeconfig in %s", where)
	}
	return keys, err
}

func (f *fleet) inspect(ctx context.Context, keys []types.NamespacedName) []clusterSummary {
	admin, summaries := etcdadmin.New(f), make([]clusterSummary, len(keys))
	var group errgroup.Group
	group.SetLimit(parallelClusters)
	for i, key := range keys {
		group.Go(func() error {
			defer f.Forget(key)
			report, err := admin.Inspect(ctx, key)
			summaries[i] = summarise(key, report, err)
			return nil
		})
	}
	_ = group.Wait() // Errors are findings.
	return summaries
}

func printStatus(w io.Writer, summaries []clusterSummary, output string, single bool) error {
	var out bytes.Buffer
	switch {
	case output != "":
		data, err := json.MarshalIndent(map[string][]clusterSummary{"clusters": summaries}, "", "  ")
		data = append(data, '\n')
		if err == nil && output == "yaml" {
			data, err = yaml.JSONToYAML(data)
		}
		if err != nil {
			return err
		}
		out.Write(data)
	case single:
		printMembers(&out, summaries[0])
	default:
		printFleet(&out, summaries)
	}
	_, err := out.WriteTo(w)
	return err
}

func printTable(out *bytes.Buffer, rows [][]string) {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = cmp.Or(row[i], "-")
		}
		_, _ = fmt.Fprintln(table, strings.Join(row, "\t")) // A buffer does not fail.
	}
	_ = table.Flush()
}

func printMembers(out *bytes.Buffer, s clusterSummary) {
	rows := [][]string{{"NAME", "NODE", "ID", "ROLE", "HEALTH", "VERSION", "DB SIZE", "IN USE", "LATENCY", "ALARMS"}}
	for _, m := range s.Members {
		var file, used, latency string
		if m.Version != "" {
			file, used, latency = size(m.DBSize), size(m.DBSizeInUse), fmt.Sprintf("%.0f ms", 1000*m.LatencySeconds)
		}
		rows = append(rows, []string{m.Name, m.Node, m.ID, m.Role, m.Health, m.Version, file, used, latency, strings.Join(m.Alarms, ",")})
	}
	if len(s.Members) > 0 {
		printTable(out, rows)
		out.WriteString("\n")
	}
	fmt.Fprintf(out, "%s/%s is %s.", s.Namespace, s.Name, s.Health)
	if s.Quorum {
		fmt.Fprintf(out, " Voters that can fail without losing the quorum: %d.", s.FaultTolerance)
	}
	out.WriteString("\n")
	for _, problem := range s.Problems {
		out.WriteString("  " + problem + "\n")
	}
}

func printFleet(out *bytes.Buffer, summaries []clusterSummary) {
	rows := [][]string{{"NAMESPACE", "NAME", "HEALTH", "MEMBERS", "LEADER", "PROBLEM"}}
	for _, s := range summaries {
		var members, leader string
		healthy, problem := 0, s.Reason
		for _, m := range s.Members {
			if m.Health == etcdadmin.Healthy.String() {
				healthy++
			}
			members = fmt.Sprintf("%d/%d", healthy, len(s.Members))
			if m.Role == "leader" {
				leader = m.label()
			}
		}
		if problem == "" && len(s.Problems) > 0 {
			problem, _, _ = strings.Cut(s.Problems[0], ": ")
		}
		rows = append(rows, []string{s.Namespace, s.Name, s.Health, members, leader, problem})
	}
	printTable(out, rows)
}
