//go:build real

package realworld

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// maxStaleness is the default bound on the age of a cached read.
const maxStaleness = 25 * time.Second

// An outage takes something away from a site, and brings it back.
type outage struct {
	begin, end func(*testing.T)
	// reason is what the pool must settle on, unless except names its route.
	reason remoteerr.Reason
	except map[string]remoteerr.Reason
	// sparesAPI is set if only the way to the kubelets is lost, and stopsServer if the API server is not running.
	sparesAPI, stopsServer bool
}

// A change is an account that was created during an outage. The zero value stands for none.
type change struct {
	account string
	made    time.Time
}

// An aftermath checks, once an outage is over, what the calls during it have really done.
type aftermath func(*testing.T)

// survive takes all operators through an outage, during which the servers change.
func (g outage) survive(t *testing.T, s *site) {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	commands := map[*operator]func() error{}
	for _, o := range s.operators {
		o.awaitHealthy(t)
		commands[o] = o.background(ctx, t, etcdpool.ExecOptions{Command: []string{"hang"}})
	}

	aftermaths := make([]aftermath, len(s.operators))
	g.begin(t)
	s.addKey(t)
	var missed change
	if !g.stopsServer {
		missed = change{account: s.addAccount(t), made: time.Now()}
	}
	t.Run("During", func(t *testing.T) {
		s.each(t, func(t *testing.T, o *operator) {
			aftermaths[slices.Index(s.operators, o)] = g.refusesChanges(t, o)
			if g.sparesAPI {
				g.losesOnlyEtcd(t, o, missed)
			} else {
				g.goesDown(t, o, missed)
			}
			failure := wantFailure(t, "the command that was running", commands[o]())
			wantEqual(t, "the command may have started", failure.MaybeSent && ctx.Err() == nil, true)
		})
	})
	g.end(t)
	t.Run("After", func(t *testing.T) {
		s.each(t, func(t *testing.T, o *operator) {
			o.awaitHealthy(t)
			usesItsClients(t, o)
			inspects(t, o)
			testutil.NoError(t, o.echo(t.Context(), newName()))
			if check := aftermaths[slices.Index(s.operators, o)]; check != nil {
				check(t)
			}
		})
	})
}

// refusesChanges makes changes as the outage begins. None may succeed,
// and none that is reported as unsent may ever happen.
func (g outage) refusesChanges(t *testing.T, o *operator) aftermath {
	ctx, name := t.Context(), newName()
	var create, put, command remoteerr.RemoteClusterConnectionError
	var calls sync.WaitGroup
	if !g.sparesAPI {
		calls.Go(func() { create = wantFailure(t, "a create", o.live.Create(ctx, account(name))) })
	}
	calls.Go(func() { put = wantFailure(t, "a put", errOf(o.etcd.Put(ctx, keyPrefix+name, ""))) })
	calls.Go(func() { command = wantFailure(t, "a command", o.echo(ctx, name)) })
	calls.Wait()
	return func(t *testing.T) {
		created := errOf(o.site.accounts().Get(t.Context(), name, metav1.GetOptions{})) == nil
		stored := testutil.Must(o.site.Etcd.Admin().Get(t.Context(), keyPrefix+name)).Count > 0
		wantEqual(t, "an unsent create has happened", created && !create.MaybeSent, false)
		wantEqual(t, "an unsent put has happened", stored && !put.MaybeSent, false)
		wantEqual(t, "an unsent command has run", o.site.runsOf(name) > 0 && !command.MaybeSent, false)
	}
}

func (g outage) reasonFor(o *operator) remoteerr.Reason {
	if reason, ok := g.except[o.route]; ok {
		return reason
	}
	return g.reason
}

func (g outage) goesDown(t *testing.T, o *operator, missed change) {
	testutil.EventuallyEqual(t, "the pool is down", func() remoteerr.Reason {
		if missed.account != "" && time.Since(missed.made) > maxStaleness {
			wantFailure(t, "a cached read that would be too old", readAccount(t.Context(), o.cached, missed.account))
		}
		if failure, ok := remoteerr.Find(o.status().Err); ok && o.status().State == etcdpool.StateDown {
			return failure.Reason
		}
		return ""
	}, g.reasonFor(o))
	t.Log(o.status().Err)
	ctx := t.Context()
	for what, err := range map[string]error{
		"a live read":   readAccount(ctx, o.live, "absent"),
		"a cached read": readAccount(ctx, o.cached, "absent"),
		"a command":     o.echo(ctx, newName()),
	} {
		wantEqual(t, "the reason for "+what, wantFailure(t, what, err).Reason, g.reasonFor(o))
	}
	wantFailure(t, "a read from etcd", errOf(o.etcd.Get(ctx, keyPrefix)))
	blamesNoMember(t, o)
}

func (g outage) losesOnlyEtcd(t *testing.T, o *operator, missed change) {
	ctx := t.Context()
	testutil.EventuallyEqual(t, "every member is down", func() bool {
		return !slices.ContainsFunc(o.status().Members, func(m etcdpool.MemberStatus) bool { return m.State != etcdpool.StateDown })
	}, true)
	for what, err := range map[string]error{
		"a read from etcd": errOf(o.etcd.Get(ctx, keyPrefix)),
		"a command":        o.echo(ctx, newName()),
	} {
		wantEqual(t, "the reason for "+what, wantFailure(t, what, err).Reason, g.reasonFor(o))
	}
	blamesNoMember(t, o)
	wantEqual(t, "the state", o.status().State, etcdpool.StateConnected)
	testutil.NoError(t, readAccount(ctx, o.live, missed.account))
	testutil.Eventually(t, "the cache has the account", func() error { return readAccount(ctx, o.cached, missed.account) })
}

// blamesNoMember checks that an inspection says nothing about members that work and cannot be reached.
func blamesNoMember(t *testing.T, o *operator) {
	report, err := o.admin.Inspect(t.Context(), o.site.Key)
	wantFailure(t, "an inspection", err)
	wantEqual(t, "the quorum is called lost", report.QuorumIsLost(), false)
	for _, m := range report.Members {
		wantEqual(t, "the health of "+m.Name, m.Health, etcdadmin.Unknown)
	}
}

// wantFailure checks that err is a complete connection error.
func wantFailure(t *testing.T, what string, err error) remoteerr.RemoteClusterConnectionError {
	t.Helper()
	failure, ok := remoteerr.Find(err)
	if !ok || failure.Name == "" || failure.RetryAfter <= 0 {
		t.Errorf("%s: got %v, want a connection error", what, err)
		return remoteerr.RemoteClusterConnectionError{}
	}
	return *failure
}
