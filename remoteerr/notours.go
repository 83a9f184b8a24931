package remoteerr

import (
	"errors"

	"github.com/goetcdpool/go-etcdpool/internal/errtree"
)

// IsNotOurs reports whether err says only that a cluster, or the part of it that
// was asked for, is not this pool's to reach: it is filtered out, forgotten or
// deleted, or the pool is closed. Waiting does not mend that, so a reconciler
// should return with no error and no requeue. Every other connection error is worth
// another try, also one whose reason is Closed because of an eviction or a restore.
//
// If err joins several errors, all of them must say so.
func IsNotOurs(err error) bool {
	if failure, ok := err.(*RemoteClusterConnectionError); ok { //nolint:errorlint // This is the walk over the tree.
		_, stillOurs := errors.AsType[freshStart](failure.Err)
		return failure.Reason == NotManaged || failure.Reason == Closed && !stillOurs
	}
	causes, joined := errtree.Members(err)
	if !joined {
		causes = []error{errors.Unwrap(err)}
	}
	found := false
	for _, cause := range causes {
		if cause == nil {
			continue
		}
		if !IsNotOurs(cause) {
			return false
		}
		found = true
	}
	return found
}

// freshStart is a cause after which the pool starts the cluster afresh.
type freshStart interface {
	error
	StartsAfresh()
}
