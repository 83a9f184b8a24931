// Package etcdadmin looks after the etcd of the clusters in a pool.
//
// [Admin.Inspect] asks every member about itself, in parallel, and returns a [Report]. A
// member is [Healthy] if it has just done its job, and [Unhealthy] if it is known to be
// broken. Without proof of either it is [Unknown]. So a member with a stalled disk is
// not counted on, and a broken tunnel is not taken for a reason to replace a machine.
//
// [Report.MayRemove], [Report.MayAdd] and [Report.NextLeader] apply the quorum rules to a report.
// [Admin.Remove], [Admin.MoveLeader], [Admin.AddLearner] and [Admin.Promote] add an entry to etcd's
// log, inspect again, and act only if the rules allow it on that new report. They take turns, so
// that only one of them acts on a cluster at a time, and they can be repeated after any error.
//
// [Report.MayStop], [Report.NextToStop] and [Report.MayUpgrade] plan a rolling restart or upgrade, and
// [Admin.Restart] takes one member through it. [WithMetrics] exports what each inspection finds.
//
// [Report.MemberOn], [Report.Unaccounted] and [Admin.RemoveNode] identify members by
// the names of their machines' nodes, and work even when those machines are dead.
//
// [Admin.Defragment], [Admin.Verify], [Admin.RecoverSpace] and [Admin.Disarm] take the
// same turns, and look after the database. [Admin.Snapshot] streams a verified backup.
// Turns only order the calls of one Admin: [WithLocker] adds a lock across processes.
//
// A call that is worth repeating fails with an [UnsafeError], a [NotYetError],
// an [OutcomeUnknownError] or a connection error. Test for the first three
// first, since they may wrap a connection error.
//
// A report is plain data. Tests of code that acts on one can write it as a
// literal.
package etcdadmin
