package testutil

import "go.etcd.io/etcd/server/v3/lease"

// PutLocally writes to a running member's store behind the log's back, so that
// its data really differs from the others'.
func (m *Member) PutLocally(key, value string) {
	m.server().KV().Put([]byte(key), []byte(value), lease.NoLease)
}
