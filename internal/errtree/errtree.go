// Package errtree finds where a tree of errors branches. Package errors cannot
// do that alone, because Kubernetes' Aggregate has no Unwrap method.
package errtree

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
