// Package compat tests the pool on an old etcd server. "make test-old-etcd"
// finds one and runs it.
package compat
