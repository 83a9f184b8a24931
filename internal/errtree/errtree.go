// Package errtree looks inside errors that join several other errors. The standard package errors is not enough for
// that, because Kubernetes' Aggregate has no Unwrap method.
package errtree

import "errors"

// Find returns the first error of a type in the tree.
func Find[E error](err error) (E, bool) {
	for ; err != nil; err = errors.Unwrap(err) {
		if found, ok := err.(E); ok { //nolint:errorlint // This is the walk over the tree.
			return found, true
		}
		members, _ := Members(err)
		for _, member := range members {
			if found, ok := Find[E](member); ok {
				return found, true
			}
		}
	}
	var none E
	return none, false
}

// Members returns the errors that err joins, as the result of errors.Join and
// Kubernetes' Aggregate do. It reports false if err is not of such a type: use
// errors.Unwrap for an error that wraps just one other.
func Members(err error) (members []error, joined bool) {
	switch e := err.(type) { //nolint:errorlint // The caller does the unwrapping.
	case interface{ Errors() []error }:
		return e.Errors(), true
	case interface{ Unwrap() []error }:
		return e.Unwrap(), true
	}
	return nil, false
}
