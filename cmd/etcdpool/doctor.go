package main

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// result is how a step went.
type result string

const (
	resultOK      result = "ok"
	resultBroken  result = "broken"
	resultSkipped result = "skipped"
)

// finding is one line of the doctor's report.
type finding struct {
	Step   string `json:"step"`
	Result result `json:"result"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`

	code exitCode
	// final is set if the steps that build on this one cannot be taken.
	final bool
}

func fine(detail string) []finding    { return []finding{{Result: resultOK, Detail: detail}} }
func skipped(detail string) []finding { return []finding{{Result: resultSkipped, Detail: detail}} }

// blocked reports a fault that makes the cluster unreachable, so the later steps are not taken.
func blocked(cause error, remedy string) []finding {
	return []finding{{Result: resultBroken, Detail: causeText(cause), Remedy: remedy, code: exitUnreachable, final: true}}
}

// unhealthy reports a fault that does not prevent the later steps.
func unhealthy(detail, remedy string) []finding {
	return []finding{{Result: resultBroken, Detail: detail, Remedy: remedy, code: exitUnhealthy}}
}

// step is one of the doctor's checks. Its name is used for each finding that does not set Step itself.
type step struct {
	name  string
	check func(context.Context) []finding
}

// walk takes steps until one has a final finding.
func walk(ctx context.Context, steps []step) (all []finding) {
	for _, s := range steps {
		found := s.check(ctx)
		for _, f := range found {
			if f.Step == "" {
				f.Step = s.name
			}
			f.Step, f.Detail = printable.Line(f.Step), printable.Line(f.Detail)
			all = append(all, f)
		}
		if ctx.Err() != nil || slices.ContainsFunc(found, func(f finding) bool { return f.final }) {
			break
		}
	}
	return all
}

// doctorReport is what doctor prints. Scripts rely on its JSON. All its text is printable.
type doctorReport struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Route     string `json:"route,omitempty"`
	// Diagnosis is set if etcd has no quorum, which explains most other faults.
	Diagnosis   string          `json:"diagnosis,omitempty"`
	FirstBroken string          `json:"firstBroken,omitempty"`
	ExitCode    exitCode        `json:"exitCode"`
	Steps       []finding       `json:"steps"`
	Members     []memberSummary `json:"members"`
	versionSummary
}

func newDoctor(t *target) *cobra.Command {
	var output format
	var compare bool
	command := &cobra.Command{
		Use:               "doctor CLUSTER",
		Short:             "Walk the way to a cluster's etcd, and name what is broken",
		Args:              t.args(0),
		ValidArgsFunction: t.completeCluster(cobra.ShellCompDirectiveNoFileComp),
		RunE: func(command *cobra.Command, args []string) error {
			if err := output.check(); err != nil {
				return err
			}
			return t.with(command, args, func(f *fleet, key types.NamespacedName) error {
				report := f.examine(command.Context(), key, compare)
				if err := command.Context().Err(); err != nil {
					return err
				}
				var out bytes.Buffer
				if output == "" {
					report.print(&out)
				} else if err := encode(&out, output, report); err != nil {
					return err
				}
				if _, err := out.WriteTo(command.OutOrStdout()); report.ExitCode == exitHealthy {
					return err
				}
				return report.ExitCode // The diagnosis matters more than an error from the write.
			})
		},
	}
	command.Flags().BoolVar(&compare, "compare-data", false, "Compare the members' data; each in turn applies no write while it hashes its own")
	output.addFlag(command)
	return command
}

func (r doctorReport) print(out *bytes.Buffer) {
	if r.Diagnosis != "" {
		out.WriteString(r.Diagnosis + "\n\n")
	}
	labels := map[result]string{resultOK: "ok", resultBroken: "BROKEN", resultSkipped: "skipped"}
	width := 15
	var remedies []string
	for _, f := range r.Steps {
		width = max(width, len(f.Step)+1)
		if f.Remedy != "" && !slices.Contains(remedies, f.Remedy) {
			remedies = append(remedies, f.Remedy)
		}
	}
	for _, f := range r.Steps {
		fmt.Fprintf(out, "%-7s %-*s %s\n", labels[f.Result], width, f.Step, f.Detail)
	}
	if len(remedies) > 0 {
		out.WriteString("\n")
	}
	for _, remedy := range remedies {
		out.WriteString("Remedy: " + remedy + "\n")
	}
}
