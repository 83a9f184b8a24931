// Package soak holds a test that puts the pool through a seeded schedule of
// faults under load. "make soak" runs it at length; a failure names the seed
// that replays its schedule.
package soak
