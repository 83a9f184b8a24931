package main

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// follow prints the status again whenever it has changed. An interrupt is its
// normal end, and gives the exit code of the last status.
func (r *statusRequest) follow(command *cobra.Command, f *fleet, keys []types.NamespacedName) error {
	ctx := command.Context()
	f.LimitBackoff(r.interval) // A long backoff would hide that a member has come back.
	refreshHosted := func(key types.NamespacedName) {
		if f.plan(key).hosted != nil {
			f.Refresh(key) // Hosted pods are not watched, so only a refresh finds changes to them.
		}
	}
	var shown, warned string
	var last fleetSummary
	for {
		summary := f.inspect(ctx, keys, refreshHosted)
		if ctx.Err() != nil {
			break
		}
		if last = summary; summary.gist() != shown {
			frame, err := r.frame(summary, shown == "", time.Now())
			if err == nil {
				_, err = frame.WriteTo(command.OutOrStdout())
			}
			if err != nil && ctx.Err() == nil {
				return err
			}
			shown = summary.gist()
		}
		select {
		case <-ctx.Done():
		case <-time.After(r.interval):
		}
		if r.single {
			continue
		}
		current, err := r.chosen(ctx, f)
		if err != nil {
			if ctx.Err() == nil && warned != err.Error() {
				warned = err.Error()
				say(command.ErrOrStderr(), "warning: "+warned)
			}
			continue
		}
		for _, key := range keys {
			if !slices.Contains(current, key) {
				f.Forget(key)
			}
		}
		keys, warned = current, ""
	}
	if shown == "" {
		return ctx.Err()
	}
	return last.code().orNil()
}

func (r *statusRequest) frame(summary fleetSummary, first bool, now time.Time) (*bytes.Buffer, error) {
	out := &bytes.Buffer{}
	switch r.output {
	case "yaml":
		out.WriteString("---\n")
	case "":
		if !first {
			out.WriteString("\n")
		}
		out.WriteString(now.Format(time.RFC3339) + "\n")
	}
	return out, r.print(out, summary, now)
}

// addressBook remembers the addresses at which members have been seen.
type addressBook struct {
	mu   sync.Mutex
	seen map[clusterAddress]bool
}

type clusterAddress struct {
	cluster types.NamespacedName
	address string
}

// excuseFormer drops the disagreement that an address has no member, if a member was seen there earlier. During
// --watch, a rollout may replace even the members whose addresses the user gave, and that is not a fault.
func (b *addressBook) excuseFormer(key types.NamespacedName, report etcdadmin.Report) etcdadmin.Report {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.seen == nil {
		b.seen = map[clusterAddress]bool{}
	}
	report.Disagreements = slices.DeleteFunc(slices.Clone(report.Disagreements), func(d etcdadmin.Disagreement) bool {
		return d.Kind == etcdadmin.NodeWithoutMember && b.seen[clusterAddress{key, d.Node}]
	})
	for _, m := range report.Members {
		b.seen[clusterAddress{key, m.Node}] = true
	}
	return report
}

// gist returns the text that --watch compares to detect a change. It omits figures that always vary on a
// busy cluster. For a member's lag it keeps only the number of digits, and treats all lags under 100 alike.
// So a learner that is catching up causes a new print at each power of ten, and small changes cause none.
func (s fleetSummary) gist() string {
	var b strings.Builder
	for _, c := range s.Clusters {
		fmt.Fprintln(&b, c.Namespace, c.Name, c.Health, c.Reason, c.ClusterID, c.Quorum, c.FaultTolerance, len(c.Problems), c.NextExpiry, c.Expired, c.DowngradeTo)
		for _, m := range c.Members {
			digits := 2
			if m.Lag != nil {
				digits = max(digits, len(strconv.FormatUint(*m.Lag, 10)))
			}
			fmt.Fprintln(&b, m.ID, m.Name, m.Node, m.Role, m.Health, m.Version, m.StorageVersion, m.Certificate, m.Alarms, m.percentOfQuota(), digits)
		}
	}
	return b.String()
}
