package main

import (
	"bytes"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// result is how a step went.
type result string

const (
	resultOK      result = "ok"
	resultWarning result = "warning"
	resultBroken  result = "broken"
	resultUnknown result = "unknown"
	resultSkipped result = "skipped"
)

// finding is one line of the doctor's report.
type finding struct {
	Step   string `json:"step"`
	Result result `json:"result"`
	Detail string `json:"detail"`
	// Remedy is the text of Actions, without their commands.
	Remedy  string `json:"remedy,omitempty"`
	Actions remedy `json:"actions,omitempty"`

	code exitCode
	// final is set if the steps that build on this one cannot be taken.
	final bool
}

func fine(detail string) []finding    { return []finding{{Result: resultOK, Detail: detail}} }
func skipped(detail string) []finding { return []finding{{Result: resultSkipped, Detail: detail}} }

// warn reports what is about to break. It does not change the exit code.
func warn(detail string, r remedy) []finding {
	return []finding{{Result: resultWarning, Detail: detail, Actions: r}}
}

// blocked reports a fault that makes the cluster unreachable, so the later steps are not taken.
func blocked(cause error, r remedy) []finding {
	return []finding{{Result: resultBroken, Detail: causeText(cause), Actions: r, code: exitUnreachable, final: true}}
}

// unhealthy reports a fault that does not prevent the later steps.
func unhealthy(detail string, r remedy) []finding {
	return []finding{{Result: resultBroken, Detail: detail, Actions: r, code: exitUnhealthy}}
}

// unknown reports that something which health depends on could not be checked.
func unknown(detail string, r remedy) []finding {
	return []finding{{Result: resultUnknown, Detail: detail, Actions: r, code: exitUnhealthy}}
}

// named gives a lone finding a name other than its step's.
func named(name string, found []finding) finding {
	found[0].Step = name
	return found[0]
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
			f.Step, f.Detail, f.Remedy = printable.Line(f.Step), printable.Line(f.Detail), f.Actions.text()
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
	Diagnosis   string    `json:"diagnosis,omitempty"`
	FirstBroken string    `json:"firstBroken,omitempty"`
	ExitCode    exitCode  `json:"exitCode"`
	Steps       []finding `json:"steps"`
	// Setup makes the files that the commands in Steps need, if they need any.
	Setup   *action         `json:"setup,omitempty"`
	Members []memberSummary `json:"members"`
	versionSummary
}

func newDoctor(t *target) *cobra.Command {
	var output format
	var compare bool
	command := &cobra.Command{
		Use:   "doctor CLUSTER",
		Short: "Walk the way to a cluster's etcd, and name what is broken",
		Example: `  etcdpool doctor prod
  sudo etcdpool doctor --standalone  # on a control-plane node, with no API server
  etcdpool doctor --endpoints 10.0.0.1 --cacert ca.crt --cert client.crt --key client.key`,
		Long: `Check each step on the way to a cluster's etcd. Name what is broken or about to break, and
print the commands that mend it. It runs none of them.`,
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
	width := 15
	var remedies []remedy
	for _, f := range r.Steps {
		width = max(width, len(f.Step)+1)
		if f.Actions != nil && !slices.ContainsFunc(remedies, func(known remedy) bool { return reflect.DeepEqual(known, f.Actions) }) {
			remedies = append(remedies, f.Actions)
		}
	}
	for _, f := range r.Steps {
		label := string(f.Result)
		if f.Result != resultOK && f.Result != resultSkipped {
			label = strings.ToUpper(label)
		}
		fmt.Fprintf(out, "%-7s %-*s %s\n", label, width, f.Step, f.Detail)
	}
	if r.Setup != nil {
		remedy{*r.Setup}.print(out, "\nFirst: ")
	}
	for _, each := range remedies {
		each.print(out, "\nRemedy: ")
	}
}
