package portforward

import "sync"

// answerer replies to pings on a goroutine of its own. If the receiver waited
// for room to write, it could deadlock with a peer that is doing the same.
type answerer struct {
	done sync.WaitGroup

	mu      sync.Mutex
	next    func()
	running bool
}

// answer arranges for write to be called, unless a later ping comes first.
func (a *answerer) answer(write func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.next = write
	if !a.running {
		a.running = true
		a.done.Go(func() {
			for write := a.take(); write != nil; write = a.take() {
				write()
			}
		})
	}
}

func (a *answerer) take() func() {
	a.mu.Lock()
	defer a.mu.Unlock()
	write := a.next
	a.next, a.running = nil, write != nil
	return write
}

func (a *answerer) wait() { a.done.Wait() }
