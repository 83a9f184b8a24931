package etcdadmin

// UnsafeError means that a change was not tried, because it would put the
// cluster at risk as it stands now.
type UnsafeError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Change is what was asked for, and Reason why it is unsafe.
	Change, Reason string
}

func (e *UnsafeError) Error() string {
	return "cluster " + e.Name + ": it is unsafe to " + e.Change + ": " + e.Reason
}

// NotYetError means that a change was not made, for a reason that passes by
// itself, such as a learner that is still catching up or another change.
type NotYetError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Change is what was asked for.
	Change string
	// Err is etcd's answer, or what is being waited for.
	Err error
}

func (e *NotYetError) Error() string {
	return "cluster " + e.Name + ": cannot " + e.Change + " yet: " + causeOf(e.Err)
}

// Unwrap returns Err.
func (e *NotYetError) Unwrap() error { return e.Err }

// OutcomeUnknownError means that a change was sent and may have been made. Ask
// for it again: every change reads the state first.
type OutcomeUnknownError struct {
	// Name is the cluster, as "namespace/name".
	Name string
	// Change is what was asked for.
	Change string
	// Err is what happened in place of an answer.
	Err error
}

func (e *OutcomeUnknownError) Error() string {
	return "cluster " + e.Name + ": the attempt to " + e.Change + " has an unknown outcome: " + causeOf(e.Err)
}

// Unwrap returns Err.
func (e *OutcomeUnknownError) Unwrap() error { return e.Err }

func causeOf(err error) string {
	if err == nil {
		return "no cause is known"
	}
	return err.Error()
}
