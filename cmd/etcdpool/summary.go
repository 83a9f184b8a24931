package main

import (
	"errors"
	"strconv"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// clusterSummary is a report as it is printed. Its JSON is an interface that
// scripts rely on. All its text is printable.
type clusterSummary struct {
	Namespace      string          `json:"namespace"`
	Name           string          `json:"name"`
	Health         string          `json:"health"`
	Reason         string          `json:"reason,omitempty"`
	ClusterID      string          `json:"clusterID,omitempty"`
	Quorum         bool            `json:"quorum"`
	FaultTolerance int             `json:"faultTolerance"`
	Members        []memberSummary `json:"members"`
	Problems       []string        `json:"problems"`

	code exitCode
}

type memberSummary struct {
	ID             string   `json:"id"`
	Name           string   `json:"name"`
	Node           string   `json:"node"`
	Role           string   `json:"role"`
	Health         string   `json:"health"`
	Cause          string   `json:"cause,omitempty"`
	Version        string   `json:"version,omitempty"`
	DBSize         int64    `json:"dbSize,omitempty"`
	DBSizeInUse    int64    `json:"dbSizeInUse,omitempty"`
	RaftIndex      uint64   `json:"raftIndex,omitempty"`
	LatencySeconds float64  `json:"latencySeconds,omitempty"`
	Alarms         []string `json:"alarms,omitempty"`
}

func hex(id uint64) string { return strconv.FormatUint(id, 16) }

func summarise(key types.NamespacedName, report etcdadmin.Report, err error) clusterSummary {
	s := clusterSummary{Namespace: printable.Line(key.Namespace), Name: printable.Line(key.Name), Members: []memberSummary{}, Problems: []string{}}
	problem := func(text string) { s.Problems = append(s.Problems, printable.Line(text)) }
	if err != nil {
		s.Health, s.code = "Unhealthy", exitUnhealthy
		if failure, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err); ok {
			s.Health, s.code, s.Reason = "Unreachable", exitUnreachable, string(failure.Reason)
		}
		problem(err.Error())
		return s
	}

	s.ClusterID, s.Quorum, s.FaultTolerance = hex(report.ClusterID), report.Quorum, report.FaultTolerance
	if !report.Quorum {
		problem("no quorum")
	}
	for _, m := range report.Members {
		member := summariseMember(m, report.Leader)
		s.Members = append(s.Members, member)
		if m.Health != etcdadmin.Healthy {
			problem("member " + member.label() + " is " + member.Health + ": " + member.Cause)
		}
	}
	for _, alarm := range report.Alarms {
		problem("alarm " + string(alarm.Type) + " on member " + hex(alarm.MemberID))
	}
	for _, disagreement := range report.Disagreements {
		problem(disagreement.Message)
	}
	s.Health = "Healthy"
	if len(s.Problems) > 0 {
		s.Health, s.code = "Unhealthy", exitUnhealthy
	}
	return s
}

func summariseMember(m etcdadmin.Member, leader uint64) memberSummary {
	s := memberSummary{
		ID: hex(m.ID), Name: printable.Line(m.Name), Node: printable.Line(m.Node), Role: "voter",
		Health: m.Health.String(), Cause: errorText(m.Cause), Version: printable.Line(m.Version),
		DBSize: m.DBSize, DBSizeInUse: m.DBSizeInUse, RaftIndex: m.RaftIndex, LatencySeconds: m.Latency.Seconds(),
	}
	if m.Learner {
		s.Role = "learner"
	} else if m.ID == leader {
		s.Role = "leader"
	}
	for _, alarm := range m.Alarms {
		s.Alarms = append(s.Alarms, printable.Line(string(alarm)))
	}
	return s
}

func (m *memberSummary) label() string {
	if m.Name == "" {
		return m.ID
	}
	return m.Name
}
