//go:build unix

package starve

import (
	"context"
	"encoding/json"
	"flag"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/goetcdpool/go-etcdpool/internal/follow"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

var span = flag.Duration("span", 30*time.Second, "how long the operator is stopped or throttled")

// maxStaleness is the default of Cache.MaxStaleness.
const maxStaleness = 25 * time.Second

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	log.SetLogger(logr.Discard())
	if os.Getenv(siteVariable) != "" {
		runOperator()
		return
	}
	testutil.Main(m)
}

func TestALateOperatorBlamesNobody(t *testing.T) {
	for name, hold := range map[string]func(*os.Process){
		"stopped": func(*os.Process) { time.Sleep(*span) },
		"held to 5% of a CPU": func(p *os.Process) {
			for began := time.Now(); time.Since(began) < *span; {
				time.Sleep(95 * time.Millisecond)
				_ = p.Signal(syscall.SIGCONT)
				time.Sleep(5 * time.Millisecond)
				_ = p.Signal(syscall.SIGSTOP)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 3}})
			testutil.NoError(t, c.Etcd.MoveLeader(t.Context(), c.Node(0).Member))
			c.Relay().Delay(25 * time.Millisecond) // Calls are then under way at any moment.
			var commands atomic.Int32
			c.Node(0).Kubelet.SetShell(func(ctx context.Context, _ testutil.Process) error {
				commands.Add(1)
				<-ctx.Done()
				return nil
			})
			const keys = 6
			o := startOperator(t, site{c.Secrets(), c.Key, c.Selector(), c.Node(0).Name, c.Node(0).Pod, c.Node(2).Name, keys, false})
			o.await(ready, 1)
			o.await(unlabeled, 20*keys)
			// A runtime waits only 30 s for a command's streams, so a pause before that would rightly cost the command.
			testutil.EventuallyEqual(t, "commands that have started", commands.Load, keys)

			testutil.NoError(t, o.command.Process.Signal(syscall.SIGSTOP))
			patch := []byte(`{"metadata":{"labels":{"` + label + `":"yes"}}}`)
			testutil.Must(c.API.Client.CoreV1().Nodes().Patch(t.Context(), c.Node(0).Name, types.MergePatchType, patch, metav1.PatchOptions{}))
			written := time.Now()
			hold(o.command.Process)
			if len(o.all(foundDead)) > 0 {
				t.Error("a member was announced as down while it was healthy")
			}
			c.Node(2).Member.Crash()
			testutil.NoError(t, o.command.Process.Signal(syscall.SIGCONT))

			o.await(foundDead, keys)
			o.await(labeled, len(o.all(labeled))+20*keys)
			o.finish()
			for _, blamed := range o.all(blame) {
				t.Error(blamed.Text)
			}
			if slices.ContainsFunc(o.all(unlabeled), func(read observation) bool { return read.Began.After(written.Add(maxStaleness)) }) {
				t.Error("a cached read was staler than the bound")
			}
			if metric := o.all(lost); len(metric) != 1 || metric[0].Lost < span.Seconds()/10 {
				t.Errorf("the lost time is %+v", metric)
			}
		})
	}
}

// Routine probes give way while the process is late, but not for ever.
func TestAnOperatorThatStaysLateStillFindsASilentMember(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 1}})
	o := startOperator(t, site{Secrets: c.Secrets(), Key: c.Key, Selector: c.Selector(), Doomed: c.Node(0).Name, Keys: 1, Idle: true})
	o.await(ready, 1)
	c.Node(0).Kubelet.Relay.Freeze()
	defer c.Node(0).Kubelet.Relay.Heal()
	for began := time.Now(); len(o.all(foundDead)) == 0 && time.Since(began) < time.Minute; {
		_ = o.command.Process.Signal(syscall.SIGSTOP)
		time.Sleep(250 * time.Millisecond)
		_ = o.command.Process.Signal(syscall.SIGCONT)
		time.Sleep(250 * time.Millisecond)
	}
	if len(o.all(foundDead)) == 0 {
		t.Error("the member was not announced as down")
	}
	o.finish()
}

// Behind a gateway the connection outlasts a restore, so an answer that has waited out a pause may be from a lost history.
func TestAnInformerDoesNotResumeFromAListThatHasWaitedOutAPause(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Front: true, Etcd: testutil.EtcdOptions{Members: 1}})
	process, nextIsWatch := make(chan *os.Process, 1), make(chan bool, 1)
	var requests atomic.Int32
	c.Front.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if query := r.URL.Query(); r.URL.Path == "/api/v1/nodes" && !query.Has("fieldSelector") {
			switch requests.Add(1) {
			case 1:
				p := <-process
				_ = p.Signal(syscall.SIGSTOP)
				time.AfterFunc(follow.ShortestRestore, func() { _ = p.Signal(syscall.SIGCONT) })
			case 2:
				nextIsWatch <- query.Has("watch")
			}
		}
		next.ServeHTTP(w, r)
	})
	o := startOperator(t, site{Secrets: c.Secrets(), Key: c.Key, Selector: c.Selector(), Node: c.Node(0).Name, Pod: c.Node(0).Pod, Keys: 1})
	process <- o.command.Process
	o.await(unlabeled, 1)
	if <-nextIsWatch {
		t.Error("the informer went on from the list's version")
	}
	o.finish()
}

// child is the operator's process, and all that it has said.
type child struct {
	t       *testing.T
	command *exec.Cmd
	// finish lets the process end, and waits for it.
	finish func()

	mu   sync.Mutex
	said []observation
}

func startOperator(t *testing.T, s site) *child {
	t.Helper()
	c := &child{t: t, command: exec.CommandContext(t.Context(), testutil.Must(os.Executable()))}
	c.command.Env = append(os.Environ(), "GOMAXPROCS=1", siteVariable+"="+string(testutil.Must(json.Marshal(s))))
	c.command.Stderr = t.Output()
	input, output := testutil.Must(c.command.StdinPipe()), json.NewDecoder(testutil.Must(c.command.StdoutPipe()))
	testutil.NoError(t, c.command.Start())
	var reading sync.WaitGroup
	reading.Go(func() {
		for next := (observation{}); output.Decode(&next) == nil; next = (observation{}) {
			c.mu.Lock()
			c.said = append(c.said, next)
			c.mu.Unlock()
		}
	})
	c.finish = sync.OnceFunc(func() {
		_ = input.Close()
		reading.Wait()
		if err := c.command.Wait(); err != nil {
			t.Errorf("the operator: %v", err)
		}
	})
	t.Cleanup(c.finish)
	return c
}

func (c *child) all(kind string) []observation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.said), func(o observation) bool { return o.Kind != kind })
}

func (c *child) await(kind string, count int) {
	c.t.Helper()
	testutil.EventuallyEqual(c.t, "the operator says "+kind, func() int { return min(len(c.all(kind)), count) }, count)
}
