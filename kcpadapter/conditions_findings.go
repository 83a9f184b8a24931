package kcpadapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// finding is what one inspection says of a member or the cluster. Its message never quotes an error, because an error's
// text may hold ports and timings, which would change the condition on every pass.
type finding struct {
	status          metav1.ConditionStatus
	reason, message string
	// outage is set if the previous condition may be kept in place of this finding during the grace period.
	outage bool
}

func healthy() finding { return finding{status: metav1.ConditionTrue, reason: ReasonHealthy} }

func notHealthy(message string) finding {
	return finding{status: metav1.ConditionFalse, reason: ReasonNotHealthy, message: message}
}

func uninspected(message string) finding {
	return finding{status: metav1.ConditionUnknown, reason: ReasonInspectionFailed, message: message}
}

// unanswered describes a failure to get an answer. what names etcd or one member in the message.
func unanswered(what string, err error) finding {
	var reason remoteerr.Reason
	if failure, ok := remoteerr.Find(err); ok {
		reason = failure.Reason
	} else if errors.Is(err, context.DeadlineExceeded) && !wasShed(err) {
		reason = remoteerr.Timeout
	}
	switch {
	case reason == "":
		return uninspected("Could not inspect " + what)
	case reason == remoteerr.NotReady:
		return uninspected("The cluster is still being provisioned")
	case reason == remoteerr.StorageUnavailable:
		return finding{status: metav1.ConditionUnknown, reason: ReasonConnectionDown, message: fmt.Sprintf("The API server cannot reach its etcd (%s)", reason), outage: true}
	case apiServerIsDown(err):
		return finding{status: metav1.ConditionUnknown, reason: ReasonConnectionDown, message: fmt.Sprintf("Cannot reach the API server (%s)", reason), outage: true}
	default:
		return uninspected(fmt.Sprintf("Cannot reach %s (%s)", what, reason))
	}
}

// roster matches the expected members with the members in an inspection's report, by means of Report.MemberOn.
type roster struct {
	report   etcdadmin.Report
	err      error
	expected []ExpectedMember // sorted
	// nodes holds the node of each expected member that has one.
	nodes []string
}

func newRoster(report etcdadmin.Report, err error, expected []ExpectedMember) *roster {
	r := &roster{report: report, err: err, expected: slices.Clone(expected)}
	slices.SortFunc(r.expected, func(a, b ExpectedMember) int { return cmp.Compare(a.Name, b.Name) })
	for _, e := range r.expected {
		if e.Node != "" {
			r.nodes = append(r.nodes, e.Node)
		}
	}
	return r
}

// unmatched returns the reported members that Report.MemberOn pairs with no
// expected node. vacant counts the expected nodes for which it finds no member.
func (r *roster) unmatched() (members []etcdadmin.Member, vacant int) {
	members = slices.Clone(r.report.Members)
	for _, node := range r.nodes {
		if own, found := r.report.MemberOn(node); found {
			members = slices.DeleteFunc(members, func(m etcdadmin.Member) bool { return m.ID == own.ID && m.Node == own.Node })
		} else {
			vacant++
		}
	}
	return members, vacant
}

func (r *roster) member(e ExpectedMember) finding {
	m, found := r.report.MemberOn(e.Node)
	switch {
	case e.Deleting:
		return finding{status: metav1.ConditionFalse, reason: ReasonDeleting, message: "The member is being deleted"}
	case e.Node == "":
		return uninspected("The member has no node yet")
	case r.err != nil && m.Health != etcdadmin.Unhealthy:
		return r.failure()
	case !found && (len(r.report.Unaccounted(e.Node)) < len(r.report.Members) || !r.report.Linearizable):
		return uninspected("Could not tell whether node " + e.Node + " has an etcd member")
	case !found:
		return notHealthy("Node " + e.Node + " has no etcd member")
	case len(m.Alarms) > 0:
		return notHealthy(fmt.Sprintf("The member has alarms: %s", slices.Sorted(slices.Values(m.Alarms))))
	case m.Health == etcdadmin.Unhealthy:
		return notHealthy(r.fault(m))
	case m.Learner:
		return notHealthy("The member is a learner, and has no vote yet")
	case m.Health == etcdadmin.Healthy:
		return healthy()
	case m.Node == "":
		return uninspected("There is no route to the etcd member on node " + e.Node)
	case m.Answered:
		return uninspected("The member answered, but its health could not be confirmed")
	default:
		return unanswered("the etcd member on node "+e.Node, m.Cause)
	}
}

