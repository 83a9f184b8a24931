package etcdadmin

import (
	"context"
	"crypto/tls"
	"sync/atomic"

	"github.com/goetcdpool/go-etcdpool/internal/hint"
)

// This file tells whether a member has restarted if its request counter cannot be read. A TLS server encrypts its
// session tickets with a key that it keeps only in memory. So the process that gave a ticket takes it back, and a new
// process does not. A ticket stands for the client's certificate, so unlike the counter it is never put in the note.

// session is a TLS session that a member's process has been seen to resume. It is a tls.ClientSessionCache that keeps
// its first ticket.
type session struct {
	ticket   atomic.Pointer[tls.ClientSessionState]
	listener string
}

func (s *session) Get(string) (*tls.ClientSessionState, bool) {
	ticket := s.ticket.Load()
	return ticket, ticket != nil
}

func (s *session) Put(_ string, ticket *tls.ClientSessionState) { s.ticket.CompareAndSwap(nil, ticket) }

// sessionWith returns nil if the member resumes no session, as over plain HTTP.
func (op *operation) sessionWith(ctx context.Context, m *Member) (*session, error) {
	s := &session{}
	if _, err := op.offer(ctx, m, s); err != nil {
		return nil, err
	}
	again, err := op.offer(ctx, m, s)
	if err != nil || !again.Resumed {
		return nil, err
	}
	s.listener = again.Listener
	return s, nil
}

// checkSession returns nil if the process that had the session is gone.
func (op *operation) checkSession(ctx context.Context, m *Member, s *session) error {
	switch now, err := op.offer(ctx, m, s); {
	case err != nil:
		return err
	case now.Resumed:
		return errStillRuns
	case now.Listener != s.listener, now.Member != 0 && now.Member != m.ID: // Each listener has a key of its own.
		return errNoProof
	default:
		return nil
	}
}

// offer makes a handshake with the member, and offers the session if it has a ticket yet.
func (op *operation) offer(ctx context.Context, m *Member, s *session) (hint.Resumption, error) {
	const roundTrips = 8 // of a dial through a tunnel
	ctx, cancel := op.admin.withTimeout(ctx, op.admin.patience(roundTrips*m.Latency))
	defer cancel()
	r := hint.Resumption{Sessions: s}
	_, err := op.admin.pool.EtcdMember(r.On(ctx), op.key, m.Node)
	return r, err
}
