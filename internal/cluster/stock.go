package cluster

import (
	"context"
	"sync"
)

// stock holds things that are being made before anyone has asked for them. Each is
// taken once. The zero value is ready.
type stock[K comparable, T any] struct {
	mu     sync.Mutex
	begun  map[K]int
	offers map[K][]chan T // each is closed when it has nothing, or nothing more, to give
}

// recipe makes one thing for a stock, and disposes of one that nobody takes.
type recipe[T any] struct {
	make    func(context.Context) (T, error)
	discard func(T)
}

// fill begins as many as are missing of n, counting those that were taken. They
// are on offer until ctx ends.
func (s *stock[K, T]) fill(ctx context.Context, makers *sync.WaitGroup, key K, n int, r recipe[T]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.begun == nil {
		s.begun, s.offers = map[K]int{}, map[K][]chan T{}
	}
	for ; s.begun[key] < n; s.begun[key]++ {
		offer := make(chan T)
		s.offers[key] = append(s.offers[key], offer)
		makers.Go(func() {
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
func (s *stock[K, T]) take(ctx context.Context, key K) (taken T, ok bool) {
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
func (s *stock[K, T]) hasAny() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, offers := range s.offers {
		if len(offers) > 0 {
			return true
		}
	}
	return false
}

func (s *stock[K, T]) claim(key K) (offer chan T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if offers := s.offers[key]; len(offers) > 0 {
		offer, s.offers[key] = offers[0], offers[1:]
	}
	return offer
}
