package main

import (
	"errors"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// fleetSummary is all that status prints.
type fleetSummary struct {
	Clusters []clusterSummary `json:"clusters"`
}

func (s fleetSummary) code() (worst exitCode) {
	for _, c := range s.Clusters {
		worst = max(worst, c.code)
	}
	return worst
}

// healthUnknown is the health of a cluster that has a quorum and no fault, and members that cannot be asked.
const healthUnknown = "Unknown"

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
	Route          string          `json:"route,omitempty"`
	NextExpiry     *expirySummary  `json:"nextExpiry,omitempty"`
	// Expired names a certificate that has expired. It replaces NextExpiry.
	Expired string `json:"expired,omitempty"`
	// Evidence is why the health is NoEtcd.
	Evidence string `json:"evidence,omitempty"`
	versionSummary

	code exitCode
}

// versionSummary is the versions of a cluster's data and of its protocol, which status and doctor both give.
type versionSummary struct {
	Revision       int64  `json:"revision,omitempty"`
	ClusterVersion string `json:"clusterVersion,omitempty"`
	DowngradeTo    string `json:"downgradeTo,omitempty"`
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
	Alarms         []string `json:"alarms"`
	DBSizeQuota    int64    `json:"dbSizeQuota,omitempty"`
	// Fragmentation is the share of DBSize that a defragmentation would free.
	Fragmentation *float64 `json:"fragmentation,omitempty"`
	// Lag counts the committed entries that the member has yet to apply.
	Lag            *uint64 `json:"lag,omitempty"`
	Revision       int64   `json:"revision,omitempty"`
	StorageVersion string  `json:"storageVersion,omitempty"`
	// Certificate is the member's serving certificate. It is nil over plain HTTP, and if the member was never reached.
	Certificate *certificateSummary `json:"certificate,omitempty"`
}

type certificateSummary struct {
	Issuer   string    `json:"issuer"`
	NotAfter time.Time `json:"notAfter"`
}

type expirySummary struct {
	Credential string    `json:"credential"`
	NotAfter   time.Time `json:"notAfter"`
}

func hex(id uint64) string { return strconv.FormatUint(id, 16) }

func newSummary(key types.NamespacedName) clusterSummary {
	return clusterSummary{Namespace: printable.Line(key.Namespace), Name: printable.Line(key.Name), Members: []memberSummary{}, Problems: []string{}}
}

func summariseNoEtcd(key types.NamespacedName, evidence string) clusterSummary {
	s := newSummary(key)
	s.Health, s.Evidence = "NoEtcd", evidence
	return s
}

func summarise(key types.NamespacedName, report etcdadmin.Report, err error) clusterSummary {
	s := newSummary(key)
	problem := func(text string) { s.Problems = append(s.Problems, printable.Line(text)) }
	if err != nil {
		s.Health, s.code = "Unhealthy", exitUnhealthy
		if failure, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err); ok {
			s.Health, s.code, s.Reason = "Unreachable", exitUnreachable, string(failure.Reason)
		}
		problem(ownWords.Replace(err.Error()))
		return s
	}

	s.ClusterID, s.Quorum, s.FaultTolerance = hex(report.ClusterID), report.Quorum, report.FaultTolerance
	s.versionSummary = versionSummary{report.Revision, printable.Line(report.ClusterVersion), printable.Line(report.DowngradeTo)}
	if !report.Quorum {
		problem("no quorum")
	}
	for _, m := range report.Members {
		member := summariseMember(m, report)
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
	switch len(s.Problems) {
	case 0:
		s.Health = "Healthy"
	case countOutOfSight(report):
		s.Health, s.code = healthUnknown, exitUnhealthy
	default:
		s.Health, s.code = "Unhealthy", exitUnhealthy
	}
	return s
}

func summariseMember(m etcdadmin.Member, report etcdadmin.Report) memberSummary {
	s := memberSummary{
		ID: hex(m.ID), Name: printable.Line(m.Name), Node: printable.Line(m.Node), Role: "voter",
		Health: m.Health.String(), Cause: causeText(m.Cause), Version: printable.Line(m.Version),
		DBSize: m.DBSize, DBSizeInUse: m.DBSizeInUse, RaftIndex: m.RaftIndex, LatencySeconds: m.Latency.Seconds(),
		DBSizeQuota: m.DBSizeQuota, Alarms: []string{}, Lag: lag(m, report),
		Revision: m.Revision, StorageVersion: printable.Line(m.StorageVersion),
	}
	if !m.CertificateExpiry.IsZero() {
		s.Certificate = &certificateSummary{Issuer: printable.Line(m.CertificateIssuer), NotAfter: m.CertificateExpiry.UTC()}
	}
	if m.DBSize > 0 {
		s.Fragmentation = new(float64(max(0, m.DBSize-m.DBSizeInUse)) / float64(m.DBSize))
	}
	if m.Learner {
		s.Role = "learner"
	} else if m.ID == report.Leader {
		s.Role = "leader"
	}
	for _, alarm := range m.Alarms {
		s.Alarms = append(s.Alarms, printable.Line(string(alarm)))
	}
	return s
}

// lag counts the committed entries that m has yet to apply. It is nil if m is silent or belongs to another cluster.
func lag(m etcdadmin.Member, report etcdadmin.Report) *uint64 {
	counts := func(m etcdadmin.Member) bool {
		return m.Answered && !slices.ContainsFunc(report.Disagreements, func(d etcdadmin.Disagreement) bool {
			return d.Kind == etcdadmin.ClusterIDMismatch && d.Node == m.Node
		})
	}
	if !counts(m) {
		return nil
	}
	committed := m.RaftAppliedIndex
	for _, other := range report.Members {
		if counts(other) {
			committed = max(committed, other.RaftIndex)
		}
	}
	return new(committed - m.RaftAppliedIndex)
}

// percentOfQuota returns the database's size as a percentage of its quota, rounded down, or -1 with no known quota.
func (m *memberSummary) percentOfQuota() int64 {
	if m.DBSizeQuota <= 0 {
		return -1
	}
	return 100 * m.DBSize / m.DBSizeQuota
}

func (m *memberSummary) label() string {
	if m.Name == "" {
		return m.ID
	}
	return m.Name
}
