package etcdpool_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
	utilexec "k8s.io/utils/exec"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// execRig is a cluster behind a gateway, whose one pod runs a few commands.
type execRig struct {
	*fixture
	runs atomic.Int32
	// byLastArgument holds an *atomic.Int32 of runs for each last argument.
	byLastArgument sync.Map
}

// runsOf tells one command's runs from another's. A command whose answer was lost may start after Exec has returned.
func (r *execRig) runsOf(lastArgument string) *atomic.Int32 {
	runs, _ := r.byLastArgument.LoadOrStore(lastArgument, new(atomic.Int32))
	return runs.(*atomic.Int32)
}

func asksFor(protocol string) func(*http.Request) bool {
	return func(r *http.Request) bool {
		return strings.HasSuffix(r.URL.Path, "/exec") && strings.HasPrefix(r.Header.Get("Upgrade"), protocol)
	}
}

var refusesSPDY = only(asksFor("SPDY"), answers(http.StatusBadRequest, "text/plain", "only WebSockets"))

// onBothProtocols gives a test a new rig for each protocol.
func onBothProtocols(t *testing.T, test func(*testing.T, *execRig), options ...option) {
	for protocol, gateway := range map[string]testutil.Hook{"SPDY": nil, "WebSocket": refusesSPDY} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			r := newExecRig(t, options...)
			r.Front.Intercept(gateway)
			test(t, r)
		})
	}
}

func newExecRig(t *testing.T, options ...option) *execRig {
	r := &execRig{fixture: newFixture(t, behindGateway(1), options...)}
	r.Node(0).Kubelet.SetShell(func(ctx context.Context, p testutil.Process) error {
		r.runs.Add(1)
		r.runsOf(p.Args[len(p.Args)-1]).Add(1)
		switch p.Args[0] {
		case "echo":
			fmt.Fprintf(p.Stdout, "%s %q", p.Container, p.Args[1:])
			fmt.Fprint(p.Stderr, "a warning")
		case "cat":
			_, err := io.Copy(p.Stdout, p.Stdin)
			return err
		case "false":
			fmt.Fprint(p.Stderr, "no")
			return utilexec.CodeExitError{Err: errors.New("exit"), Code: 3}
		case "hang":
			fmt.Fprint(p.Stdout, "started")
			<-ctx.Done()
		case "yes":
			for range testutil.Must(strconv.Atoi(p.Args[1])) {
				if _, err := p.Stdout.Write(make([]byte, 1<<20)); err != nil {
					return err
				}
			}
		case "pause":
			time.Sleep(testutil.Must(time.ParseDuration(p.Args[1])))
		default:
			return errors.New("not found\n\x1b[2J")
		}
		return nil
	})
	return r
}

func (r *execRig) exec(ctx context.Context, options etcdpool.ExecOptions) error {
	options.AllowFalseSuccess = true // for input on both protocols
	return r.pool.Exec(ctx, r.Key, r.pod(0), options)
}

// onOutput is a Stdout that calls a function.
type onOutput func()

func (f onOutput) Write(p []byte) (int, error) {
	f()
	return len(p), nil
}

// slowWriter takes 2 MiB a second.
type slowWriter struct{}

func (slowWriter) Write(p []byte) (int, error) {
	time.Sleep(time.Duration(len(p)) * time.Second / (2 << 20))
	return len(p), nil
}

type failingWriter struct{ err error }

func (w failingWriter) Write([]byte) (int, error) { return 0, w.err }

