// Package capi implements Cluster API's [clustercache.ClusterCache] on an
// [etcdpool.Pool]. A provider switches by calling [SetupWithManager] in place of
// [clustercache.SetupWithManager]; its reconcilers stay as they are.
//
// Clients and watches then last through outages, rotations and moves of the
// endpoint, and a changed kubeconfig is in use as soon as it is seen to work.
//
// Every failure to reach a cluster, from a getter or from a client that one
// returned, matches [clustercache.ErrClusterNotConnected] in [errors.Is] and
// [remoteerr.RemoteClusterConnectionError] in [errors.As].
//
// Use [New] to tune the pool, or to use it for etcd as well. [ClusterCache.EtcdClient]
// puts KubeadmControlPlane's own etcd client on it.
//
// The package is a module of its own, so that the pool's other users do not
// depend on Cluster API.
package capi
