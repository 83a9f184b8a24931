// Package explore looks for faults in etcdadmin that nobody has thought of. It runs
// seeded schedules of grey faults, of calls and of the manual's recipes on real
// members, and judges each call from outside. "make explore" runs it.
//
// A seed fixes a schedule's choices, and not its timing. So a failure prints all that
// the schedule did, and its seed may need several runs to fail again.
package explore
