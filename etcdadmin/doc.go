// Package etcdadmin looks after the etcd of the clusters in a pool.
//
// [Admin.Inspect] asks every member about itself, in parallel, and returns a
// [Report]. A member is [Healthy] if it has just done its job, and [Unhealthy] if it
// is known to be broken. Without proof it is [Unknown], so that neither a stalled
// disk is counted on, nor a broken tunnel taken for a reason to replace a machine.
//
// [Report.MayRemove], [Report.MayAdd] and [Report.NextLeader] apply the quorum
// rules to a report. [Admin.Remove], [Admin.MoveLeader], [Admin.AddLearner] and
// [Admin.Promote] apply them to one from after a new entry in the log, and then act.
// They take turns on each cluster, and can be repeated after any error.
//
// [Report.MemberOn], [Report.Unaccounted] and [Admin.RemoveNode] go by the names of
// machines' nodes, also when those are dead.
//
// [Admin.Defragment], [Admin.Verify], [Admin.RecoverSpace] and [Admin.Disarm] take
// the same turns, and look after the database. [Admin.Snapshot] streams a verified backup.
// The turns are those of one Admin: [WithLocker] adds a lock across processes.
//
// A call that is worth repeating fails with an [UnsafeError], a [NotYetError],
// an [OutcomeUnknownError] or a connection error. Test for the first three
// first, since they may wrap a connection error.
//
// A report is plain data. Tests of code that acts on one can write it as a
// literal.
package etcdadmin
