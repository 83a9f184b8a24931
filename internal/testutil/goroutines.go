package testutil

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
)

// Goroutines is a baseline of the process's goroutines. It cannot tell tests
// apart, so a test that uses it must not be parallel.
type Goroutines struct {
	only     []string
	baseline int
}

// GoroutineBaseline counts the goroutines whose stack or creator mentions any of
// only, such as "go-etcdpool/portforward" or "grpc/internal/transport.(*http2Client)".
// With no arguments it counts all but those of the rig and of etcd's and HTTP's
// servers. The rig's admin clients count either way, so use them once beforehand.
func GoroutineBaseline(only ...string) *Goroutines {
	g := &Goroutines{only: only}
	g.baseline = g.Count()
	return g
}

// corePackages are the pool and every package under it.
var corePackages = []string{
	"etcdpool", "breaker", "kubeconfig", "remoteerr",
	"internal/admission", "internal/apicache", "internal/apiclient", "internal/apiconn", "internal/cluster",
	"internal/errtree", "internal/etcdclient", "internal/etcdconn", "internal/events", "internal/execplugin", "internal/follow",
	"internal/hint", "internal/kubehttp", "internal/mapper", "internal/metrics", "internal/pods", "internal/printable",
	"internal/rules", "internal/state", "internal/stream", "internal/task",
}

// CoreFrames returns, for [GoroutineBaseline], what the stacks of the pool's own
// goroutines mention, followed by more.
func CoreFrames(more ...string) []string {
	var frames []string
	for _, name := range corePackages {
		frames = append(frames, "go-etcdpool/"+name+".")
	}
	return append(frames, more...)
}

// Count returns how many such goroutines there are now.
func (g *Goroutines) Count() int { return len(g.stacks()) }

// Check returns an error, with the stacks, if there are more than at the
// baseline. Pass it to [Eventually], since goroutines take a moment to end.
func (g *Goroutines) Check() error {
	stacks := g.stacks()
	if len(stacks) <= g.baseline {
		return nil
	}
	return fmt.Errorf("%d goroutines, up from %d:\n\n%s", len(stacks), g.baseline, strings.Join(stacks, "\n\n"))
}

var serverFrames = []string{
	"/internal/testutil.",
	"go.etcd.io/etcd/server/", "go.etcd.io/etcd/pkg/", "go.etcd.io/raft/", "go.etcd.io/etcd/client/pkg/v3/transport.",
	"github.com/soheilhy/cmux", "github.com/xiang90/probing", "k8s.io/cri-streaming/",
	"net/http.(*conn).", "net/http.(*connReader).", "serverConn).", "grpc.(*Server).", "serverHandlerTransport).",
}

func (g *Goroutines) stacks() []string {
	buf := make([]byte, 1<<20)
	n := runtime.Stack(buf, true)
	for n == len(buf) {
		buf = make([]byte, 2*len(buf))
		n = runtime.Stack(buf, true)
	}
	// The first stack is the caller's own.
	stacks := strings.Split(string(buf[:n]), "\n\n")[1:]
	return slices.DeleteFunc(stacks, func(stack string) bool {
		mentions := func(part string) bool { return strings.Contains(stack, part) }
		if len(g.only) > 0 {
			return !slices.ContainsFunc(g.only, mentions)
		}
		return slices.ContainsFunc(serverFrames, mentions)
	})
}
