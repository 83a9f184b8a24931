package rules_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

type replies = map[rules.Question]rules.Reply

var (
	expected     = rules.Reply{Code: 200, Kubernetes: true, Audited: true, Expected: true}
	byRBAC       = rules.Reply{Code: 403, Kubernetes: true, Audited: true, AboutNamespace: true}
	byGateway    = rules.Reply{Code: 403, Kubernetes: true}
	wrongPath    = rules.Reply{Code: 403, Kubernetes: true, Audited: true, AboutPath: true}
	lostCluster  = rules.Reply{Code: 503, Kubernetes: true}
	someWebPage  = rules.Reply{Code: 200}
	noSuchPage   = rules.Reply{Code: 404}
	serverFailed = rules.Reply{Code: 500, Kubernetes: true, Audited: true}
)

func failing(checks ...string) rules.Reply { return rules.Reply{Code: 500, FailedChecks: checks} }

func everywhere(r rules.Reply) replies {
	return replies{rules.ReadFromEtcd: r, rules.ReadFromCache: r, rules.Readiness: r, rules.Version: r}
}

// examine does as apiconn.Examine, on a server that never answers what is not among its replies.
func examine(server replies) string {
	e := rules.Evidence{Replies: replies{}}
	for _, overdue := range []bool{false, false, false, true} {
		for _, q := range e.Wanted(overdue) {
			if reply, answers := server[q]; answers {
				e.Replies[q] = reply
			}
		}
	}
	if _, answered := e.Replies[e.Decisive()]; !answered {
		e.Err = context.DeadlineExceeded
	}
	outcome := "works"
	if err := e.Failure(); err != nil {
		outcome = string(remoteerr.Classify(err))
	}
	return fmt.Sprintf("%s%s after %d", outcome, when(e.Unready(), ", unready,"), len(e.Replies))
}

func TestWhatTheEvidenceShows(t *testing.T) {
	const stored, memory, readyz, version = rules.ReadFromEtcd, rules.ReadFromCache, rules.Readiness, rules.Version
	check(t, examine, []row[replies, string]{
		{"a working cluster", everywhere(expected), "works after 1"},
		{"throttling", everywhere(rules.Reply{Code: 429}), "works after 2"},
		{"throttling by a server with no etcd", replies{stored: {Code: 429}, readyz: failing("etcd")}, "StorageUnavailable after 2"},
		{"an API server's odd answer", everywhere(rules.Reply{Code: 204, Kubernetes: true, Audited: true}), "works after 1"},
		{"a gateway's imitation of one", everywhere(rules.Reply{Code: 200, Kubernetes: true}), "Unreachable after 1"},
		{"silence", replies{}, "Timeout after 0"},

		{"answers only from memory", replies{memory: expected}, "StorageUnavailable after 1"},
		{"/readyz names etcd", replies{readyz: failing("etcd", "informer-sync")}, "StorageUnavailable after 1"},
		{"errors, but from memory", replies{stored: serverFailed, memory: expected}, "StorageUnavailable after 2"},
		{"a hang that /readyz does not explain", replies{readyz: failing("shutdown")}, "Timeout after 1"},
		{"a gateway has lost the cluster", everywhere(lostCluster), "Unreachable after 3"},
		{"it says so in plain text", everywhere(rules.Reply{Code: 502}), "Unreachable after 3"},

		{"a user with few rights", replies{stored: byRBAC, readyz: expected}, "works after 2"},
		{"whose server has lost its etcd", replies{stored: byRBAC, readyz: failing("etcd-readiness")}, "StorageUnavailable after 2"},
		{"whose server shuts down", replies{stored: byRBAC, readyz: failing("shutdown")}, "works, unready, after 2"},
		{"whose gateway has lost the cluster", replies{stored: byGateway, readyz: lostCluster}, "Unreachable after 2"},
		{"a user with none", replies{stored: byRBAC, readyz: wrongPath, version: wrongPath}, "works after 3"},
		{"a gateway that opens only /version", replies{stored: byGateway, readyz: noSuchPage, version: expected}, "works after 3"},
		{"one with a /readyz of its own", replies{stored: byGateway, readyz: someWebPage, version: expected}, "works after 3"},

		{"a 401", everywhere(rules.Reply{Code: 401}), "Unauthorized after 1"},
		{"an anonymous user", everywhere(rules.Reply{Code: 403, Anonymous: true}), "Unauthorized after 1"},
		{"a gateway that refuses us", everywhere(byGateway), "Unauthorized after 3"},
		{"an API server that refuses everything", everywhere(rules.Reply{Code: 403, Kubernetes: true, Audited: true}), "Unauthorized after 3"},
		{"a wrong path", everywhere(wrongPath), "Unreachable after 3"},
		{"some other web server", everywhere(someWebPage), "Unreachable after 1"},
		{"one with a health check", replies{stored: noSuchPage, readyz: someWebPage, version: noSuchPage}, "Unreachable after 3"},
	})
}

