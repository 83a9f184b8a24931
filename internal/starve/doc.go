// Package starve has only tests. They run an operator as a process of its own, stop it or hold it to a share of
// a CPU, and check that it blames no cluster for that.
package starve
