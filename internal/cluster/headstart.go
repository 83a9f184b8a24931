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

// headStart holds what was fetched for a [state.HeadStart]. It belongs to one connection to the API server, so nobody
// can use it before that connection serves.
type headStart struct {
	pods    prefetch[state.PodRoute, *corev1.PodList]
	sockets prefetch[struct{}, *stream.Socket]
	tunnels prefetch[podPort, *stream.Tunnel]
}

type podPort struct {
	pod  types.NamespacedName
	port int
}

// runHeadStart fetches what the members' dials will need (the list of pods, sockets and tunnels) while conn's greeting
// is still under way. Once conn serves and no member is waiting any more, runHeadStart closes whatever was not taken.
// life and id are the context and the ID of the dial's job.
func (c *Cluster) runHeadStart(life context.Context, id state.ID, conn *Connection) {
	var fetches sync.WaitGroup
	defer fetches.Wait()
	defer conn.headStart.Store(nil)
	ctx, stop := task.Until(life, conn.API.Usable())
	defer stop()
	ctx, cancel := c.Clock().WithTimeout(ctx, c.settings.MaxConnectWait())
	defer cancel()

	h := conn.headStart.Load()
	serves := func(s *Snapshot) bool { return s.API.Use.Connection == id }
	c.WaitUntil(ctx, func(s *Snapshot) bool {
		if !serves(s) {
			h.begin(ctx, &fetches, conn.API, s.HeadStart) // A later snapshot may ask for more fetches.
		}
		return serves(s)
	})
	c.WaitUntil(ctx, func(s *Snapshot) bool { return !serves(s) || s.HeadStart.IsEmpty() })
}

// begin starts each wanted fetch that has not been started yet.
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

// PodsAhead returns the pods that the head start listed during the connection's greeting. It returns nil if there is no
// such list, or if an earlier call has taken it.
func (conn *Connection) PodsAhead(ctx context.Context, route state.PodRoute) (list *corev1.PodList) {
	if h := conn.headStart.Load(); h != nil {
		list, _ = h.pods.take(ctx, route)
	}
	return list
}

// hasSocketsAhead reports whether the head start has a socket or a tunnel that no member has taken yet.
func (conn *Connection) hasSocketsAhead() bool {
	h := conn.headStart.Load()
	return h != nil && (h.sockets.hasAny() || h.tunnels.hasAny())
}

// tunnel opens a port-forward. It uses a tunnel from the head start if it can, or else a socket from the head start.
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

// prefetch holds values that are being made before anyone has asked for them. Each value can be taken only once. The
// zero prefetch is ready to use.
type prefetch[K comparable, T any] struct {
	mu     sync.Mutex
	begun  map[K]int
	offers map[K][]chan T // each channel is closed once its value is taken or discarded, or its fetch fails
}

// fetcher makes a value for a prefetch, and disposes of a value that nobody takes.
type fetcher[T any] struct {
	make    func(context.Context) (T, error)
	discard func(T)
}

// fill starts fetches for key until n have been started in all, counting those whose values were already taken. The
// values can be taken until ctx ends.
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
				return // Whoever needs the value will try again, and report the error.
			}
			select {
			case offer <- made:
			case <-ctx.Done():
				r.discard(made)
			}
		})
	}
}

// take waits for the value of a fetch that has been started for key. It reports false if there is no such fetch, if the
// fetch fails, or if ctx ends.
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

// hasAny reports whether any fetch has been started whose value nobody has tried to take yet.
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
