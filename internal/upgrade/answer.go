package upgrade

import "sync"

// Answerer replies to pings on a goroutine of its own. If the receiver waited
// for room to write, it could deadlock with a peer that is doing the same.
//
// The goroutine runs only while there is a reply to send, so an idle tunnel does
// not pay for it. Only the latest reply waits, so a flood of pings uses no memory.
type Answerer struct {
	done sync.WaitGroup

	mu      sync.Mutex
	next    func() // sends the reply that is waiting; nil if there is none
	running bool   // whether the goroutine will call take again
}

// Answer arranges for write to be called, unless a later ping comes first.
func (a *Answerer) Answer(write func()) {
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
func (a *Answerer) take() func() {
	a.mu.Lock()
	defer a.mu.Unlock()
	write := a.next
	a.next, a.running = nil, write != nil
	return write
}

// Wait returns when no reply is being sent.
func (a *Answerer) Wait() { a.done.Wait() }
