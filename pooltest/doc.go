// Package pooltest gives a test a real pool on a real, embedded etcd cluster,
// with switches for the faults that an operator must survive, and machines that
// it can create and delete.
//
// Everything runs on loopback and ends with the test. For etcd alone it needs
// nothing but Go. With [Options.APIServer] it also runs kube-apiserver, and
// reaches etcd through port-forwards as in production. To run a manager of your
// own against that, see [NewManagement]. For an operator that runs etcd in pods of its own, see [Options.Pods].
//
// A switch is a method that breaks, mends or changes something, such as [Cluster.Cut]. If it breaks something, it
// returns when the fault is in place. Otherwise it returns when the pool works again, so tests need no sleeps. The
// effects of switches add up, and no switch waits for something that another switch has broken. A switch that fails
// ends the test, so call switches from the test's own goroutine. In this package, a link is the network path from the
// pool to a server. Each link passes through a relay, which is a TCP proxy that a switch can cut or freeze.
//
// The methods that take a context, such as [Cluster.RestartMember], stand in for an infrastructure provider. They
// return errors, and the reconciler under test may call them from any goroutine.
package pooltest
