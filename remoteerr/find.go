package remoteerr

import "errors"

// aggregate is Kubernetes' errors.Aggregate, which has no Unwrap method.
type aggregate interface {
	error
	Errors() []error
}

// Find returns the first connection error in err. Unlike [errors.As] it also
// looks inside Kubernetes' Aggregate, at any depth.
func Find(err error) (*RemoteClusterConnectionError, bool) {
	for ; err != nil; err = errors.Unwrap(err) {
		var members []error
		switch e := err.(type) { //nolint:errorlint // This is the walk over the tree.
		case *RemoteClusterConnectionError:
			return e, true
		case aggregate:
			members = e.Errors()
		case interface{ Unwrap() []error }:
			members = e.Unwrap()
		}
		for _, member := range members {
			if found, ok := Find(member); ok {
				return found, true
			}
		}
	}
	return nil, false
}