func TestExecReportsWhatTheCommandDid(t *testing.T) {
	t.Parallel()
	onBothProtocols(t, func(t *testing.T, r *execRig) {
		large, errOwn := strings.Repeat("0123456789abcde\n", 1<<14), errors.New("the caller's own")
		succeeds := func(err error) bool { return err == nil }
		for name, tc := range map[string]struct {
			options        etcdpool.ExecOptions
			stdout, stderr string
			outcome        func(error) bool
		}{
			"arguments stay text": {etcdpool.ExecOptions{Command: []string{"echo", "a b&stdin=true#", "", "%2F"}, Container: "etcd"},
				`etcd ["a b&stdin=true#" "" "%2F"]`, "a warning", succeeds},
			"input and its end": {etcdpool.ExecOptions{Command: []string{"cat"}, Stdin: strings.NewReader(large)}, large, "", succeeds},
			"empty input":       {etcdpool.ExecOptions{Command: []string{"cat"}, Stdin: strings.NewReader("")}, "", "", succeeds},
			"an exit code": {etcdpool.ExecOptions{Command: []string{"false"}}, "", "no", func(err error) bool {
				exit, ok := errors.AsType[exec.CodeExitError](err)
				return ok && exit.Code == 3
			}},
			"no such program": {etcdpool.ExecOptions{Command: []string{"nonesuch"}}, "", "", func(err error) bool {
				return apierrors.IsInternalError(err) && strings.Contains(err.Error(), "not found") && !strings.ContainsAny(err.Error(), "\n\x1b")
			}},
			"input that fails": {etcdpool.ExecOptions{Command: []string{"cat"}, Stdin: iotest.ErrReader(errOwn)}, "", "",
				func(err error) bool { return errors.Is(err, errOwn) }},
			"output that fails": {etcdpool.ExecOptions{Command: []string{"hang"}, Stdout: failingWriter{errOwn}}, "", "",
				func(err error) bool { return errors.Is(err, errOwn) }},
		} {
			var stdout, stderr bytes.Buffer
			if tc.options.Stderr = &stderr; tc.options.Stdout == nil {
				tc.options.Stdout = &stdout
			}
			err := r.exec(t.Context(), tc.options)
			if !tc.outcome(err) || errors.Is(err, remoteerr.ErrConnection) || stdout.String() != tc.stdout || stderr.String() != tc.stderr {
				t.Errorf("%s: got %v, %.80q and %q", name, err, &stdout, &stderr)
			}
		}

		// It needs no writer, and follows a move to new credentials.
		from := r.Relay()
		to := testutil.Must(r.MoveEndpoint())
		from.Refuse()
		r.secrets.Set(r.kubeconfig(r.TokenKubeconfig()))
		testutil.NoError(t, r.exec(t.Context(), etcdpool.ExecOptions{Command: []string{"echo"}}))
		if to.Accepted() == 0 {
			t.Error("the new address was not dialled")
		}
	})
}

func TestExecThatIsInterruptedIsNoSuccessAndIsNotRepeated(t *testing.T) {
	t.Parallel()
	onBothProtocols(t, func(t *testing.T, r *execRig) {
		for _, tc := range []struct {
			name      string
			interrupt func()
			reason    remoteerr.Reason
		}{
			{"a cut before the API server", func() { r.Relay().Cut() }, remoteerr.Unreachable},
			{"a cut behind it", r.Node(0).Kubelet.Relay.Cut, remoteerr.Unreachable},
			{"silence", r.Node(0).Kubelet.Relay.FreezeExisting, remoteerr.Timeout},
			{"the cluster's end", func() { r.pool.Forget(r.Key) }, remoteerr.Closed},
		} {
			r.runs.Store(0)
			testutil.Eventually(t, "the pool works", func() error { return errOf(r.pool.LiveClient(t.Context(), r.Key)) })
			err := r.exec(t.Context(), etcdpool.ExecOptions{Command: []string{"hang"}, Stdout: onOutput(tc.interrupt)})
			if failure, _ := remoteerr.Find(err); hasReason(err, tc.reason) != nil || !failure.MaybeSent || r.runs.Load() != 1 {
				t.Errorf("%s: got %v after %d runs", tc.name, err, r.runs.Load())
			}
		}

		// The second is stopped in the middle of a frame.
		for _, command := range []string{"hang", "yes 1000"} {
			ctx, cancel := context.WithCancel(t.Context())
			err := r.exec(ctx, etcdpool.ExecOptions{Command: strings.Fields(command), Stdout: onOutput(cancel)})
			if cancel(); !errors.Is(err, context.Canceled) || errors.Is(err, remoteerr.ErrConnection) {
				t.Errorf("cancelling %s gave %v", command, err)
			}
		}

		theirs := remoteerr.New(remoteerr.Etcd, remoteerr.Unreachable, errors.New("another of the pool's streams broke"))
		for _, options := range []etcdpool.ExecOptions{
			{Command: []string{"cat"}, Stdin: iotest.ErrReader(theirs)}, {Command: []string{"hang"}, Stdout: failingWriter{theirs}},
		} {
			if failure, ok := remoteerr.Find(r.exec(t.Context(), options)); !ok || !failure.MaybeSent {
				t.Errorf("a connection error of the caller's gave %v", failure)
			}
		}
	}, watchful)
}

