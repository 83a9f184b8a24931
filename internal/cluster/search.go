package cluster

import (
	"context"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/admission"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// searcher makes the attempts of a [rules.Search].
type searcher[T any] struct {
	slots *admission.Slots
	// try makes one attempt. Attempts are numbered from 0. The connection or stream that try returns must stay open
	// after ctx has ended.
	try func(ctx context.Context, attempt int) (T, error)
	// discard closes what an attempt has opened after another had won.
	discard func(T)
	// answered reports whether any attempt has had an answer. It may be nil if the [rules.Search] has Alive set, since
	// run does not call it then.
	answered func() bool
}

type outcome[T any] struct {
	attempt int
	opened  T
	err     error
}

// run makes attempts as plan directs, and returns the result of the first that succeeds. It cancels the other attempts,
// and returns only when they have all ended.
func (s searcher[T]) run(ctx context.Context, plan rules.Search) (T, error) {
	if plan.Attempts == 1 {
		return s.try(ctx, 0)
	}
	attempts, cancel := context.WithCancel(ctx)
	outcomes, running := make(chan outcome[T]), 0
	defer func() {
		cancel()
		for ; running > 0; running-- {
			if late := <-outcomes; late.err == nil {
				s.discard(late.opened)
			}
		}
	}()

	var errs []error // by attempt
	stagger := time.NewTimer(plan.Stagger)
	defer stagger.Stop()
	more := func() bool { return len(errs) < plan.Attempts && !expired(ctx) }
	begin := func() {
		if !more() && len(errs) > 0 {
			return
		}
		attempt := len(errs)
		errs, running = append(errs, nil), running+1
		stagger.Reset(plan.Stagger)
		go func() {
			opened, err := s.try(attempts, attempt)
			outcomes <- outcome[T]{attempt, opened, err}
		}()
	}

	// An extra attempt beside a slow one must first get a slot of its own, as routine work. Otherwise, when all
	// clusters are slow, the extra attempts would slow them further. room is closed once that slot is granted.
	var room <-chan struct{}
	var none T
	for begin(); running > 0 || more(); {
		var ended <-chan struct{}
		if running == 0 {
			// Watch ctx only while no attempt is running. A running attempt ends with ctx by itself, and its error says
			// what it was waiting for.
			ended = ctx.Done()
		}
		select {
		case <-ended:
		case <-stagger.C:
			stagger.Reset(plan.Stagger)
			if running == 0 || plan.Fallback || plan.Addresses {
				begin()
			} else if room == nil && more() && (plan.Alive || s.answered()) {
				ticket := s.slots.Join(admission.Rank{Awaited: true}, rules.SlotTimeInSilence)
				defer ticket.Leave()
				room = ticket.Admitted()
			}
		case <-room:
			room = nil
			begin()
		case o := <-outcomes:
			running--
			if o.err == nil {
				return o.opened, nil
			}
			errs[o.attempt] = o.err
			switch plan.After(o.attempt, o.err) {
			case rules.Stop:
				return none, o.err
			case rules.NextAtOnce:
				begin()
			}
		}
	}
	return none, plan.Failure(errs)
}
