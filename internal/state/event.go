package state

import (
	"slices"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// Event is something that has happened. This file declares every Event.
type Event interface{ apply(*Machine) }

// result is an event about a job. It may come late, twice or never.
type result interface {
	Event
	job() (ID, jobKind)
}

// Tick says that time has passed. It also carries what callers have recorded without taking the driver's lock.
type Tick struct {
	// Used is set if a caller has used the cluster since the last Tick, or has a hold that keeps it from eviction.
	Used bool
	// LastAnswer is, for each link, when a caller last got an answer on it.
	LastAnswer map[ID]time.Time
}

// Wanted says that a caller has asked for the API server or for etcd. Nothing
// is read or dialled for a target before that.
type Wanted struct{ Target remoteerr.Target }

// RefreshRequested says that the profile or the Secrets may have changed.
type RefreshRequested struct{ Trigger Trigger }

// ConnectRequested asks for a link to be dialled now. Either a caller waits for a link that is paused, or a caller
// wants to know whether a member still refuses connections: see [LinkView.RefusedBefore].
type ConnectRequested struct{ Link ID }

// ProbeRequested asks whether a connection still works. The [Answer] comes from
// a probe that begins after this event.
type ProbeRequested struct {
	Use    Use
	Waiter Waiter
}

// TrialRequested asks whether a new connection can be opened beside the serving connection. A caller sends it when a
// socket that the caller needed for itself has failed.
type TrialRequested struct {
	Use    Use
	Waiter Waiter
}

// CredentialsRefused says that a call was answered with 401.
type CredentialsRefused struct{ Use Use }

// Tripped says that a link's breaker is open, whether callers' failures or the machine's own [Trip] opened it. The
// driver reads the breaker and steps the machine under one lock. Otherwise the event could arrive after the breaker was
// reset, and take down a link that works.
type Tripped struct {
	Link  ID
	Cause *rules.Error
}

// EtcdAccepted says that the user has accepted the etcd with this ID as the cluster's etcd.
type EtcdAccepted struct{ ClusterID uint64 }

// MembersListed says that a caller has been given etcd's member list, and that the list changes what the machine knows:
// see [View.IsNews].
type MembersListed struct {
	ClusterID        uint64
	Voters, Learners []uint64
	// Advertised holds the members' addresses. It is set only on a [MemberListRoute].
	Advertised []Advertised
	// Confirmed is set if a quorum has confirmed the list. Otherwise the list is one member's copy, which may be out of
	// date.
	Confirmed bool
	// Removed is the member that the caller has just removed, or 0.
	Removed uint64
}

func (e MembersListed) has(id uint64) bool {
	return slices.Contains(e.Voters, id) || slices.Contains(e.Learners, id)
}

// RolesChanged says that a caller has promoted a learner or moved the leader.
type RolesChanged struct{}

// Defragmenting says that a caller's defragmentation has begun, or has ended. Other calls that hold up a member for
// long, such as a physical compaction, are reported as defragmentations too.
type Defragmenting struct {
	Link  ID
	Ended bool
}

// Admitted is the result of [AwaitAdmission].
type Admitted struct{ ID ID }

// ProfileRead is the result of [ReadProfile].
type ProfileRead struct {
	ID      ID
	Profile Profile
	Err     error
}

// Loaded is the result of reading and parsing one kind of credentials.
type Loaded[T kubeconfig.API | kubeconfig.Etcd] struct {
	ID          ID
	Credentials *T
	Err         error
	TimedOut    bool
}

// KubeconfigLoaded is the result of [LoadKubeconfig].
type KubeconfigLoaded struct{ Loaded[kubeconfig.API] }

// EtcdLoaded is the result of [LoadEtcd].
type EtcdLoaded struct {
	Loaded[kubeconfig.Etcd]
	// RenewAt is when a minted certificate should be replaced, or zero.
	RenewAt time.Time
}

// PodsListed is one of many results of [WatchPods]. No two of its endpoints have the same node.
type PodsListed struct {
	ID        ID
	Endpoints []Endpoint
	// Advanced names the pods that have started, restarted or become ready since the previous result.
	Advanced []string
}

// PodsFailed is one of many results of [WatchPods].
type PodsFailed struct {
	ID  ID
	Err error
}

// Dialled is the result of [Dial]. Unless Err is set, a connection is open.
type Dialled struct {
	ID  ID
	Err error
	// Server is what the greeting has shown, if the dial was to an API server.
	Server Server
	// Member is what an etcd member said in its greeting. It is nil if the member answered only with errors that tell
	// nothing about it.
	Member *MemberStatus
	// ByFallback is set if no tunnel opened in time, so the connection goes to the member's fallback address.
	ByFallback bool
	// RevisionBefore is the highest etcd revision that the link's latest connection had seen when the dial began.
	// checkMember compares the new connection's revision with it, to detect a restore.
	RevisionBefore int64
}

// Probed is the result of [Probe].
type Probed struct {
	ID ID
	// Err is set if no answer came.
	Err error
	// TimedOut is set if no answer came within ProbeTimeout. Receiving is set if the connection received any bytes
	// during that time.
	TimedOut, Receiving bool
	// Evidence is what an API server has answered, whether or not Err is set.
	Evidence *rules.Evidence
	// Member is an etcd member's answer, or nil if the member refused the probe.
	Member *MemberStatus
}

// Lost says that a connection takes no more calls: it has broken, or its server has told us to open a new connection.
// The event always comes after the connection's [Dialled].
type Lost struct{ ID ID }

// Drained is the result of [Drain]: the connection has closed.
type Drained struct{ ID ID }

// MemberReported says that a member's reply to a caller on the connection ID
// tells something new about the member.
type MemberReported struct {
	ID    ID
	Facts Facts
}

// MemberRefused says that a member has turned down a call on the connection ID.
type MemberRefused struct {
	ID     ID
	Answer rules.EtcdAnswer
}

func (e Tick) apply(m *Machine)               { m.onTick(e) }
func (e Wanted) apply(m *Machine)             { m.onWanted(e) }
func (e RefreshRequested) apply(m *Machine)   { m.onRefreshRequested(e) }
func (e ConnectRequested) apply(m *Machine)   { m.onConnectRequested(e) }
func (e ProbeRequested) apply(m *Machine)     { m.onProbeRequested(e) }
func (e TrialRequested) apply(m *Machine)     { m.onTrialRequested(e) }
func (e CredentialsRefused) apply(m *Machine) { m.onCredentialsRefused(e) }
func (e Tripped) apply(m *Machine)            { m.onTripped(e) }
func (e EtcdAccepted) apply(m *Machine)       { m.onEtcdAccepted(e) }
func (e MembersListed) apply(m *Machine)      { m.onMembersListed(e) }
func (RolesChanged) apply(m *Machine)         { m.onRolesChanged() }
func (e Defragmenting) apply(m *Machine)      { m.onDefragmenting(e) }
func (e Admitted) apply(m *Machine)           { m.onAdmitted(e) }
func (e ProfileRead) apply(m *Machine)        { m.onProfileRead(e) }
func (e KubeconfigLoaded) apply(m *Machine)   { m.onKubeconfigLoaded(e) }
func (e EtcdLoaded) apply(m *Machine)         { m.onEtcdLoaded(e) }
func (e PodsListed) apply(m *Machine)         { m.onPodsListed(e) }
func (e PodsFailed) apply(m *Machine)         { m.onPodsFailed(e) }
func (e Dialled) apply(m *Machine)            { m.onDialled(m.jobs[e.ID].link, e) }
func (e Probed) apply(m *Machine)             { m.onProbed(m.jobs[e.ID].link, e) }
func (e Lost) apply(m *Machine)               { m.onLost(m.jobs[e.ID].link, e) }
func (e Drained) apply(m *Machine)            { m.finish(e.ID) }
func (e MemberReported) apply(m *Machine)     { m.onMemberReported(m.jobs[e.ID].link, e) }
func (e MemberRefused) apply(m *Machine)      { m.onMemberRefused(m.jobs[e.ID].link, e) }

func (e Admitted) job() (ID, jobKind)         { return e.ID, awaitingAdmission }
func (e ProfileRead) job() (ID, jobKind)      { return e.ID, readingProfile }
func (e KubeconfigLoaded) job() (ID, jobKind) { return e.ID, loadingKubeconfig }
func (e EtcdLoaded) job() (ID, jobKind)       { return e.ID, loadingEtcd }
func (e PodsListed) job() (ID, jobKind)       { return e.ID, watchingPods }
func (e PodsFailed) job() (ID, jobKind)       { return e.ID, watchingPods }
func (e Dialled) job() (ID, jobKind)          { return e.ID, diallingServer }
func (e Probed) job() (ID, jobKind)           { return e.ID, probingServer }
func (e Lost) job() (ID, jobKind)             { return e.ID, openConnection }
func (e Drained) job() (ID, jobKind)          { return e.ID, drainingConnection }
func (e MemberReported) job() (ID, jobKind)   { return e.ID, openConnection }
func (e MemberRefused) job() (ID, jobKind)    { return e.ID, openConnection }
