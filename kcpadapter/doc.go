// Package kcpadapter wires an [etcdpool.Pool] into a controller-runtime manager.
//
// [NewPool] builds a pool that follows the management cluster's Secrets and
// lives as long as the controllers do. [Result], or [Wrap] for a whole
// reconciler, turns "the cluster is out of reach" into a quiet requeue, so that
// a remote outage neither counts as a reconcile error nor builds up the
// controller's backoff.
//
// With [Options.Owner], each cluster is connected and forgotten as the object that stands for it comes and goes.
// [Events] wakes a controller when a connection changes, and a [Watcher] wakes it when an object in a remote cluster
// changes. [Cluster] serves code that is written for controller-runtime's cluster.Cluster.
//
// [EtcdConditions] turns an inspection of etcd into the conditions that a
// KubeadmControlPlane and its Machines carry. Result also requeues the changes
// to etcd that are unsafe, too early or of unknown outcome.
//
// Replicas divide the clusters among themselves with [Options.Filter], and [NewLeaseLocker] keeps them from changing
// one cluster's etcd at once.
//
// The manager's user needs get on the clusters' Secrets. With list and watch as
// well, a change to a Secret is noticed at once. Without them, it is noticed
// when a connection fails or at the next periodic read.
package kcpadapter
