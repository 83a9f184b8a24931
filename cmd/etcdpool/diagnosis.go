package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// This file turns reports into the doctor's findings, with no I/O.

func memberName(m etcdadmin.Member) string { return cmp.Or(m.Name, hex(m.ID)) }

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

func judgeQuorum(report etcdadmin.Report, c console) finding {
	v := groupVoters(report)
	count := fmt.Sprintf("%d of %d voters answering, %d needed", len(v.answering), v.total(), v.needed())
	var logs []string
	for _, m := range answering(report) {
		logs = append(logs, c.logs(m.Node))
	}
	switch lost, enough := report.QuorumIsLost(), len(v.answering) >= v.needed(); {
	case report.Quorum && (!enough || countOutOfSight(report) > 0):
		return fine(fmt.Sprintf("a linearizable read shows that most of the %d voters work; answering here: %d", v.total(), len(v.answering)))[0]
	case report.Quorum:
		return fine(fmt.Sprintf("%s; voters that can fail: %d", count, report.FaultTolerance))[0]
	case isSplit(report):
		return unhealthy("split: each side may take writes that the other lacks", advise("Save a snapshot of each side with --member.", c.snapshotEach(report)...).
			then("Then stop the members of the side that is wrong, and add them again with no data."))[0]
	case lost && enough:
		return unhealthy("lost: "+count+", and they agree on no leader",
			advise("Read the members' logs. Check their disks, and the network and the certificates between them, on their peer port.", logs...))[0]
	case lost:
		return unhealthy("lost: "+count, c.regainQuorum(report))[0]
	case enough:
		return unhealthy("not confirmed: "+count+", and none serves a linearizable read",
			advise("Read the members' logs. Check their disks and load, and the network between them.", logs...))[0]
	default:
		return unhealthy("not confirmed: "+count, c.confirmQuorum(report))[0]
	}
}

// judgeMembers returns a finding for each member, silent members first. reported lists the nodes whose fault an earlier
// step has already explained.
func judgeMembers(report etcdadmin.Report, c console, reported []string) (found []finding) {
	for _, answered := range []bool{false, true} {
		for _, m := range report.Members {
			if m.Answered == answered {
				found = append(found, named("member "+memberName(m), judgeMember(m, report, c, reported)))
			}
		}
	}
	return found
}

func judgeMember(m etcdadmin.Member, report etcdadmin.Report, c console, reported []string) []finding {
	switch cause := causeText(m.Cause); {
	case m.Health == etcdadmin.Healthy:
		return fine(summariseMember(m, report).Role + ", etcd " + m.Version + ", " + size(m.DBSize))
	case m.Answered && !report.Quorum, slices.Contains(m.Alarms, etcdadmin.AlarmCorrupt):
		return unhealthy(cause, nil) // The finding of the quorum or of the alarm gives the remedy.
	case isOutOfSight(m):
		return unknown(cause, advise("Run doctor on the machine of each member that cannot be asked from here.", c.etcdpool("doctor")))
	case m.Name == "" && !m.Answered:
		return unhealthy(cause, advise("Start the member that was added. If it is not wanted, remove it."+c.howToRun(), c.removal(report, m.ID)))
	case m.Node == "":
		return unhealthy(cause, advise("Find the machine of "+memberName(m)+". Only if that is gone for good, remove the member."+c.howToRun(), c.removal(report, m.ID)))
	case !m.Answered && slices.Contains(reported, m.Node):
		return unhealthy("it does not answer: see "+m.Node+" above", nil)
	default:
		return unhealthy(cause, memberRemedy(m.Cause, c, m.Node, true))
	}
}

func judgeAlarms(report etcdadmin.Report, c console) (found []finding) {
	for _, alarm := range report.Alarms {
		var r remedy
		switch {
		case alarm.Type == etcdadmin.AlarmNoSpace && hasAlarm(report, etcdadmin.AlarmCorrupt):
			// etcdctl disarms all alarms at once, which would put the corrupt member back to work.
		case alarm.Type == etcdadmin.AlarmNoSpace:
			r = c.freeSpace(report, true)
		case slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool { return slices.Contains(m.Alarms, alarm.Type) }):
			r = c.replaceMembers(report, alarm.MemberID)
		case !slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool { return slices.Contains(m.Alarms, etcdadmin.AlarmCorrupt) }):
			r = advise("The alarm's member has been removed. Disarm the alarm."+c.howToRun(), c.viaVoter(report, 0, "alarm", "disarm"))
		}
		found = append(found, unhealthy(string(alarm.Type)+" on member "+hex(alarm.MemberID), r)...)
	}
	return found
}

// judgeMembership returns a finding for each disagreement. dialErrs has the nodes that could not be dialled.
func judgeMembership(report etcdadmin.Report, c console, dialErrs map[string]error) (found []finding) {
	for _, d := range report.Disagreements {
		detail, list := d.Message, c.viaVoter(report, 0, "member", "list", "--write-out=table")
		r := advise("Unless a rollout is under way, make the member list and the machines agree."+c.howToRun(), list)
		switch {
		case d.Kind == etcdadmin.ClusterSplit, d.Kind == etcdadmin.MemberNeverStarted, d.Kind == etcdadmin.MemberWithoutNode:
			r = nil // The finding of the quorum or of the member gives the remedy.
		case c.byAddress() && dialErrs[d.Node] != nil:
			detail, r = detail+": "+causeText(dialErrs[d.Node]), memberRemedy(dialErrs[d.Node], c, d.Node, false)
		case c.byAddress() && d.Kind != etcdadmin.MemberListMismatch:
			r = advise("Give only addresses of one etcd's members.", list)
		}
		found = append(found, unhealthy(detail, r)...)
	}
	return found
}
