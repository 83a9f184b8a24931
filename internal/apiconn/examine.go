package apiconn

import (
	"context"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// Examine asks the questions that the evidence calls for, beginning with first,
// until it is whole or ctx ends. After slow, it is overdue.
func (c *Conn) Examine(ctx context.Context, first state.Question, slow time.Duration) *state.Evidence {
	type answer struct {
		question state.Question
		reply    state.Reply
		err      error
	}
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	timer := time.NewTimer(slow)
	defer timer.Stop()

	e := &state.Evidence{First: first, Replies: map[state.Question]state.Reply{}}
	asked, answers := map[state.Question]bool{}, make(chan answer, len(paths))
	for overdue := false; e.Err == nil && len(e.Wanted(overdue)) > 0; {
		for _, q := range e.Wanted(overdue) {
			if !asked[q] {
				asked[q] = true
				asking.Go(func() {
					reply, err := c.ask(ctx, q)
					answers <- answer{q, reply, err}
				})
			}
		}
		select {
		case <-timer.C:
			overdue = true
		case a := <-answers:
			if a.err != nil && a.question == e.Decisive() {
				e.Err = a.err
			} else {
				e.Replies[a.question] = a.reply
			}
		}
	}
	return e
}
