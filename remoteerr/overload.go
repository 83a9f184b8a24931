package remoteerr

import "time"

// OverloadError is a call that the pool did not send, because its turn under
// the cluster's rate limit would have come too late. A pointer to it is the error.
//
// It is no connection error: it says that the program asks too much, and nothing
// about the cluster. It matches context.DeadlineExceeded if the call had too
// little time left.
type OverloadError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Err says how long the queue was. Unwrap returns it.
	Err error
	// RetryAfter is when another try is worth making. It is always positive.
	RetryAfter time.Duration
}

// Error names the cluster and the cause.
func (e *OverloadError) Error() string {
	text := "too many API calls, so this one was not sent"
	if e.Name != "" {
		text = "cluster " + e.Name + ": " + text
	}
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	return text
}

// Unwrap returns the cause.
func (e *OverloadError) Unwrap() error { return e.Err }
