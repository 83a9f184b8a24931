package cluster

import (
	"context"
	"io"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/apiconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// headStart is the work of a [state.HeadStart]. It belongs to one connection to
// the API server, so nobody can get at it before that serves.
type headStart struct {
	pods    stock[state.PodRoute, *corev1.PodList]
	sockets stock[struct{}, *stream.Socket]
	tunnels stock[podPort, *stream.Tunnel]
}

type podPort struct {
	pod  types.NamespacedName
	port int
}

// runHeadStart begins what the members wait for while a connection is being
// proved. Once it serves and they wait no longer, it closes what is left.
// life and id are the dial's.
func (c *Cluster) runHeadStart(life context.Context, id state.ID, conn *Connection) {
	var makers sync.WaitGroup
	defer makers.Wait()
	defer conn.headStart.Store(nil)
	ctx, stop := task.Until(life, conn.API.Usable())
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, c.MaxConnectWait())
	defer cancel()

	h := conn.headStart.Load()
	serves := func(s *Snapshot) bool { return s.API.Use.Connection == id }
	c.WaitUntil(ctx, func(s *Snapshot) bool {
		if !serves(s) {
			h.begin(ctx, &makers, conn.API, s.HeadStart) // More may be wanted with each snapshot.
		}
		return serves(s)
	})
	c.WaitUntil(ctx, func(s *Snapshot) bool { return !serves(s) || s.HeadStart.IsEmpty() })
}

// begin starts making what is wanted and has not been begun yet.
func (h *headStart) begin(ctx context.Context, makers *sync.WaitGroup, api *apiconn.Conn, wanted state.HeadStart) {
	if wanted.Pods != nil {
		h.pods.fill(ctx, makers, *wanted.Pods, 1, recipe[*corev1.PodList]{
			make:    func(ctx context.Context) (*corev1.PodList, error) { return api.ListPods(ctx, *wanted.Pods) },
			discard: func(*corev1.PodList) {},
		})
	}
	h.sockets.fill(ctx, makers, struct{}{}, wanted.Sockets, opening(api.Streams().Connect))
	for _, to := range wanted.Tunnels {
		h.tunnels.fill(ctx, makers, podPort{to.Pod, to.Port}, 1, opening(func(ctx context.Context) (*stream.Tunnel, error) {
			return api.Streams().Tunnel(ctx, to.Pod, to.Port, nil)
		}))
	}
}

func opening[T io.Closer](open func(context.Context) (T, error)) recipe[T] {
	return recipe[T]{make: open, discard: func(opened T) { _ = opened.Close() }}
}

// PodsAhead returns, once, the pods that were listed beside the connection's
// proof, or else nil.
func (conn *Connection) PodsAhead(ctx context.Context, route state.PodRoute) (list *corev1.PodList) {
	if h := conn.headStart.Load(); h != nil {
		list, _ = h.pods.take(ctx, route)
	}
	return list
}

// hasSocketsAhead reports whether the head start has any that no member has taken yet.
func (conn *Connection) hasSocketsAhead() bool {
	h := conn.headStart.Load()
	return h != nil && (h.sockets.hasAny() || h.tunnels.hasAny())
}

// tunnel opens a port-forward, from as far on as the head start has come.
func (conn *Connection) tunnel(ctx context.Context, to podPort) (*stream.Tunnel, error) {
	var socket *stream.Socket
	if h := conn.headStart.Load(); h != nil {
		if opened, ok := h.tunnels.take(ctx, to); ok {
			return opened, nil
		}
		socket, _ = h.sockets.take(ctx, struct{}{})
	}
	return conn.API.Streams().Tunnel(ctx, to.pod, to.port, socket)
}
