package etcdconn

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// This file puts a connection's token on its calls and streams, and deals with a token that has lapsed.

// These call options tell the interceptors what kind of call they have.
type (
	// asItIs marks the calls of a login itself, which the interceptors leave alone.
	asItIs struct{ grpc.EmptyCallOption }
	// ownCall marks a call that the pool makes for itself. A refusal tells the pool enough.
	ownCall struct{ grpc.EmptyCallOption }
	// oneRequest marks a [Stream] that has OneRequest set.
	oneRequest struct{ grpc.EmptyCallOption }
)

func has[Option grpc.CallOption](options []grpc.CallOption) bool {
	return slices.ContainsFunc(options, func(option grpc.CallOption) bool { _, is := option.(Option); return is })
}

// errLapsed ends a watch or a keep-alive stream whose token has lapsed. A stream cannot change its token, so it must
// resume on a new stream, as after a lost connection.
var errLapsed = status.Error(codes.Unavailable, "the stream's token has lapsed")

func (l *login) interceptors() []grpc.DialOption {
	if l == nil {
		return nil
	}
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(l.invoke), grpc.WithChainStreamInterceptor(l.openStream)}
}

// maxRenewals bounds the logins for one call. A new token lapses at once if someone changes etcd's users or roles.
const maxRenewals = 3

// invoke makes a call with the current pass, and again with a new pass if the member refuses that one. A read may
// begin with no pass, since etcd serves some reads to anyone, even when it can serve no login. A change may not: etcd
// would make it in the name of the client certificate's user.
func (l *login) invoke(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, send grpc.UnaryInvoker, options ...grpc.CallOption) (err error) {
	if has[asItIs](options) {
		return send(ctx, method, request, reply, conn, options...)
	}
	p, isOwn := l.current.Load(), has[ownCall](options)
	if p == nil && !isOwn && !Repeatable(request) {
		p, err = l.renew(ctx, nil)
	}
	for renewals := 0; err == nil; renewals++ {
		answer := send(p.on(ctx), method, request, reply, conn, options...)
		if !p.isRefusedBy(answer) || renewals == maxRenewals || isOwn && p == nil { // A dial or a probe has just tried to log in.
			return answer
		}
		l.current.CompareAndSwap(p, nil)
		forgetSend(options)

		wasAnonymous := p.isAnonymous()
		switch {
		case isOwn:
			if p, err = l.renewWithin(ctx, l.conn.shared.Timings.ProbeTimeout/3, p); err != nil && !errors.Is(err, errWrongPassword) {
				return answer
			}
		case Repeatable(request): // The caller tries another voter if this one has no leader.
			p, err = l.renew(clientv3.WithRequireLeader(ctx), p)
		default:
			p, err = l.renew(ctx, p)
		}
		if err == nil && wasAnonymous && p.isAnonymous() { // Authentication is off, so the answer was about something else.
			return answer
		}
	}
	return err
}

// forgetSend tells a call's witness that etcd has not acted on what was sent so far.
func forgetSend(options []grpc.CallOption) {
	for _, option := range options {
		if credentials, ok := option.(grpc.PerRPCCredsCallOption); ok {
			if witness, ok := credentials.Creds.(*sendWitness); ok {
				witness.asked.Store(false)
			}
		}
	}
}

// openStream opens a stream with the current pass. If there is none and no login can be had, it goes on without.
func (l *login) openStream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (_ grpc.ClientStream, err error) {
	s := &loginStream{login: l, ctx: ctx, pass: l.current.Load(), mayRepeat: has[oneRequest](options)}
	s.open = func() (grpc.ClientStream, error) { return open(s.pass.on(ctx), desc, conn, method, options...) }
	if s.pass == nil {
		if s.pass, err = l.renewWithin(ctx, l.conn.shared.Timings.DialTimeout/3, nil); errors.Is(err, errWrongPassword) {
			return nil, err
		}
	}
	if s.ClientStream, err = s.open(); err != nil {
		return nil, err
	}
	return s, nil
}

// loginStream is a stream that notices when its member refuses its pass.
type loginStream struct {
	grpc.ClientStream
	login *login
	ctx   context.Context
	pass  *pass
	open  func() (grpc.ClientStream, error)
	// mayRepeat is set for a stream of one request, which is kept in request, until its first answer. Such a stream
	// is not used concurrently.
	mayRepeat bool
	request   any
}

func (s *loginStream) SendMsg(message any) error {
	if s.mayRepeat {
		s.request = message
	}
	return s.ClientStream.SendMsg(message)
}

func (s *loginStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	// etcd 3.4 gives one reason for every watch that it refuses, so only a read shows whether the pass is why.
	watch, _ := message.(*pb.WatchResponse)
	lapsed := s.pass.isRefusedBy(err) || err == nil && watch.GetCreated() && watch.GetCanceled() && !s.login.isAccepted(s.ctx, s.pass)
	if lapsed {
		s.login.current.CompareAndSwap(s.pass, nil)
	}
	switch {
	case s.mayRepeat:
		s.mayRepeat = false
		if lapsed {
			return s.repeat(message)
		}
	case lapsed && s.request == nil:
		return errLapsed
	}
	return err
}

// repeat sends the stream's one request on a new stream with a new pass, and receives the first answer.
func (s *loginStream) repeat(message any) (err error) {
	if s.pass, err = s.login.renew(clientv3.WithRequireLeader(s.ctx), s.pass); err != nil {
		return err
	}
	again, err := s.open()
	if err != nil {
		return err
	}
	s.ClientStream = again
	_ = again.SendMsg(s.request) // If it fails, RecvMsg says why.
	return again.RecvMsg(message)
}