func TestWhatACallersAnswerShows(t *testing.T) {
	// A judgement is for a path that serves objects, where answers have an Audit-Id and
	// where a gateway drops it, and then for any other path.
	judge := func(r rules.Reply) string {
		if err := r.Failure(); err != nil {
			return string(remoteerr.Classify(err))
		}
		names := map[rules.Credence]string{rules.Credible: "credible", rules.Doubtful: "doubtful", rules.IfNotServed: "if-not-served", rules.Spurious: "spurious"}
		return fmt.Sprint(names[r.Credence(true, true)], " ", names[r.Credence(false, true)], " ", names[r.Credence(true, false)])
	}
	check(t, judge, []row[rules.Reply, string]{
		{"an object", expected, "credible credible credible"},
		{"an object with no Audit-Id", rules.Reply{Code: 200, Kubernetes: true}, "doubtful credible doubtful"},
		{"a success that is no object", someWebPage, "spurious spurious doubtful"},
		{"RBAC's refusal", byRBAC, "credible credible credible"},
		{"a conflict with no Audit-Id", rules.Reply{Code: 409, Kubernetes: true}, "doubtful credible doubtful"},
		{"throttling", rules.Reply{Code: 429}, "credible credible credible"},
		{"an API server's own error", serverFailed, "credible credible credible"},
		{"a gateway's Status", lostCluster, "doubtful doubtful doubtful"},
		{"a gateway's refusal", byGateway, "doubtful doubtful doubtful"},
		{"a bare 404", noSuchPage, "spurious if-not-served doubtful"},
		{"an object's NotFound with no Audit-Id", rules.Reply{Code: 404, Kubernetes: true, Specific: true}, "spurious credible doubtful"},
		{"a 404 Status with no Audit-Id", rules.Reply{Code: 404, Kubernetes: true}, "spurious if-not-served doubtful"},
		{"a gateway's error page", rules.Reply{Code: 500}, "spurious spurious doubtful"},
		{"a redirect", rules.Reply{Code: 302}, "doubtful doubtful doubtful"},
		{"a gateway's plain error", rules.Reply{Code: 502}, "Unreachable"},
		{"a 401", rules.Reply{Code: 401, Kubernetes: true}, "Unauthorized"},
	})
}

func TestWhenASearchGoesOn(t *testing.T) {
	after := func(err error) rules.NextStep { return timings.BalancerSearch().After(0, err) }
	check(t, after, []row[error, rules.NextStep]{
		{"a hang-up", io.EOF, rules.NextAtOnce},
		{"a dead backend", failure(remoteerr.Refused), rules.NextAtOnce},
		{"a server with no etcd", failure(remoteerr.StorageUnavailable), rules.NextAfterStagger},
		{"one that cannot read the pod", remoteerr.New("", remoteerr.TunnelFailed, errors.New("etcdserver: request timed out")), rules.NextAtOnce},
		{"a refused upgrade", failure(remoteerr.TunnelFailed), rules.Stop},
		{"refused credentials", failure(remoteerr.Unauthorized), rules.Stop},
	})
	second := func(err error) rules.NextStep { return timings.BalancerSearch().After(1, err) }
	check(t, second, []row[error, rules.NextStep]{
		{"a second hang-up", io.EOF, rules.NextAtOnce},
		{"a gateway's second error, which may be part of a burst", rules.Reply{Code: 502}.Failure(), rules.NextAfterStagger},
	})
	fallsBack := func(err error) bool { return rules.Search{Fallback: true}.After(0, err) == rules.NextAtOnce }
	check(t, fallsBack, []row[error, bool]{
		{"a dead kubelet", remoteerr.New(remoteerr.Etcd, remoteerr.TunnelFailed, io.EOF), true},
		{"an API server that refuses", remoteerr.New(remoteerr.APIServer, remoteerr.Refused, io.EOF), true},
		{"a member that refuses", remoteerr.New(remoteerr.Etcd, remoteerr.Refused, io.EOF), false},
	})
}

func TestWhichFailureASearchReports(t *testing.T) {
	errs := []error{failure(remoteerr.Unreachable), failure(remoteerr.StorageUnavailable), failure(remoteerr.Timeout)}
	reason := func(s rules.Search) remoteerr.Reason { return remoteerr.Classify(s.Failure(errs[:s.Attempts])) }
	check(t, reason, []row[rules.Search, remoteerr.Reason]{
		{"the only one", rules.Search{Attempts: 1}, remoteerr.Unreachable},
		{"the one that names its fault", rules.Search{Attempts: 3}, remoteerr.StorageUnavailable},
		{"the fallback's", rules.Search{Attempts: 2, Fallback: true}, remoteerr.StorageUnavailable},
	})
}

var timings = rules.Timings{DialTimeout: 10 * time.Second}

func failure(reason remoteerr.Reason) *rules.Error {
	return remoteerr.New(remoteerr.APIServer, reason, errors.New("as the test says"))
}

// when returns text if the condition holds, and otherwise nothing.
func when(condition bool, text string) string { return map[bool]string{true: text}[condition] }
