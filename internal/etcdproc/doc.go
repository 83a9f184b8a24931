// Package etcdproc is a test rig that runs etcd's members as real processes, of
// any version, and gives them grey faults: those in which a member half works.
// Package testutil has the embedded members, which are quicker to start.
//
// Each arrow is a connection that a fault can strike:
//
//	client → Member.Relay → etcd ← the host's peer proxy ← another member
//
// [Member.Admin] bypasses all of them, so that a test can see what a server really
// holds. A method that fails ends the test, so call those that change anything from
// the test's own goroutine. It needs Linux 5.0, and no privileges.
package etcdproc
