package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// format is the value of --output. The empty format is text for people to read.
type format string

func (f *format) addFlag(command *cobra.Command) {
	command.Flags().VarP(keywordFlag{(*string)(f)}, "output", "o", "Print json or yaml in place of a table")
	completeFlag(command, "output", "json", "yaml")
}

// check refuses an unknown format, and takes "table" for the default.
func (f *format) check() error {
	switch *f {
	case "table":
		*f = ""
	case "", "json", "yaml":
	default:
		return fmt.Errorf("unknown --output %q: it is table, json or yaml", *f)
	}
	return nil
}

func encode[T fleetSummary | doctorReport](out *bytes.Buffer, f format, document T) error {
	data, err := json.MarshalIndent(document, "", "  ")
	data = append(data, '\n')
	if err == nil && f == "yaml" {
		data, err = yaml.JSONToYAML(data)
	}
	out.Write(data)
	return err
}

// say writes one line to standard error. It ignores a failed write, since there is nowhere to report it.
func say(stderr io.Writer, text string) { _, _ = fmt.Fprintln(stderr, printable.Line(text)) }

// causeText returns an error's text without the cluster's name, for output that has named the cluster already.
func causeText(err error) string {
	if err == nil {
		return ""
	}
	if failure, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err); ok && error(failure) == err { //nolint:errorlint // A wrapper's words must stay.
		plain := *failure
		plain.Name = ""
		err = &plain
	}
	return printable.Line(ownWords.Replace(err.Error()))
}

func size(bytes int64) string {
	switch {
	case bytes < 1<<20:
		return fmt.Sprintf("%d KiB", bytes>>10)
	case bytes < 1<<30:
		return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
	default:
		return fmt.Sprintf("%.1f GiB", float64(bytes)/(1<<30))
	}
}

// timeLeft describes the time until an expiry, rounded down to whole minutes, hours or days.
func timeLeft(left time.Duration) string {
	switch {
	case left <= 0:
		return "expired"
	case left < 2*time.Hour:
		return fmt.Sprintf("in %d min", left/time.Minute)
	case left < 48*time.Hour:
		return fmt.Sprintf("in %d hours", left/time.Hour)
	default:
		return fmt.Sprintf("in %d days", left/(24*time.Hour))
	}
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

// quotaText says how much of its quota a database takes.
func quotaText(m memberSummary) string {
	switch {
	case m.Version == "":
		return ""
	case m.DBSizeQuota == 0:
		return "unknown"
	case m.DBSizeQuota < 0:
		return "none"
	default:
		return fmt.Sprintf("%d%% of %s", m.percentOfQuota(), size(m.DBSizeQuota))
	}
}

func printMembers(out *bytes.Buffer, s clusterSummary, now time.Time) {
	rows := [][]string{{"NAME", "NODE", "ID", "ROLE", "HEALTH", "VERSION", "DB SIZE", "QUOTA", "IN USE", "FRAGMENTED", "LAG", "LATENCY", "ALARMS"}}
	for _, m := range s.Members {
		var file, used, fragmented, lag, latency string
		if m.Version != "" {
			file, used, latency = size(m.DBSize), size(m.DBSizeInUse), fmt.Sprintf("%.0f ms", 1000*m.LatencySeconds)
		}
		if m.Fragmentation != nil {
			fragmented = fmt.Sprintf("%.0f%%", 100**m.Fragmentation)
		}
		if m.Lag != nil {
			lag = strconv.FormatUint(*m.Lag, 10)
		}
		rows = append(rows, []string{m.Name, m.Node, m.ID, m.Role, m.Health, m.Version, file, quotaText(m), used, fragmented, lag, latency, strings.Join(m.Alarms, ",")})
	}
	if len(s.Members) > 0 {
		printTable(out, rows)
		out.WriteString("\n")
	}
	if s.Evidence != "" {
		fmt.Fprintf(out, "%s/%s has no etcd of yours: %s.", s.Namespace, s.Name, s.Evidence)
	} else {
		fmt.Fprintf(out, "%s/%s is %s.", s.Namespace, s.Name, s.Health)
	}
	if s.Quorum && s.Health != healthUnknown {
		fmt.Fprintf(out, " Voters that can fail without losing the quorum: %d.", s.FaultTolerance)
	}
	out.WriteString("\n")
	for _, problem := range s.Problems {
		out.WriteString("  " + problem + "\n")
	}
	if s.DowngradeTo != "" {
		fmt.Fprintf(out, "A downgrade to etcd %s is under way.\n", s.DowngradeTo)
	}
	if s.Expired != "" {
		out.WriteString("Expired: " + s.Expired + "\n")
	} else if e := s.NextExpiry; e != nil {
		fmt.Fprintf(out, "Nearest expiry: the %s, at %s (%s).\n", e.Credential, e.NotAfter.Format(time.RFC3339), timeLeft(e.NotAfter.Sub(now)))
	}
	if serving := slices.DeleteFunc(slices.Clone(s.Members), func(m memberSummary) bool { return m.Certificate == nil }); len(serving) > 0 {
		first := slices.MinFunc(serving, func(a, b memberSummary) int { return a.Certificate.NotAfter.Compare(b.Certificate.NotAfter) })
		at := first.Certificate.NotAfter
		fmt.Fprintf(out, "First serving certificate to expire: %s's, at %s (%s).\n", first.label(), at.Format(time.RFC3339), timeLeft(at.Sub(now)))
	}
}

func printFleet(out *bytes.Buffer, summaries []clusterSummary, now time.Time) {
	rows := [][]string{{"NAMESPACE", "NAME", "HEALTH", "MEMBERS", "LEADER", "QUOTA", "EXPIRY", "PROBLEM"}}
	for _, s := range summaries {
		var members, leader, expiry string
		var fullest memberSummary
		healthy, problem := 0, s.Reason
		for _, m := range s.Members {
			if m.Health == etcdadmin.Healthy.String() {
				healthy++
			}
			members = fmt.Sprintf("%d/%d", healthy, len(s.Members))
			if m.Role == "leader" {
				leader = m.label()
			}
			if fullest.Version == "" || m.percentOfQuota() > fullest.percentOfQuota() {
				fullest = m
			}
		}
		if s.Expired != "" {
			expiry = "expired"
		} else if s.NextExpiry != nil {
			expiry = timeLeft(s.NextExpiry.NotAfter.Sub(now))
		}
		if problem == "" && len(s.Problems) > 0 {
			problem, _, _ = strings.Cut(s.Problems[0], ": ")
		}
		rows = append(rows, []string{s.Namespace, s.Name, s.Health, members, leader, quotaText(fullest), expiry, problem})
	}
	printTable(out, rows)
}
