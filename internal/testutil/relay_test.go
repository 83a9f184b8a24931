package testutil_test

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestMain(m *testing.M) { testutil.Main(m) }

// echoRelay returns a relay to a server that echoes.
func echoRelay(t *testing.T) *testutil.Relay {
	t.Helper()
	l := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	var wg sync.WaitGroup
	t.Cleanup(func() {
		_ = l.Close()
		wg.Wait()
	})
	wg.Go(func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				_, _ = io.Copy(conn, conn)
				_ = conn.Close()
			})
		}
	})
	return testutil.NewTestRelay(t, l.Addr().String())
}

func dial(t *testing.T, r *testutil.Relay) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", r.Addr())
	testutil.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

type outcome string

const (
	echoes  outcome = "echoes"
	silent  outcome = "is silent"
	broken  outcome = "is broken"
	refused outcome = "is refused"
)

func expect(t *testing.T, which string, conn net.Conn, want outcome) {
	t.Helper()
	wait := time.Minute
	if want == silent {
		wait = 100 * time.Millisecond
	}
	_ = conn.SetDeadline(time.Now().Add(wait))
	_, _ = conn.Write([]byte{1})
	got := echoes
	if _, err := conn.Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) {
		got = silent
	} else if err != nil {
		got = broken
	}
	if got != want {
		t.Fatalf("the %s connection %s, want that it %s", which, got, want)
	}
}

func TestRelaySwitches(t *testing.T) {
	for _, tc := range []struct {
		name               string
		flip               func(*testutil.Relay)
		old, fresh, healed outcome
	}{
		{"FreezeExisting", (*testutil.Relay).FreezeExisting, silent, echoes, echoes},
		{"Freeze", (*testutil.Relay).Freeze, silent, silent, echoes},
		{"Refuse", (*testutil.Relay).Refuse, echoes, refused, echoes},
		{"Cut", (*testutil.Relay).Cut, broken, echoes, broken},
		{"DropReplies", (*testutil.Relay).DropReplies, silent, silent, echoes},
		{"DelaySetup", func(r *testutil.Relay) { r.DelaySetup(time.Hour) }, echoes, silent, echoes},
		{"Retarget", func(r *testutil.Relay) { r.Retarget(echoRelay(t).Addr()) }, echoes, echoes, echoes},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := echoRelay(t)
			old := dial(t, r)
			expect(t, "first", old, echoes)
			tc.flip(r)
			expect(t, "old", old, tc.old)
			if tc.fresh != refused {
				expect(t, "new", dial(t, r), tc.fresh)
			} else if _, err := net.Dial("tcp", r.Addr()); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Fatalf("dial: %v, want ECONNREFUSED", err)
			}
			r.Heal()
			expect(t, "healed", old, tc.healed)
			expect(t, "last", dial(t, r), echoes)
		})
	}
}

func TestRelaySeesAFrozenClientLeave(t *testing.T) {
	r := echoRelay(t)
	r.Freeze()
	conn := dial(t, r)
	testutil.EventuallyEqual(t, "the connection is open", r.Open, 1)
	_ = conn.Close()
	testutil.EventuallyEqual(t, "the connection is closed", r.Open, 0)
	if got := r.Accepted(); got != 1 {
		t.Errorf("accepted %d, want 1", got)
	}
}

func TestRelaySlowsTraffic(t *testing.T) {
	for _, tc := range []struct {
		name  string
		flip  func(*testutil.Relay)
		size  int
		takes time.Duration
	}{
		// A pause for each of the 128 or more chunks would take over half a minute.
		{"Delay pipelines", func(r *testutil.Relay) { r.Delay(250 * time.Millisecond) }, 4 << 20, time.Second}, // TCP's round trip, and the echo's
		{"Throttle", func(r *testutil.Relay) { r.Throttle(100_000) }, 50_000, 500 * time.Millisecond},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := echoRelay(t)
			tc.flip(r)
			start := time.Now()
			conn := dial(t, r)
			_ = conn.SetDeadline(start.Add(20 * time.Second))
			_, err := conn.Write(make([]byte, tc.size))
			testutil.NoError(t, err)
			_, err = io.ReadFull(conn, make([]byte, tc.size))
			testutil.NoError(t, err)
			if took := time.Since(start); took < tc.takes {
				t.Errorf("the echo took %v, want at least %v", took, tc.takes)
			}
		})
	}
}

func TestGoroutineBaselineNoticesALeak(t *testing.T) {
	baseline := testutil.GoroutineBaseline("TestGoroutineBaselineNoticesALeak")
	stop := make(chan struct{})
	go func() { <-stop }()
	if baseline.Check() == nil {
		t.Error("the goroutine went unnoticed")
	}
	close(stop)
	testutil.Eventually(t, "the goroutine has ended", baseline.Check)
}
