package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file turns errors and reports into the doctor's findings, with no I/O.

func memberName(m etcdadmin.Member) string { return cmp.Or(m.Name, hex(m.ID)) }

// reachedEtcd reports whether a member's error came after its socket or tunnel had opened.
func reachedEtcd(err error) bool {
	return failedWith(err, remoteerr.Untrusted, remoteerr.Unauthorized) || failedWith(err, remoteerr.Timeout) && errors.Is(err, etcdconn.ErrHandshake)
}

func memberRemedy(cause error, p plan) string {
	switch remedy := accessRemedy(cause, p); {
	case remedy != "":
		return remedy
	case !errors.Is(cause, remoteerr.ErrConnection):
		return "Read the member's logs. Start or remove one that has never joined, and replace one that is corrupt or stays behind."
	case failedWith(cause, remoteerr.Untrusted):
		return "Give the CA that signed etcd's serving certificates, and check that those have not expired and name the address."
	case failedWith(cause, remoteerr.Unauthorized):
		return "The client certificate must come from a CA in etcd's --trusted-ca-file. Compare the clocks too."
	case reachedEtcd(cause):
		return "etcd listens and does not answer: it may be stalled, or have started with no quorum. Read its logs."
	case failedWith(cause, remoteerr.Refused) && p.byAddress():
		return "Where the connection is refused, etcd is not running: read its logs on that machine."
	case failedWith(cause, remoteerr.Refused):
		return "The tunnel reaches the pod, and etcd is not running there: read the pod's logs."
	case p.byAddress():
		return "Check that the member's machine is up, and the DNS, routes and firewalls on the way to it."
	default:
		return "Check that node's kubelet and container runtime, and the API server's way to its port 10250."
	}
}

// voters has the names of a report's voters, grouped into those that answer, are known to be down, or are out of reach.
type voters struct{ answering, down, silent []string }

func groupVoters(report etcdadmin.Report) (v voters) {
	for _, m := range report.Members {
		switch {
		case m.Learner:
		case m.Answered:
			v.answering = append(v.answering, memberName(m))
		case m.Health == etcdadmin.Unhealthy:
			v.down = append(v.down, memberName(m))
		default:
			v.silent = append(v.silent, memberName(m))
		}
	}
	return v
}

func (v voters) total() int  { return len(v.answering) + len(v.down) + len(v.silent) }
func (v voters) needed() int { return v.total()/2 + 1 }

func isSplit(report etcdadmin.Report) bool {
	return slices.ContainsFunc(report.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterSplit })
}

// diagnose says in one line what is wrong with the quorum. It returns "" if there is a quorum.
func diagnose(report etcdadmin.Report) string {
	v, text := groupVoters(report), "etcd's quorum cannot be confirmed."
	switch {
	case report.Quorum:
		return ""
	case isSplit(report):
		text = "etcd has split into two clusters."
	case report.QuorumIsLost():
		text = "etcd has lost its quorum."
	}
	for _, group := range []struct {
		label string
		names []string
	}{{"Down", v.down}, {"Out of reach", v.silent}, {"Answering", v.answering}} {
		if len(group.names) > 0 {
			text += " " + group.label + ": " + strings.Join(group.names, ", ") + "."
		}
	}
	return printable.Line(text)
}

func judgeQuorum(report etcdadmin.Report) finding {
	const restore = "Save a snapshot now. Then bring members back; if too few can return, restore from the snapshot."
	v := groupVoters(report)
	count := fmt.Sprintf("%d of %d voters answering, %d needed", len(v.answering), v.total(), v.needed())
	switch lost, enough := report.QuorumIsLost(), len(v.answering) >= v.needed(); {
	case report.Quorum:
		return fine(fmt.Sprintf("%s; voters that can fail: %d", count, report.FaultTolerance))[0]
	case isSplit(report):
		return unhealthy("split: each side may take writes that the other lacks",
			"Save a snapshot of each side with --member. Then stop the members of the side that is wrong, and add them again with no data.")[0]
	case lost && enough:
		return unhealthy("lost: "+count+", and they agree on no leader", "Check the members' disks, and the network and the certificates between them, on their peer port.")[0]
	case lost:
		return unhealthy("lost: "+count, restore)[0]
	case enough:
		return unhealthy("not confirmed: "+count+", and none serves a linearizable read", "Check the members' disks and load, and the network between them.")[0]
	default:
		return unhealthy("not confirmed: "+count, "The quorum may hold among the members that are out of reach: mend the way to them, or ask on their machines. If they are down: "+restore)[0]
	}
}

// judgeMembers returns a finding for each member, silent members first, and then for each alarm and disagreement.
// reported lists the nodes whose fault an earlier step has already explained.
func judgeMembers(report etcdadmin.Report, p plan, reported []string) (found []finding) {
	add := func(step string, f []finding) {
		f[0].Step = step
		found = append(found, f...)
	}
	for _, answered := range []bool{false, true} {
		for _, m := range report.Members {
			switch step := "member " + memberName(m); {
			case m.Answered != answered:
			case m.Health == etcdadmin.Healthy:
				add(step, fine(summariseMember(m, report).Role+", etcd "+m.Version+", "+size(m.DBSize)))
			case m.Answered && !report.Quorum:
				add(step, unhealthy(causeText(m.Cause), "")) // The quorum's finding gives the remedy.
			case m.Node == "" && m.Name != "":
				add(step, unhealthy(causeText(m.Cause), "Find the machine of the member that is on no known node. If that is gone, remove the member."))
			case !m.Answered && slices.Contains(reported, m.Node):
				add(step, unhealthy("it does not answer: see "+m.Node+" above", ""))
			default:
				add(step, unhealthy(causeText(m.Cause), memberRemedy(m.Cause, p)))
			}
		}
	}
	for _, alarm := range report.Alarms {
		remedy := "Replace the corrupt member, and then disarm the alarm."
		if alarm.Type == etcdadmin.AlarmNoSpace {
			remedy = "Compact and defragment the members, or raise their quota, and then disarm the alarm."
		}
		add("alarms", unhealthy(string(alarm.Type)+" on member "+hex(alarm.MemberID), remedy))
	}
	for _, d := range report.Disagreements {
		remedy := "Unless a rollout is under way, make the member list and the machines agree."
		if d.Kind == etcdadmin.ClusterSplit {
			remedy = "" // The quorum's finding gives the remedy.
		}
		add("membership", unhealthy(d.Message, remedy))
	}
	return found
}
