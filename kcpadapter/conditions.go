package kcpadapter

import (
	"cmp"
	"context"
	"errors"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/errtree"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The condition types, as on a KubeadmControlPlane and on its Machines.
const (
	ConditionEtcdClusterHealthy = "EtcdClusterHealthy"
	ConditionEtcdMemberHealthy  = "EtcdMemberHealthy"
)

// The conditions' reasons, which are KubeadmControlPlane's too.
const (
	// ReasonHealthy goes with the status True.
	ReasonHealthy = "Healthy"
	// ReasonNotHealthy goes with False: a fault is known.
	ReasonNotHealthy = "NotHealthy"
	// ReasonDeleting goes with False, for a member that is being deleted.
	ReasonDeleting = "Deleting"
	// ReasonHealthUnknown goes with Unknown, for a cluster that shows no fault
	// and has members whose health is not known.
	ReasonHealthUnknown = "HealthUnknown"
	// ReasonInspectionFailed goes with Unknown: etcd could not be asked.
	ReasonInspectionFailed = "InspectionFailed"
	// ReasonConnectionDown goes with Unknown: the API server is out of reach.
	ReasonConnectionDown = "ConnectionDown"
)

const defaultConditionGrace = 5 * time.Minute

// ExpectedMember is a machine that should have an etcd member.
type ExpectedMember struct {
	// Name is the machine's key in [Conditions.Members], and must be unique.
	Name string
	// Node is empty while the machine is being provisioned. With [etcdpool.PortForward.ByPod] it is the pod's name.
	Node     string
	Deleting bool
	// Generation becomes the ObservedGeneration of the member's condition.
	Generation int64
}

// Conditions is what one pass writes to the status and the next reads back.
type Conditions struct {
	// Cluster is EtcdClusterHealthy.
	Cluster metav1.Condition
	// Members holds EtcdMemberHealthy for each expected member, by its name.
	Members map[string]metav1.Condition
	// DownSince is when the present outage began, or nil. It is set once for
	// each outage. Store it with the conditions: without it, every restart of
	// the operator begins the grace period again.
	DownSince *metav1.Time
}

// ConditionInput is the whole input of [EtcdConditions].
type ConditionInput struct {
	// Report and Err are both results of [etcdadmin.Admin.Inspect]. Err may also be an error that kept you from calling
	// Inspect.
	Report etcdadmin.Report
	Err    error
	// Expected may be in any order.
	Expected []ExpectedMember
	// Previous is the last pass's result. Parts that are missing count as never set.
	Previous Conditions
	// Connection is the result of [etcdpool.Pool.Status]. It shows when an
	// outage began if Previous has no DownSince. With neither, an outage has no
	// grace period, because nothing would show when that period is over.
	Connection etcdpool.Status
	// Generation becomes the cluster condition's ObservedGeneration.
	Generation int64
	// Grace is how long the previous conditions are kept in an outage. If it is
	// negative they are not kept at all. Default: 5 min.
	Grace time.Duration
	// Now defaults to the clock's time.
	Now time.Time
}

// EtcdConditions turns an inspection into conditions. It does no I/O and leaves
// its input alone. The same findings give the same conditions, with no address
// or timing in their messages, so writing them does not set off another write.
//
// In an outage, a condition about which nothing new is known stays as it was for the grace period. graceLeft is then
// positive: requeue no later than that. An outage is a connection error in Err, or a member that could not be inspected
// because the API server is out of reach. A member that is known to be broken is reported at once.
//
// A [remoteerr.OverloadError] in Err says nothing about the cluster either, so it gets the same
// grace period. That period starts at the first pass whose inspection failed with the error.
//
// Any other outage is dated by Previous.DownSince, or else by Connection: from when etcd last answered or, if etcd
// never connected or is still up, from when the API server went down.
//
// A member is NotHealthy if it is Unhealthy, a learner, has an alarm or is not in a linearizable list. The cluster is
// NotHealthy if a member's condition is False, a member is not expected, the members disagree, another etcd answers,
// or a removed member has left an alarm. Unlike in KubeadmControlPlane, Deleting lasts through an outage, and a
// machine that has no node yet makes the cluster HealthUnknown only if no machine has one.
func EtcdConditions(in ConditionInput) (conditions Conditions, graceLeft time.Duration) {
	if in.Now.IsZero() {
		in.Now = time.Now()
	}
	out := Conditions{Members: make(map[string]metav1.Condition, len(in.Expected))}
	if in.inOutage() {
		// An outage with no known start gets no grace period, because each pass would begin the period again.
		start := in.outageStart()
		out.DownSince = new(metav1.NewTime(cmp.Or(start, in.Now)).Rfc3339Copy())
		if !start.IsZero() {
			graceLeft = max(0, out.DownSince.Add(cmp.Or(in.Grace, defaultConditionGrace)).Sub(in.Now))
		}
	}
	settle := func(kind string, f finding, previous metav1.Condition, generation int64) metav1.Condition {
		if f.outage && graceLeft > 0 && previous.Status != "" {
			return previous
		}
		c := metav1.Condition{Type: kind, Status: f.status, Reason: f.reason, Message: f.message, ObservedGeneration: generation}
		// Round down to whole seconds, as the API server does when it stores the time. Otherwise the result would
		// differ from the stored condition.
		c.LastTransitionTime = metav1.NewTime(in.Now).Rfc3339Copy()
		if previous.Status == c.Status && !previous.LastTransitionTime.IsZero() {
			c.LastTransitionTime = previous.LastTransitionTime
		}
		return c
	}

	r := newRoster(in.Report, in.Err, in.Expected)
	for _, e := range r.expected {
		out.Members[e.Name] = settle(ConditionEtcdMemberHealthy, r.member(e), in.Previous.Members[e.Name], e.Generation)
	}
	out.Cluster = settle(ConditionEtcdClusterHealthy, r.cluster(out.Members), in.Previous.Cluster, in.Generation)
	return out, graceLeft
}

func (in *ConditionInput) inOutage() bool {
	if in.Err != nil {
		return isOutage(in.Err)
	}
	for i := range in.Report.Members {
		if apiServerIsDown(in.Report.Members[i].Cause) {
			return true
		}
	}
	return false
}

// outageStart returns when the outage began, or zero if nothing shows that. It prefers the stored DownSince, which is
// the only source that outlives the process. It does not use the conditions' LastTransitionTime: on a cluster that has
// long been healthy that time is long past, so the grace period would end at once.
func (in *ConditionInput) outageStart() time.Time {
	var start time.Time
	switch {
	case !in.Previous.DownSince.IsZero():
		start = in.Previous.DownSince.Time
	case wasShed(in.Err): // The connection works, so its status does not show when the overload began.
		start = in.Now
	default:
		// Tunnels can outlast the API server, so the outage begins at the members' last answer. But if some members
		// still answer, that time would advance with every probe, so use the time when the API server went down.
		answering := false
		for _, m := range in.Connection.Members {
			answering = answering || m.State.Up()
			if m.LastSuccess.After(start) {
				start = m.LastSuccess
			}
		}
		if start.IsZero() || answering && in.Connection.State == etcdpool.StateDown {
			start = in.Connection.Since
		}
	}
	if start.After(in.Now) { // Another replica's clock may be ahead.
		return in.Now
	}
	return start
}

// isOutage reports whether err counts as an outage. A cancellation counts, so
// that an operator that is stopping does not wipe out the known conditions.
func isOutage(err error) bool {
	if failure, ok := remoteerr.Find(err); ok {
		return failure.Reason != remoteerr.NotReady
	}
	return wasShed(err) || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

// wasShed reports whether err holds an OverloadError and no connection error.
func wasShed(err error) bool {
	_, shed := errtree.Find[*remoteerr.OverloadError](err)
	_, unreached := remoteerr.Find(err)
	return shed && !unreached
}

func apiServerIsDown(err error) bool {
	failure, ok := remoteerr.Find(err)
	return ok && failure.Target == remoteerr.APIServer && failure.Reason != remoteerr.NotReady
}