func (r *roster) failure() finding {
	f := unanswered("etcd", r.err)
	f.outage = isOutage(r.err)
	return f
}

func (r *roster) fault(m etcdadmin.Member) string {
	failure, unreached := remoteerr.Find(m.Cause)
	switch {
	case unreached:
		return fmt.Sprintf("The member does not accept connections on node %s (%s)", m.Node, failure.Reason)
	case !m.Answered:
		return "The member is not running"
	case slices.ContainsFunc(r.report.Disagreements, func(d etcdadmin.Disagreement) bool {
		return d.Kind == etcdadmin.ClusterIDMismatch && d.Node == m.Node
	}):
		return "The member belongs to another etcd cluster"
	case m.Leader != 0 && m.Leader == r.report.Leader:
		return "The member has stopped following the leader's log"
	default:
		// All ways of lacking a leader share one message. During an election a member alternates between them, so
		// separate messages would keep changing the condition.
		return "The member does not follow a leader that has a quorum"
	}
}

// cluster sums up the members' conditions, and adds the faults that belong to no expected member.
func (r *roster) cluster(members map[string]metav1.Condition) finding {
	if r.err != nil && !slices.ContainsFunc(r.report.Members, func(m etcdadmin.Member) bool { return m.Health == etcdadmin.Unhealthy }) {
		return r.failure()
	}
	var faults, doubts []string
	var sound int
	for _, e := range r.expected {
		switch c := members[e.Name]; {
		case c.Status == metav1.ConditionTrue:
			sound++
		case c.Status == metav1.ConditionFalse:
			faults = append(faults, e.Name+": "+c.Message)
		case e.Node != "": // A machine that is still being provisioned is no reason for doubt.
			doubts = append(doubts, e.Name+": "+c.Message)
		}
	}
	faults = append(faults, r.clusterFaults()...)
	message := "* " + strings.Join(slices.Concat(faults, doubts), "\n* ")
	switch {
	case len(faults) > 0:
		return notHealthy(message)
	case len(doubts) > 0:
	case sound == 0:
		message = "No member has a node yet"
	default:
		return healthy()
	}
	return finding{status: metav1.ConditionUnknown, reason: ReasonHealthUnknown, message: message}
}

func (r *roster) clusterFaults() (faults []string) {
	unmatched, vacant := r.unmatched()
	if r.err != nil { // The report then has one entry for each node, and no member list.
		for _, m := range unmatched {
			if m.Health == etcdadmin.Unhealthy {
				faults = append(faults, r.fault(m))
			}
		}
		return faults
	}
	unaccounted := r.report.Unaccounted(r.nodes...)
	for _, m := range unmatched {
		// An unmatched member may belong to a vacant node, which is an expected node for which no member was found. So
		// it is a fault only if there are too few vacant nodes for all unmatched members, if it is unhealthy, or if the
		// report shows that it can belong to no expected node.
		if len(unmatched) > vacant || m.Health == etcdadmin.Unhealthy || slices.ContainsFunc(unaccounted, func(u etcdadmin.Member) bool { return u.ID == m.ID }) {
			faults = append(faults, fmt.Sprintf("Member %x (%s) matches no expected member", m.ID, cmp.Or(printable.Name(m.Name), "never started")))
		}
	}
	for _, d := range r.report.Disagreements {
		switch d.Kind {
		case etcdadmin.ClusterIDMismatch, etcdadmin.MemberListMismatch, etcdadmin.ClusterSplit:
			faults = append(faults, "The members disagree: "+d.Message)
		case etcdadmin.ClusterReplaced:
			faults = append(faults, "The cluster has another etcd: "+d.Message)
		}
	}
	for _, a := range r.report.Alarms {
		if !slices.ContainsFunc(r.report.Members, func(m etcdadmin.Member) bool { return a.MemberID == 0 || m.ID == a.MemberID }) {
			faults = append(faults, fmt.Sprintf("Removed member %x has left a %s alarm", a.MemberID, a.Type))
		}
	}
	return faults
}
