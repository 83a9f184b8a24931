package etcdpool

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/etcdclient"
)

// EtcdClient is etcd's client API on the pool's connections. It is cheap to
// get, may be kept, and is safe for concurrent use.
//
// From [Pool.EtcdMember], all calls go to that member and the endpoint argument
// of Status, Defragment and HashKV is ignored. From [Pool.Etcd], that argument
// must be a node's name or a client URL that only one member has, and
// MoveLeader goes to the leader; none of these fails over.
//
// Watches and keep-alives wait out an outage and resume, on another voter if
// they may. They end when the cluster is forgotten, and when its etcd turns out
// to have been replaced or restored; a keep-alive may instead find its lease gone. Watcher.Close ends only this client's
// watches, and Lease.Close only its keep-alives.
type EtcdClient struct {
	clientv3.KV
	clientv3.Watcher
	clientv3.Lease
	clientv3.Cluster
	clientv3.Maintenance
	clientv3.Auth

	watcher etcdclient.Watcher
	lease   etcdclient.Lease
}

func newEtcdClient(stubs *etcdclient.Stubs) *EtcdClient {
	c := &EtcdClient{
		KV: stubs.KV, Cluster: stubs.Cluster, Maintenance: stubs.Maintenance, Auth: stubs.Auth,
		watcher: etcdclient.Watcher{Stubs: stubs}, lease: etcdclient.Lease{Lease: stubs.Lease, Stubs: stubs},
	}
	c.Watcher, c.Lease = &c.watcher, &c.lease
	return c
}

// Close ends the watches and keep-alives of this client, as their contexts
// would. It is optional, closes no connection and returns nil.
func (c *EtcdClient) Close() error { return errors.Join(c.watcher.Close(), c.lease.Close()) }

// Client returns a new *clientv3.Client on the same connections, for packages
// such as concurrency. Closing it is optional, and ends only its own watches
// and keep-alives. The pool manages the endpoints, so do not call its Sync,
// SetEndpoints, Dial or ActiveConnection.
func (c *EtcdClient) Client() *clientv3.Client {
	own := newEtcdClient(c.watcher.Stubs)
	client := clientv3.NewCtxClient(context.Background())
	client.KV, client.Watcher, client.Lease = own.KV, own.Watcher, own.Lease
	client.Cluster, client.Maintenance, client.Auth = own.Cluster, own.Maintenance, own.Auth
	return client
}
