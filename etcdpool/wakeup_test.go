package etcdpool_test

import (
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// duringAProbe connects with a token, and returns when the server has answered
// a routine probe and the pool has yet to hear of it.
func (b *bubble) duringAProbe(token string) *stall {
	b.t.Helper()
	b.handle(token, clusterWithUID("one"))
	b.publish(b.secret(token))
	testutil.NoError(b.t, b.call())
	probe := b.stallAnswer(probePath)
	probe.await("a probe")
	return probe
}

func TestCredentialsThatArriveAsTheBreakerOpensSkipTheBackoff(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t)
		probe := b.duringAProbe("old")
		b.handle("old", answering(http.StatusBadGateway))
		var callers []func() error
		for range 3 {
			callers = append(callers, inBackground(t, b.call))
		}
		synctest.Wait()
		wantEqual(t, "the breaker is open", b.status().BreakerOpen, true)

		b.handle("new", clusterWithUID("one"))
		b.publish(b.secret("new"))
		synctest.Wait()
		probe.release()
		b.settle()

		testutil.NoError(t, b.call())
		wantEqual(t, "state", b.status().State, etcdpool.StateConnected)
		for _, result := range callers {
			_ = result() // It may have failed, or been sent again with the new token.
		}
	})
}

func TestA401IsNotExcusedByAProbeThatWasAnsweredBeforeIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t)
		probe := b.duringAProbe("revoked")
		b.handle("revoked", answering(http.StatusUnauthorized))
		result := inBackground(t, b.call)
		synctest.Wait()
		probe.release()
		wantReason(t, result(), remoteerr.Unauthorized)
	})
}
