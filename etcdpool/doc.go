// Package etcdpool hands out API and etcd clients for remote Kubernetes
// clusters, built from the freshest credentials.
//
// Clients are stable, and the connections under them are replaceable. Get a
// client whenever you need one, or keep it: there is nothing to release. When
// the Secrets change or a connection breaks, the pool makes a new connection,
// moves all clients to it and drains the old one.
//
// Every failure to reach a cluster, from a getter or from a client, is a
// [remoteerr.RemoteClusterConnectionError]. What a server answered is passed
// through unchanged. A call ends by its deadline or within the bound that
// [Options] states. It fails at once while its cluster is known to be down, or
// with a [remoteerr.OverloadError] if the rate limit would hold it up too long.
//
// Operators that have a controller-runtime manager should build their pool with
// kcpadapter.NewPool, which also watches the Secrets.
package etcdpool
