//go:build unix

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	ctrl "sigs.k8s.io/controller-runtime"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const (
	// holderEnv makes the test binary an operator. Its value is the kubeconfig.
	holderEnv = "OPERATOR_TEST_HOLDER"
	lockName  = "c1-etcd-lock"
	inspected = "holding the lock, with the inspection done"
)

// init takes the place of TestMain, which all systems share.
func init() {
	if kubeconfig := os.Getenv(holderEnv); kubeconfig != "" {
		log.Fatal(runHolder(kubeconfig))
	}
}

// runHolder is an operator of the shard that its argument names. Between its
// inspection under the lock and its request it says so, and waits for its input to close.
//
// From then on only the Lease can stop that request: the operator hears of no move,
// and neither the extension nor its election times out. It gets no second try.
func runHolder(kubeconfig string) error {
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(kubeconfig))
	if err != nil {
		return err
	}
	var reads atomic.Int32 // of the Lease: the first takes it, and the second extends it
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, lockName) {
				switch n := reads.Add(1); {
				case n == 2:
					fmt.Println(inspected)
					_, _ = io.Copy(io.Discard, os.Stdin)
					r = r.WithContext(context.WithoutCancel(r.Context()))
				case n > 2:
					return nil, errors.New("the holder has had its try")
				}
			}
			response, err := next.RoundTrip(r)
			if err == nil && r.URL.Query().Has("watch") {
				response.Body = laggingWatch{response.Body, func() bool { return reads.Load() >= 2 }}
			}
			return response, err
		})
	})
	logger := funcr.New(func(_, line string) { fmt.Println(line) }, funcr.Options{})
	ctrl.SetLogger(logger)
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute) // In case the test dies first.
	defer cancel()
	options := ctrl.Options{Logger: logger, LeaseDuration: new(time.Hour), RenewDeadline: new(30 * time.Minute)}
	return run(ctx, config, options, settings{namespace: defaultNamespace, shard: shard(os.Args[1])})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// laggingWatch delivers nothing more once it lags.
type laggingWatch struct {
	io.ReadCloser
	lags func() bool
}

func (w laggingWatch) Read(p []byte) (int, error) {
	n, err := w.ReadCloser.Read(p)
	if w.lags() {
		select {}
	}
	return n, err
}

// holder is a process in runHolder.
type holder struct {
	*os.Process
	input io.Closer
	logs  testutil.Logs
}

func startHolder(t *testing.T, management testutil.Kubeconfig, of shard) *holder {
	cmd := exec.Command(testutil.Must(os.Executable()), string(of))
	cmd.Env = append(os.Environ(), holderEnv+"="+string(management.Bytes()))
	h := &holder{input: testutil.Must(cmd.StdinPipe())}
	output := testutil.Must(cmd.StdoutPipe())
	cmd.Stderr = cmd.Stdout
	check(t, cmd.Start())
	h.Process = cmd.Process
	var reader sync.WaitGroup
	reader.Go(func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			h.logs.Logger(0).Info(lines.Text())
		}
	})
	t.Cleanup(func() {
		_ = h.Kill() // It may be dead already.
		reader.Wait()
		_ = cmd.Wait()
	})
	return h
}

// In each case a process is about to remove one member when it is struck. Its
// cluster then moves to another shard, which is asked to remove a different one.
func TestLockPassesFromAHolderThatIsKilledOrPaused(t *testing.T) {
	t.Parallel()
	r := newRig(t, 4)
	r.apply("config/shard-rbac.yaml")
	check(t, r.Etcd.MoveLeader(t.Context(), r.Node(0).Member))
	start(t, r.management().RESTConfig(), r.logs.Logger(4), settings{namespace: defaultNamespace, shard: "new"})
	leases := r.API.Client.CoordinationV1().Leases(defaultNamespace)
	removal := func(n *testutil.Node) string { return fmt.Sprintf(`"removeMembers": ["%x"]`, n.Member.ID()) }

	for _, tc := range []struct {
		name   shard
		signal syscall.Signal
	}{{"killed", syscall.SIGKILL}, {"paused", syscall.SIGSTOP}} {
		t.Run(string(tc.name), func(t *testing.T) {
			members := len(r.Nodes())
			spared, leaving := r.Node(1), r.Node(members-1)
			assign(t, r.admin, r.Key, tc.name, removal(spared))
			h := startHolder(t, r.management(), tc.name)
			awaitLine(t, &h.logs, inspected)
			check(t, h.Signal(tc.signal))
			struck := time.Now()

			lease := testutil.Must(leases.Get(t.Context(), lockName, metav1.GetOptions{}))
			assign(t, r.admin, r.Key, "new", removal(leaving))
			awaitLine(t, &r.logs, "the lock is taken", *lease.Spec.HolderIdentity)
			if got := r.members(); got != members {
				t.Fatalf("%d of %d members are left while the lock is another's", got, members)
			}
			// This saves most of the wait. The Lease still has to run out.
			testutil.Must(leases.Patch(t.Context(), lockName, types.MergePatchType, []byte(`{"spec": {"leaseDurationSeconds": 1}}`), metav1.PatchOptions{}))
			testutil.EventuallyEqual(t, "the new shard has made its change", r.members, members-1)
			t.Logf("that was %v after the signal", time.Since(struck))
			testutil.EventuallyEqual(t, "the lock is released", func() int {
				return len(testutil.Must(leases.List(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + lockName})).Items)
			}, 0)

			if tc.signal == syscall.SIGSTOP {
				check(t, h.input.Close())
				check(t, h.Signal(syscall.SIGCONT))
				awaitLine(t, &h.logs, "extending the lock", "the lock is taken")
			}
			if got := r.members(); got != members-1 || spared.Member.Removed() {
				t.Errorf("%d of %d members are left: the old holder's request was sent", got, members)
			}
			check(t, r.RemoveNode(t.Context(), leaving))
		})
	}
	if lines := r.logs.Lines("forbidden"); len(lines) > 0 {
		t.Errorf("a permission is missing: %s", lines)
	}
}
