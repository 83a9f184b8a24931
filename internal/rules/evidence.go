package rules

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file decides whether the cluster works through one connection. An answer
// alone proves little: it may come from a gateway that has lost the cluster, or
// from the memory of a server that has lost its etcd.

// Question is a small request that a dial or a probe makes of an API server.
type Question int

// ReadFromEtcd, Readiness and Version are asked in this order, each only if the server denies us the question before
// it. A working cluster is usually asked one question.
const (
	// ReadFromEtcd reads the namespace kube-system from etcd.
	ReadFromEtcd Question = iota
	// Readiness reads /readyz, which includes a check of etcd.
	Readiness
	// Version reads /version.
	Version
	// ReadFromCache reads the same namespace from the server's memory. It is asked together with Readiness, to find out
	// why ReadFromEtcd has failed or is slow.
	ReadFromCache
)

// Evidence is what a dial or a probe has gathered.
type Evidence struct {
	// First is the question to begin with.
	First   Question
	Replies map[Question]Reply
	// Err is why the decisive question has had no reply.
	Err error
}

// Decisive returns the question whose reply decides the outcome, going by the replies so far.
func (e *Evidence) Decisive() Question {
	q := e.First
	if r, ok := e.Replies[ReadFromEtcd]; q == ReadFromEtcd && ok && r.denied() && !r.Anonymous {
		q = Readiness
	}
	if r, ok := e.Replies[Readiness]; q == Readiness && ok && (r.denied() || r.Code < statusBadRequest && !r.Expected) {
		q = Version
	}
	return q
}

// Next returns the question that the next probe should begin with.
func (e *Evidence) Next() Question {
	if e.Replies[e.Decisive()].denied() {
		// Every question was denied, so start again from the first. Only the reply to ReadFromEtcd can tell an API
		// server that gives us few permissions from a server that turns us away altogether: see refusal.
		return ReadFromEtcd
	}
	return e.Decisive()
}

// Wanted returns the questions whose replies are worth waiting for, or none if the evidence is complete. overdue is set
// once the dial or probe has taken longer than it should.
func (e *Evidence) Wanted(overdue bool) []Question {
	q := e.Decisive()
	r, answered := e.Replies[q]
	wanted := []Question{q}
	if q == ReadFromEtcd && (overdue && !answered || r.Code >= statusServerError && !e.BlamesStorage()) {
		wanted = append(wanted, ReadFromCache, Readiness)
	} else if q == ReadFromEtcd && e.Throttled() {
		// API servers do not throttle /readyz, so it can still show whether the server has lost its etcd.
		wanted = append(wanted, Readiness)
	}
	return slices.DeleteFunc(wanted, func(q Question) bool {
		_, answered := e.Replies[q]
		return answered
	})
}

// Failure returns why the cluster does not work through the connection, or nil.
func (e *Evidence) Failure() error {
	q := e.Decisive()
	r, answered := e.Replies[q]
	switch {
	case (!answered || r.Code >= statusServerError) && e.BlamesStorage(), e.Throttled() && e.readinessNamesEtcd():
		return e.storageFailure()
	case !answered:
		return e.Err
	case r.Failure() != nil:
		return r.Failure()
	case r.Expected, e.Throttled(), e.Unready():
		return nil
	case r.Code >= statusServerError:
		return unreachable("%s answered %s", r.From, r.quote())
	case q == ReadFromEtcd && r.denied():
		// Either the server did not ask for a client certificate from our issuer, or we have no certificate.
		return unauthorized("the server took us for an anonymous user: " + r.quote())
	case q == ReadFromEtcd && r.Audited:
		return nil
	default:
		return e.refusal(r)
	}
}

// refusal judges a server that has given none of the answers that were expected.
func (e *Evidence) refusal(last Reply) error {
	first, ok := e.Replies[e.First]
	if !ok {
		first = last
	}
	switch {
	case first.AboutNamespace:
		// The refusal names the namespace, so it is from a working API server, which just gives us few permissions.
		return nil
	case first.Code == statusForbidden && first.Audited && !first.AboutPath:
		return unauthorized(fmt.Sprintf("the API server at %s refuses every request with %s", first.From, first.quote()))
	case first.Code == statusForbidden && !first.Audited:
		return unauthorized(fmt.Sprintf("%s refuses every request with %s", first.From, first.quote()))
	case first.Audited:
		return unreachable("the API server at %s answered %s: check the path in the kubeconfig's server", first.From, first.quote())
	default:
		return unreachable("%s answered %s, and not as a Kubernetes API server does: check the kubeconfig's server", first.From, first.quote())
	}
}

// BlamesStorage reports whether the replies show that the server's etcd is to blame for a read that failed or hangs.
func (e *Evidence) BlamesStorage() bool {
	return e.Replies[ReadFromCache].Expected || e.readinessNamesEtcd()
}

func (e *Evidence) readinessNamesEtcd() bool {
	return slices.ContainsFunc(e.Replies[Readiness].FailedChecks, func(check string) bool { return strings.HasPrefix(check, "etcd") })
}

func (e *Evidence) storageFailure() error {
	sign := "it answers from memory"
	if e.readinessNamesEtcd() {
		sign = "its /readyz names etcd"
	}
	if r, answered := e.Replies[ReadFromEtcd]; answered && r.Code >= statusServerError {
		sign += ", and a read from etcd gets " + r.quote()
	} else if !answered && e.First == ReadFromEtcd {
		sign += ", and a read from etcd gets no answer"
	}
	return remoteerr.New(remoteerr.APIServer, remoteerr.StorageUnavailable,
		fmt.Errorf("the API server cannot reach its etcd, which may have lost its quorum: %s", sign))
}

// Unready reports whether the server answers but fails its readiness check for a reason other than etcd, as when it is
// starting or shutting down.
func (e *Evidence) Unready() bool {
	return e.Decisive() == Readiness && len(e.Replies[Readiness].FailedChecks) > 0 && !e.readinessNamesEtcd()
}

// Identity returns the UID of the namespace kube-system, if that was read.
func (e *Evidence) Identity() types.UID { return e.Replies[ReadFromEtcd].Identity }

// Throttled reports whether the decisive question was answered with a 429.
func (e *Evidence) Throttled() bool { return e.Replies[e.Decisive()].Code == statusTooManyRequests }

// PathIsClear reports whether a question asked after the decisive one has a reply, which shows that the network works.
func (e *Evidence) PathIsClear() bool {
	return e.Replies[ReadFromCache].Code != 0 || e.Decisive() == ReadFromEtcd && e.Replies[Readiness].Code != 0
}
