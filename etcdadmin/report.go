package etcdadmin

import (
	"cmp"
	"strconv"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// Health is what an inspection found out about a member. The zero value is
// Unknown.
type Health int

const (
	// Unknown means that the member could not be asked, or that its answer
	// could not be confirmed. It may well be working.
	Unknown Health = iota
	// Healthy means that the member answered with the cluster's ID and the
	// majority's leader, and has no CORRUPT alarm. It may be a learner, or have
	// a NOSPACE alarm.
	Healthy
	// Unhealthy means that the member is known not to work: nothing listens on
	// its port, it has never started, or its answer shows a fault.
	Unhealthy
)

// String returns the constant's name.
func (h Health) String() string {
	switch h {
	case Healthy:
		return "Healthy"
	case Unhealthy:
		return "Unhealthy"
	default:
		return "Unknown"
	}
}

// Report is one cluster's etcd at one moment.
type Report struct {
	// ClusterID is the ID that most members reported.
	ClusterID uint64
	// Leader is the ID of the majority's leader, or 0 if none is known.
	Leader uint64
	// Quorum is set if a majority of the voters named the same leader, or if
	// Linearizable is. If it is not set and voters are Unknown, the cluster may
	// have a quorum that could not be seen.
	Quorum bool
	// Linearizable is set if a quorum confirmed the member list. Otherwise the
	// list is one member's copy, and may be out of date.
	Linearizable bool
	// FaultTolerance is how many Healthy voters can fail with the remaining
	// ones still a majority.
	FaultTolerance int
	// Members is etcd's member list, sorted by name and then ID. Members that
	// have no name yet come last.
	Members []Member
	// Alarms holds all alarms, sorted by member. One that a removed member has
	// left behind still stops writes, and appears only here.
	Alarms []Alarm
	// Disagreements is sorted by kind, node and member. It is empty if the
	// members agree with each other and with the nodes.
	Disagreements []Disagreement
	// Naming is the rule from [WithNaming], or nil for the default.
	Naming func(member, node string) bool `json:"-" yaml:"-"`
}

// Member is one etcd member.
type Member struct {
	ID uint64
	// Name is empty until the member has started for the first time.
	Name string
	// Node is one of the pool's EtcdNodes, or empty if the member is on none. If
	// several lead to the member, it is one through which the member answered.
	// It is empty once the node's pod is gone: to find a node's member, use
	// [Report.MemberOn].
	Node                 string
	PeerURLs, ClientURLs []string
	// Learner is false for a voter.
	Learner bool

	Health Health
	// Cause is why the member is not Healthy. If it could not be reached, this
	// is a connection error.
	Cause error
	// Alarms holds the member's own, and those raised for the whole cluster.
	Alarms []AlarmType

	// Answered is set if the member gave its status. The fields below come from
	// that answer, and are zero without one.
	Answered bool
	Version  string
	// Leader is whom this member follows, or 0.
	Leader uint64
	// DBSize is the size of the database file in bytes, and DBSizeInUse what a
	// defragmentation would leave. DBSizeQuota is 0 before etcd 3.6.
	DBSize, DBSizeInUse, DBSizeQuota      int64
	RaftTerm, RaftIndex, RaftAppliedIndex uint64
	// Latency is how long the answer took, not counting the time to connect.
	Latency time.Duration
}

// label names the member in a message.
func (m Member) label() string { return cmp.Or(printable.Name(m.Name), strconv.FormatUint(m.ID, 16)) }

// AlarmType is etcd's name for a kind of alarm.
type AlarmType string

const (
	// AlarmNoSpace means that a database has reached its quota.
	AlarmNoSpace AlarmType = "NOSPACE"
	// AlarmCorrupt means that a member's data differs from the others'.
	AlarmCorrupt AlarmType = "CORRUPT"
)

// Alarm is an active alarm.
type Alarm struct {
	// MemberID is 0 if etcd could not tell which member is at fault.
	MemberID uint64
	Type     AlarmType
}

// DisagreementKind says what does not add up. More kinds may be added.
type DisagreementKind string

const (
	// ClusterIDMismatch means that a node's etcd belongs to another cluster.
	ClusterIDMismatch DisagreementKind = "ClusterIDMismatch"
	// MemberListMismatch means that a node's etcd lists other voters or
	// learners than the report. That is normal for a moment after a change.
	MemberListMismatch DisagreementKind = "MemberListMismatch"
	// NodeWithoutMember means that no listed member is known to be on a node.
	NodeWithoutMember DisagreementKind = "NodeWithoutMember"
	// MemberWithoutNode means that a member that has started is on no known node.
	// Its machine may still exist: see [Report.MemberOn] and [Report.Unaccounted].
	MemberWithoutNode DisagreementKind = "MemberWithoutNode"
	// MemberNeverStarted means that a member was added and has not joined.
	MemberNeverStarted DisagreementKind = "MemberNeverStarted"
)

// Disagreement is one thing that does not add up.
type Disagreement struct {
	Kind DisagreementKind
	// Node and MemberID say what it concerns. One of them may be zero.
	Node     string
	MemberID uint64
	// Message holds no ports or timings, so it stays the same between reports.
	Message string
}
