package apiconn

import (
	"context"
	"sync"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

// Examine asks the questions that the evidence calls for, beginning with first,
// until it is whole or ctx ends. After slow, it is overdue.
func (c *Conn) Examine(ctx context.Context, first rules.Question, slow time.Duration) *rules.Evidence {
	type answer struct {
		question rules.Question
		reply    rules.Reply
		err      error
	}
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	timer := time.NewTimer(slow)
	defer timer.Stop()

	e := &rules.Evidence{First: first, Replies: map[rules.Question]rules.Reply{}}
	asked, answers := map[rules.Question]bool{}, make(chan answer, len(paths))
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
