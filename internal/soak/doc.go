// Package soak holds a test that puts the pool through a seeded schedule of
// faults under load, on a standalone API server and on a stacked control plane.
// "make soak" runs it at length; a failure names the rig and the seed that replay
// its schedule. "make test-soak" shows that it catches bugs.
//
// It holds calls to real time limits and needs the CPUs to itself, so it has the
// build tag soak, and "make test" runs it after all other packages.
package soak
