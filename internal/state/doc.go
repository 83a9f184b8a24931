// Package state makes the decisions about one cluster that depend on what has happened before. It has no clock, lock,
// goroutine or I/O: package cluster, the driver, tells it the time and what has happened, and does what it says.
//
// [Machine.Step] takes an [Event] and returns [Action]s. A step has two halves.
// The event's handler records what happened. Then advance looks at the whole
// state and starts whatever is due and possible. A request therefore cannot be
// lost: it stays in the state until advance has served it.
//
// The machine keeps a link to each server: one to the API server, and one to
// each etcd member. A link is in one phase at a time (link.go), and in the
// phase serving it has one connection for callers to use.
//
// Every read, dial and probe is a job with an [ID] that is never used again. A
// job that is no longer wanted is cancelled, and Step drops its result.
//
// Callers do not step the machine to make a call. They read its latest [View], which chooses a member or says why there
// is none (choose.go). When a call fails, package rules says whether to send it again.
//
// contributing/architecture.md has the glossary and the table of transitions.
package state
