// Package pooltest gives a test a real pool on a real, embedded etcd cluster,
// with switches for the faults that an operator must survive, and machines that
// it can create and delete.
//
// Everything runs on loopback and ends with the test. For etcd alone it needs
// nothing but Go. With [Options.APIServer] it also runs kube-apiserver, and
// reaches etcd through port-forwards as in production. To run a manager of your
// own against that, see [NewManagement].
//
// A switch that breaks something returns when it is broken, and one that mends
// or changes something returns when the pool works again, so tests need no
// sleeps. Switches add up, and none waits for what another has broken.
// A switch that fails ends the test: call them from the test's own goroutine.
//
// The methods that take a context stand in for an infrastructure provider. They
// return errors, and the reconciler under test may call them from any goroutine.
package pooltest
