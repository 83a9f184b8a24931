package remoteerr

import (
	"errors"

	"github.com/goetcdpool/go-etcdpool/internal/errtree"
)

// Find returns the first connection error in err. Unlike [errors.As] it also
// looks inside Kubernetes' Aggregate, at any depth.
func Find(err error) (*RemoteClusterConnectionError, bool) {
	for ; err != nil; err = errors.Unwrap(err) {
		if found, ok := err.(*RemoteClusterConnectionError); ok { //nolint:errorlint // This is the walk over the tree.
			return found, true
		}
		members, _ := errtree.Members(err)
		for _, member := range members {
			if found, ok := Find(member); ok {
				return found, true
			}
		}
	}
	return nil, false
}
