package etcdadmin

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// Health is what an inspection found out about a member. The zero value is
// Unknown.
type Health int

const (
	// Unknown means that the member could not be asked, or has answered and not shown
	// that it works. It may well be working, or only slow.
	Unknown Health = iota
	// Healthy means that the member has just done its job, and has no CORRUPT alarm.
	// A voter has served a linearizable read, and a learner has applied all that the
	// voters had committed. It may have a NOSPACE alarm.
	Healthy
	// Unhealthy means that the member is known not to work: nothing listens on
	// its port, it has never started, its answer shows a fault, or it has stood still
	// through several inspections while it had no leader or was behind.
	//
	// While a quorum is seen, a voter that refuses connections is only Unknown if it leads the quorum, or if there could
	// be no quorum with all those down that refuse: a firewall may be the cause.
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
	// ClusterID is the ID that most members reported. But if an etcd was chosen with
	// [etcdpool.Pool.AcceptEtcd] and any of its members answers, it is that etcd's ID.
	ClusterID uint64
	// Leader is the ID of the quorum's leader, or 0 if none is known.
	Leader uint64
	// Quorum is set if a voter has just served a linearizable call. Otherwise the
	// cluster may have a quorum that could not be seen: see [Report.QuorumIsLost].
	Quorum bool
	// Linearizable is set if a quorum confirmed the member list. Otherwise the
	// list is one member's copy, and may be out of date. It is never set if
	// Disagreements has a ClusterSplit or a ClusterReplaced.
	Linearizable bool
	// FaultTolerance is how many Healthy voters can fail with the remaining
	// ones still a majority.
	FaultTolerance int
	// Revision is the highest that a Healthy member has reported, or 0 if none is Healthy.
	Revision int64
	// ClusterVersion is the minor version at which the members work together, such as "3.5", or empty if too few
	// have answered to tell. It is worked out from their versions, and etcd's own follows a few seconds later.
	ClusterVersion string
	// DowngradeTo is the minor version that an enabled downgrade leads to, or empty. Members report it from etcd 3.6 on.
	DowngradeTo string
	// Restarting is the member whose unfinished [Admin.Restart] has held up this Admin's latest change, or 0. An
	// inspection does not look for itself, so the member may have restarted since.
	Restarting uint64
	// Members is etcd's member list, sorted by name and then ID. Members that
	// have no name yet come last.
	Members []Member
	// Alarms holds all alarms, sorted by member. An alarm that a removed member
	// has left behind still stops writes, and appears only here.
	Alarms []Alarm
	// Disagreements is sorted by kind, node and member. It is empty if the
	// members agree with each other and with the nodes.
	Disagreements []Disagreement
	// Naming is the rule from [WithNaming], or nil for the default.
	Naming func(member, node string) bool `json:"-" yaml:"-"`
}

// QuorumIsLost reports whether there is known to be no quorum: so many voters are
// down or have no leader that the rest are not a majority, even counting the
// voters that are out of reach. That is also true for a moment during an election.
func (r Report) QuorumIsLost() bool {
	voters := r.voters()
	possible := r.filter(func(m Member) bool { return !m.Learner && (m.Leader != 0 || !m.Answered && !m.isDown()) })
	return !r.Quorum && !r.disagrees(ClusterSplit) && len(voters) > 0 && len(possible) <= len(voters)/2
}

func (r Report) disagrees(kind DisagreementKind) bool {
	return slices.ContainsFunc(r.Disagreements, func(d Disagreement) bool { return d.Kind == kind })
}

func (r Report) memberWithID(id uint64) *Member {
	if i := slices.IndexFunc(r.Members, func(m Member) bool { return m.ID == id }); i >= 0 {
		return &r.Members[i]
	}
	return nil
}

// healthyVoter returns a voter to send a request through. It prefers the leader, because a follower's disk may have
// stalled while the quorum is intact.
func (r Report) healthyVoter() (*Member, error) {
	if leader := r.memberWithID(r.Leader); leader != nil && leader.Health == Healthy {
		return leader, nil
	}
	if i := slices.IndexFunc(r.Members, Member.isHealthyVoter); i >= 0 {
		return &r.Members[i], nil
	}
	return nil, errors.New("no voter was healthy a moment ago")
}

func (r Report) voters() []Member { return r.filter(func(m Member) bool { return !m.Learner }) }

func (r Report) filter(keep func(Member) bool) (kept []Member) {
	for _, m := range r.Members {
		if keep(m) {
			kept = append(kept, m)
		}
	}
	return kept
}

// Member is one etcd member.
type Member struct {
	ID uint64
	// Name is empty until the member has started for the first time.
	Name string
	// Node is one of the pool's EtcdNodes, or empty if the member is on none of
	// them. If several nodes lead to the member, Node is one through which the
	// member answered. It is empty once the node's pod is gone: to find a
	// node's member, use [Report.MemberOn].
	Node string
	// ByTunnel is set if the way to the member is a tunnel to a pod on Node. Otherwise it
	// is an address, which may have passed to another machine.
	ByTunnel             bool
	PeerURLs, ClientURLs []string
	// Learner is false for a voter.
	Learner bool

	Health Health
	// Cause is why the member is not Healthy. If it could not be reached, this
	// is a connection error.
	Cause error
	// Alarms holds the member's own alarms, and those raised for the whole cluster.
	Alarms []AlarmType
	// CertificateIssuer and CertificateExpiry describe the serving certificate that the member showed to the pool's
	// latest dial. They are zero before the first, and over plain HTTP.
	CertificateIssuer string
	CertificateExpiry time.Time

	// Answered is set if the member gave its status. The fields below come from
	// that answer, and are zero without one.
	Answered bool
	Version  string
	// StorageVersion is the version of the database's format, such as "3.6.0". Members report it from etcd 3.6 on.
	StorageVersion string
	Revision       int64
	// Leader is whom this member follows, or 0.
	Leader uint64
	// DBSize is the size of the database file in bytes, and DBSizeInUse what a
	// defragmentation would leave. DBSizeQuota is 0 before etcd 3.6.
	DBSize, DBSizeInUse, DBSizeQuota      int64
	RaftTerm, RaftIndex, RaftAppliedIndex uint64
	// Latency is how long the answer took, not counting the time to connect.
	Latency time.Duration
}

// isDown reports whether a member that has not answered is known not to run. A
// member with a CORRUPT alarm does not count: it is Unhealthy, but may still vote.
func (m Member) isDown() bool {
	return m.Health == Unhealthy && !slices.Contains(m.Alarms, AlarmCorrupt)
}

// isStopped reports whether the member is known to have no process that serves.
func (m Member) isStopped() bool { return !m.Answered && m.isDown() }

func (m Member) isHealthyVoter() bool { return m.Health == Healthy && !m.Learner }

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
	// ClusterReplaced means that another etcd answers, and the etcd that the
	// pool knows does not, as after a restore. The report describes the etcd
	// that answers. If that is the right one, call [etcdpool.Pool.AcceptEtcd].
	ClusterReplaced DisagreementKind = "ClusterReplaced"
	// ClusterSplit means that members with one cluster ID form two clusters, as
	// after --force-new-cluster on one member while the others still run. The
	// report has the members of both clusters, none of them Healthy, and no quorum.
	ClusterSplit DisagreementKind = "ClusterSplit"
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
	// Node and MemberID say what it concerns. Either or both may be zero.
	Node     string
	MemberID uint64
	// Message holds no ports or timings, so it stays the same between reports.
	Message string
}
