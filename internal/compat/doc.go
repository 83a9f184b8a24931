// Package compat tests the pool and etcdadmin on etcd's own programs, under grey faults.
// "make test-etcd" runs it on each release that contributing/README.md lists.
package compat
