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
	pods    prefetch[state.PodRoute, *corev1.PodList]
	sockets prefetch[struct{}, *stream.Socket]
	tunnels prefetch[podPort, *stream.Tunnel]
}

type podPort struct {
	pod  types.NamespacedName
	port int
}

// runHeadStart begins what the members wait for while a connection is being
// proved. Once it serves and they wait no longer, it closes what is left.
// life and id are the dial's.
func (c *Cluster) runHeadStart(life context.Context, id state.ID, conn *Connection) {
	var fetches sync.WaitGroup
	defer fetches.Wait()
	defer conn.headStart.Store(nil)
	ctx, stop := task.Until(life, conn.API.Usable())
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, c.settings.MaxConnectWait())
	defer cancel()

	h := conn.headStart.Load()
	serves := func(s *Snapshot) bool { return s.API.Use.Connection == id }
	c.WaitUntil(ctx, func(s *Snapshot) bool {
		if !serves(s) {
			h.begin(ctx, &fetches, conn.API, s.HeadStart) // More may be wanted with each snapshot.
		}
		return serves(s)
	})
	c.WaitUntil(ctx, func(s *Snapshot) bool { return !serves(s) || s.HeadStart.IsEmpty() })
}

// begin starts making what is wanted and has not been begun yet.
func (h *headStart) begin(ctx context.Context, fetches *sync.WaitGroup, api *apiconn.Conn, wanted state.HeadStart) {
	if wanted.Pods != nil {
		h.pods.fill(ctx, fetches, *wanted.Pods, 1, fetcher[*corev1.PodList]{
			make:    func(ctx context.Context) (*corev1.PodList, error) { return api.ListPods(ctx, *wanted.Pods) },
			discard: func(*corev1.PodList) {},
		})
	}
	h.sockets.fill(ctx, fetches, struct{}{}, wanted.Sockets, opening(api.Streams().Connect))
	for _, to := range wanted.Tunnels {
		h.tunnels.fill(ctx, fetches, podPort{to.Pod, to.Port}, 1, opening(func(ctx context.Context) (*stream.Tunnel, error) {
			return api.Streams().Tunnel(ctx, to.Pod, to.Port, nil)
		}))
	}
}

func opening[T io.Closer](open func(context.Context) (T, error)) fetcher[T] {
	return fetcher[T]{make: open, discard: func(opened T) { _ = opened.Close() }}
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

// prefetch holds things that are being made before anyone has asked for them. Each is
// taken once. The zero value is ready.
type prefetch[K comparable, T any] struct {
	mu     sync.Mutex
	begun  map[K]int
	offers map[K][]chan T // each is closed when it has nothing, or nothing more, to give
}

// fetcher makes one thing for a prefetch, and disposes of one that nobody takes.
type fetcher[T any] struct {
	make    func(context.Context) (T, error)
	discard func(T)
}

// fill begins as many as are missing of n, counting those that were taken. They
// are on offer until ctx ends.
func (s *prefetch[K, T]) fill(ctx context.Context, fetches *sync.WaitGroup, key K, n int, r fetcher[T]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.begun == nil {
		s.begun, s.offers = map[K]int{}, map[K][]chan T{}
	}
	for ; s.begun[key] < n; s.begun[key]++ {
		offer := make(chan T)
		s.offers[key] = append(s.offers[key], offer)
		fetches.Go(func() {
			defer close(offer)
			made, err := r.make(ctx)
			if err != nil {
				return // Whoever needs it will try again, and say what is wrong.
			}
			select {
			case offer <- made:
			case <-ctx.Done():
				r.discard(made)
			}
		})
	}
}

// take waits for one that has been begun. It reports false if there is none, or
// if that fails.
func (s *prefetch[K, T]) take(ctx context.Context, key K) (taken T, ok bool) {
	offer := s.claim(key)
	if offer == nil {
		return taken, false
	}
	select {
	case taken, ok = <-offer:
	case <-ctx.Done():
	}
	return taken, ok
}

// hasAny reports whether something has been begun and not yet asked for.
func (s *prefetch[K, T]) hasAny() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, offers := range s.offers {
		if len(offers) > 0 {
			return true
		}
	}
	return false
}

func (s *prefetch[K, T]) claim(key K) (offer chan T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if offers := s.offers[key]; len(offers) > 0 {
		offer, s.offers[key] = offers[0], offers[1:]
	}
	return offer
}
