package portforward

import "sync"

// answerer replies to pings on a goroutine of its own. If the receiver waited
// for room to write, it could deadlock with a peer that is doing the same.
//
// The goroutine runs only while there is a reply to send, so an idle tunnel does
// not pay for it. Only the latest reply waits, so a flood of pings uses no memory.
type answerer struct {
	done sync.WaitGroup

	mu      sync.Mutex
	next    func() // sends the reply that is waiting; nil if there is none
	running bool   // whether the goroutine will call take again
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

// take returns the reply that is waiting. If it returns nil, the goroutine must end.
func (a *answerer) take() func() {
	a.mu.Lock()
	defer a.mu.Unlock()
	write := a.next
	a.next, a.running = nil, write != nil
	return write
}

func (a *answerer) wait() { a.done.Wait() }
