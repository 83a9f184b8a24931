package kcpadapter_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	kerrors "k8s.io/apimachinery/pkg/util/errors"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func down(retryAfter time.Duration) error {
	err := remoteerr.New(remoteerr.APIServer, remoteerr.Refused, errors.New("connection refused"))
	err.RetryAfter = retryAfter
	return err
}

func aggregate(errs ...error) error { return kerrors.NewAggregate(errs) }

func wrapped(err error) error { return fmt.Errorf("checking: %w", err) }

type emptyAggregate struct{}

func (emptyAggregate) Error() string   { return "empty" }
func (emptyAggregate) Errors() []error { return nil }

func TestResultAbsorbsWhatIsWorthWaitingOutAndNothingElse(t *testing.T) {
	const s = time.Second
	other := errors.New("conflict")
	for _, tc := range []struct {
		name      string
		own, want time.Duration
		err       error
		stays     bool
	}{
		{name: "no error"},
		{name: "no error and an own wait", own: s, want: s},
		{name: "bare", err: down(3 * s), want: 3 * s},
		{name: "a longer own wait", own: 9 * s, err: down(3 * s), want: 9 * s},
		{name: "a shorter own wait", own: s, err: down(3 * s), want: s},
		{name: "a negative own wait", own: -s, err: down(3 * s), want: 3 * s},
		{name: "no RetryAfter", err: down(0), want: 5 * s},
		{name: "wrapped twice", err: wrapped(wrapped(down(s))), want: s},
		{name: "joined", err: errors.Join(down(3*s), down(2*s), down(4*s)), want: 2 * s},
		{name: "an aggregate of one", err: aggregate(down(s)), want: s},
		{name: "nested", err: wrapped(aggregate(down(3*s), errors.Join(wrapped(aggregate(down(2*s)))))), want: 2 * s},
		{name: "a cause that is itself joined", err: remoteerr.New(remoteerr.Etcd, remoteerr.Timeout, errors.Join(other, other)), want: 5 * s},
		{name: "gone", own: s, err: wrapped(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, other))},
		{name: "filtered out", err: remoteerr.New(remoteerr.APIServer, remoteerr.NotManaged, other)},
		{name: "one gone and one down", err: errors.Join(remoteerr.New(remoteerr.APIServer, remoteerr.Closed, other), down(s)), want: s},
		{name: "overload", err: wrapped(&remoteerr.OverloadError{RetryAfter: 7 * s, Err: context.DeadlineExceeded}), want: 7 * s},
		{name: "unsafe", err: wrapped(&etcdadmin.UnsafeError{}), want: 20 * s},
		{name: "not yet", err: &etcdadmin.NotYetError{Err: other}, want: 5 * s},
		{name: "an unknown outcome", err: &etcdadmin.OutcomeUnknownError{Err: other}, want: s},
		{name: "an unknown outcome in an outage", err: &etcdadmin.OutcomeUnknownError{Err: down(9 * s)}, want: 9 * s},
		{name: "unsafe and down", err: errors.Join(&etcdadmin.UnsafeError{}, down(3*s)), want: 3 * s},
		{name: "unsafe and another error", err: errors.Join(&etcdadmin.UnsafeError{}, other), stays: true},
		{name: "another error", own: s, want: s, err: other, stays: true},
		{name: "cancellation", err: wrapped(context.Canceled), stays: true},
		{name: "joined with another", err: errors.Join(down(s), other), stays: true},
		{name: "aggregated with another", err: wrapped(aggregate(other, down(s))), stays: true},
		{name: "two %w", err: fmt.Errorf("%w, then %w", down(s), other), stays: true},
		{name: "another deep inside", err: errors.Join(down(s), wrapped(aggregate(down(s), wrapped(other)))), stays: true},
		{name: "flattened to text", err: errors.New(down(s).Error()), stays: true},
		{name: "an empty aggregate", err: emptyAggregate{}, stays: true},
		{name: "a wrapper of nothing", err: reconcile.TerminalError(nil), stays: true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			priority := new(7)
			if remoteerr.IsNotOurs(tc.err) {
				priority = nil
			}
			got, err := kcpadapter.Result(reconcile.Result{RequeueAfter: tc.own, Priority: priority}, tc.err)
			if want := (reconcile.Result{RequeueAfter: tc.want, Priority: priority}); got != want {
				t.Errorf("result = %+v, want %+v", got, want)
			}
			if tc.stays && !errors.Is(err, tc.err) || !tc.stays && err != nil {
				t.Errorf("error = %v; should stay: %t", err, tc.stays)
			}
		})
	}
}

func TestWrapLogsAnOutageOnceAndThenReminds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var logs testutil.Logs
		ctx := logr.NewContext(t.Context(), logs.Logger(0))
		var next error
		r := kcpadapter.Wrap(reconcile.TypedFunc[string](func(context.Context, string) (reconcile.Result, error) {
			return reconcile.Result{}, next
		}))
		for _, step := range []struct {
			name, request string
			after         time.Duration
			err           error
			stays         bool
			lines         int
		}{
			{name: "the first failure", request: "a", err: down(time.Second), lines: 1},
			{name: "a repeat", request: "a", after: 4 * time.Minute, err: down(time.Second)},
			{name: "another request", request: "b", err: down(time.Second), lines: 1},
			{name: "the reminder", request: "a", after: time.Minute, err: down(time.Second), lines: 1},
			{name: "a repeat after it", request: "a", err: down(time.Second)},
			{name: "recovery", request: "a"},
			{name: "a new outage", request: "a", err: down(time.Second), lines: 1},
			{name: "another error", request: "c", err: errors.New("conflict"), stays: true},
		} {
			time.Sleep(step.after)
			logs.Reset()
			next = step.err
			result, err := r.Reconcile(ctx, step.request)
			if (err != nil) != step.stays || (result.RequeueAfter == time.Second) != (step.err != nil && !step.stays) {
				t.Errorf("%s: got %+v, %v", step.name, result, err)
			}
			if len(logs.Lines()) != step.lines || len(logs.Lines("connection refused")) != step.lines {
				t.Errorf("%s: want %d lines with the cause, got:\n%s", step.name, step.lines, &logs)
			}
		}
	})
}

func TestAClusterWithNoEtcdKeepsItsReconcilersOwnWait(t *testing.T) {
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: testutil.NewSecretStore()}, Profile: etcdpool.Profile{NoEtcd: true}}))
	defer pool.Close()
	_, cause := pool.Etcd(t.Context(), types.NamespacedName{Namespace: "default", Name: "c1"})
	for _, own := range []reconcile.Result{{}, {RequeueAfter: time.Minute}} {
		if got, err := kcpadapter.Result(own, cause); cause == nil || got != own || err != nil {
			t.Errorf("%v gives %+v and %v, want %+v", cause, got, err, own)
		}
	}
}