// Pings are all that such a command's stream carries, for longer than the limit on silence.
func TestExecWaitsForAQuietCommand(t *testing.T) {
	t.Parallel()
	onBothProtocols(t, func(t *testing.T, r *execRig) {
		testutil.NoError(t, r.exec(t.Context(), etcdpool.ExecOptions{Command: []string{"pause", "6s"}}))
	}, watchful)
}

// The far end has finished and closed while most of the output is still on its way.
func TestExecWaitsForASlowWriter(t *testing.T) {
	t.Parallel()
	onBothProtocols(t, func(t *testing.T, r *execRig) {
		testutil.NoError(t, r.exec(t.Context(), etcdpool.ExecOptions{Command: []string{"yes", "8"}, Stdout: slowWriter{}}))
	}, watchful)
}

func TestExecSaysWhetherTheCommandMayHaveStarted(t *testing.T) {
	t.Parallel()
	r := newExecRig(t)
	// losesTheAnswer passes an upgrade on, cannot carry it, and says 502.
	losesTheAnswer := func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		next.ServeHTTP(httptest.NewRecorder(), req)
		w.WriteHeader(http.StatusBadGateway)
	}
	once := func(hook testutil.Hook) testutil.Hook {
		var used atomic.Bool
		return only(func(*http.Request) bool { return !used.Swap(true) }, hook)
	}
	// notRunning is a kubelet's answer, which the API server passes on as it is.
	notRunning := answers(500, "text/plain", `container not found ("etcd")`)
	var webSockets atomic.Int32
	for name, tc := range map[string]struct {
		spdy, webSocket testutil.Hook
		pod, container  string
		stdin           io.Reader
		reason          remoteerr.Reason // none for success
		maybeSent       bool
		says            string
		webSockets      int32
	}{
		"no such pod":                  {pod: "nonesuch", reason: remoteerr.TunnelFailed, says: "not found"},
		"no such container":            {container: "nonesuch", reason: remoteerr.TunnelFailed, says: "not valid for pod"},
		"forbidden":                    {spdy: answersStatus(403, "no create"), webSocket: answersStatus(403, "no get"), reason: remoteerr.TunnelFailed, says: "no get", webSockets: 1},
		"the answer to SPDY is lost":   {spdy: losesTheAnswer, webSockets: 1},
		"it is lost once":              {spdy: once(answers(502, "text/plain", "no upstream"))},
		"it is lost, with input":       {spdy: answers(502, "text/plain", "no upstream"), stdin: strings.NewReader(""), reason: remoteerr.Unreachable, says: "502"},
		"input, and no SPDY":           {spdy: refusesSPDY, stdin: strings.NewReader(""), reason: remoteerr.TunnelFailed, says: "AllowFalseSuccess"},
		"the container is not running": {spdy: once(notRunning), reason: remoteerr.TunnelFailed, says: "container not found"},
		"the same, with no SPDY":       {spdy: refusesSPDY, webSocket: notRunning, reason: remoteerr.TunnelFailed, says: "container not found", webSockets: 1},
		"both answers are lost":        {spdy: losesTheAnswer, webSocket: losesTheAnswer, reason: remoteerr.Unreachable, maybeSent: true, says: "502", webSockets: 1},
	} {
		runs := r.runsOf(name)
		webSockets.Store(0)
		r.Front.Intercept(func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			var hook testutil.Hook
			if asksFor("SPDY")(req) {
				hook = tc.spdy
			} else if asksFor("websocket")(req) {
				hook = tc.webSocket
				webSockets.Add(1)
			}
			if hook == nil {
				next.ServeHTTP(w, req)
			} else {
				hook(w, req, next)
			}
		})
		pod := types.NamespacedName{Namespace: "kube-system", Name: cmp.Or(tc.pod, r.Node(0).Pod)}
		err := r.pool.Exec(t.Context(), r.Key, pod, etcdpool.ExecOptions{Command: []string{"echo", "s3cret", name}, Container: tc.container, Stdin: tc.stdin})
		failure, _ := remoteerr.Find(err)
		switch {
		case webSockets.Load() != tc.webSockets, runs.Load() > 1:
			t.Errorf("%s: %d WebSockets were asked for, and the command ran %d times", name, webSockets.Load(), runs.Load())
		case tc.reason == "":
			testutil.NoError(t, err)
		case hasReason(err, tc.reason, tc.says) != nil, failure.MaybeSent != tc.maybeSent, strings.Contains(err.Error(), "s3cret"), !tc.maybeSent && runs.Load() > 0:
			t.Errorf("%s: got %v after %d runs", name, err, runs.Load())
		}
	}
}

