package remoteerr

import "github.com/goetcdpool/go-etcdpool/internal/errtree"

// Find returns the first connection error in err. Unlike [errors.As] it also
// looks inside Kubernetes' Aggregate, at any depth.
func Find(err error) (*RemoteClusterConnectionError, bool) {
	return errtree.Find[*RemoteClusterConnectionError](err)
}