func TestExecRefusesBadInputBeforeItConnects(t *testing.T) {
	t.Parallel()
	f := newFixture(t, members(0))
	pod, command := types.NamespacedName{Namespace: "default", Name: "web"}, []string{"true"}
	for says, tc := range map[string]struct {
		pod     types.NamespacedName
		command []string
	}{
		"there is no command": {pod, nil},
		"longer than 512 KiB": {pod, []string{"echo", strings.Repeat("&", 200<<10)}},
		"invalid pod name":    {types.NamespacedName{Namespace: "default", Name: "../web"}, command},
		"both a namespace":    {types.NamespacedName{Name: "web"}, command},
	} {
		err := f.pool.Exec(t.Context(), f.Key, tc.pod, etcdpool.ExecOptions{Command: tc.command})
		if err == nil || !strings.Contains(err.Error(), says) || errors.Is(err, remoteerr.ErrConnection) {
			t.Errorf("want %q, got %v", says, err)
		}
	}
	wantEqual(t, "reads of Secrets", f.secrets.Reads(), 0)
}

// A container runtime that has waited too long for a command's streams accepts no more of them, and keeps the socket open.
func TestExecFailsIfTheRuntimeHasGivenUpOnIt(t *testing.T) {
	t.Parallel()
	r := newExecRig(t, watchful)
	r.Front.Intercept(only(asksFor("SPDY"), func(w http.ResponseWriter, req *http.Request, _ http.Handler) {
		testutil.Must(httpstream.Handshake(req, w, []string{remotecommand.StreamProtocolV4Name}))
		conn := spdy.NewResponseUpgrader().UpgradeResponse(w, req, func(s httpstream.Stream, _ <-chan struct{}) error {
			if kind := s.Headers().Get(corev1.StreamType); kind == corev1.StreamTypeStdout || kind == corev1.StreamTypeStderr {
				<-t.Context().Done()
			}
			return nil
		})
		<-t.Context().Done()
		_ = conn.Close()
	}))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := r.exec(ctx, etcdpool.ExecOptions{Command: []string{"cat"}, Stdin: strings.NewReader("")})
	testutil.NoError(t, hasReason(err, remoteerr.Timeout, "did not accept"))
}

// noDeadlines is a socket such as an SSH channel.
type noDeadlines struct{ net.Conn }

func (noDeadlines) SetDeadline(time.Time) error     { return errors.ErrUnsupported }
func (noDeadlines) SetReadDeadline(time.Time) error { return errors.ErrUnsupported }

func TestExecNoticesSilenceOnASocketThatHasNoDeadlines(t *testing.T) {
	t.Parallel()
	onBothProtocols(t, func(t *testing.T, r *execRig) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := r.exec(ctx, etcdpool.ExecOptions{Command: []string{"hang"}, Stdout: onOutput(r.Node(0).Kubelet.Relay.FreezeExisting)})
		testutil.NoError(t, hasReason(err, remoteerr.Timeout, "pings went unanswered"))
	}, watchful, func(o *etcdpool.Options) {
		o.Profile.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return noDeadlines{conn}, err
		}
	})
}
