// Package etcdconn is one connection to an etcd member. It does the TLS handshake, logs in, sends requests and reports
// what came back. It never reconnects, repeats only a request that was refused for its token, and leaves the judgement
// of the member to package state.
package etcdconn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// These mark the stage at which a dial failed, after its socket or tunnel had opened.
var (
	ErrHandshake = errors.New("TLS handshake with etcd")
	ErrFirstRead = errors.New("the first read from etcd")
)

// Shared is what the connections to one cluster's members have in common.
type Shared struct {
	Timings *rules.Timings
	Clock   *task.Clock
	// Options are the user's EtcdDialOptions.
	Options []grpc.DialOption
	// MaxReply bounds one message from the member, in bytes.
	MaxReply int

	logins logins
}

// Conn is one gRPC connection on one socket. gRPC is given a socket whose TLS handshake is already done. If gRPC
// dialled, it would flatten the errors to text, and redial by itself. A Conn is safe for concurrent use.
type Conn struct {
	// DialAgain opens another connection in the way that this one was opened. Set it before opening a stream.
	DialAgain func(context.Context) (*Conn, error)

	*socket
	grpc     *grpc.ClientConn
	endpoint state.Endpoint
	shared   *Shared
	login    *login // nil if the credentials have no password
	// greeted holds the IDs that the member gave in its greeting, or zeros.
	greeted  struct{ member, cluster uint64 }
	overflow overflow
	// streams counts the watches, keep-alives and snapshots on this socket. The first connection's overflow.mu guards it.
	streams  int64
	revision atomic.Int64
	// voter is set once the member has shown that it is no learner.
	voter  atomic.Bool
	behind atomic.Bool // See Behind.
}

// Open takes over a socket or a tunnel, does the TLS handshake and greets the member. ctx bounds only those steps.
// previous is the connection that the new connection replaces, or nil. Open calls secured after the handshake. The
// status is nil if the member refuses the greeting in a way that says nothing about its state.
func Open(
	ctx context.Context, raw net.Conn, credentials state.EtcdCredentials, shared *Shared, previous *Conn, secured func(),
) (*Conn, *state.MemberStatus, error) {
	socket, err := handshake(ctx, raw, credentials)
	if err != nil {
		_ = raw.Close()
		return nil, nil, AttributeToMember(fmt.Errorf("%w: %w", ErrHandshake, err), credentials.Endpoint)
	}
	secured()
	c := &Conn{socket: socket, endpoint: credentials.Endpoint, shared: shared, overflow: overflow{dialling: make(chan struct{}, 1)}}
	c.login = newLogin(c, credentials.TLS)
	c.grpc, err = grpc.NewClient("passthrough:///etcd", slices.Concat(
		[]grpc.DialOption{
			grpc.WithAuthority(cmp.Or(c.endpoint.Pod.Name, c.endpoint.Address)),
			grpc.WithReadBufferSize(0), // TLS already buffers reads.
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(shared.MaxReply)),
		},
		c.login.interceptors(),
		shared.Options,
		[]grpc.DialOption{grpc.WithTransportCredentials(socket.security()), grpc.WithIdleTimeout(0), grpc.WithDisableRetry(), grpc.WithContextDialer(socket.handOver())},
	)...)
	if err != nil {
		_ = raw.Close()
		return nil, nil, fmt.Errorf("unusable gRPC options: %w", err)
	}
	if err := c.login.begin(ctx, previous); err != nil {
		c.Close()
		return nil, nil, err
	}
	status, err := c.greet(ctx, previous)
	if err != nil {
		c.Close()
		return nil, nil, c.explainFirstRead(err)
	}
	if impostor := c.endpoint.Verify(status); impostor != nil {
		c.Close()
		return nil, nil, impostor
	}
	if status != nil {
		c.greeted.member, c.greeted.cluster = status.ID, status.ClusterID
	}
	shared.logins.add(c)
	return c, status, nil
}

func (c *Conn) explainFirstRead(err error) error {
	if c.endpoint.Plain && c.LastRead().IsZero() && hungUp(err) {
		return explained(err, "it closed the connection at plain HTTP, as an etcd does that expects TLS")
	}
	return fmt.Errorf("%w: %w", ErrFirstRead, err)
}

// Unary is one call that clientv3 makes. gRPC leaves its messages untyped.
type Unary struct {
	Method         string
	Request, Reply any
	Options        []grpc.CallOption
}

// Invoke sends a request once, and reports whether the request may have been sent.
func (c *Conn) Invoke(ctx context.Context, u Unary) (maybeSent bool, err error) {
	var witness sendWitness
	err = c.invoke(ctx, u, &witness)
	if err == nil {
		c.Saw(u.Reply)
	}
	return witness.asked.Load(), err
}

// interceptor is the name for the user's code in the error that reports a panic during a call.
const interceptor = "an interceptor in EtcdDialOptions"

func (c *Conn) invoke(ctx context.Context, u Unary, witness *sendWitness) (err error) {
	defer task.Recover(interceptor, &err)
	return c.grpc.Invoke(ctx, u.Method, u.Request, u.Reply, append(slices.Clip(u.Options), grpc.PerRPCCredentials(witness))...)
}

// sendWitness detects whether a call may have been sent. It poses as per-call credentials, and adds no metadata. gRPC
// must ask for the credentials before it writes a call's headers, so the call is unsent if gRPC has not asked.
type sendWitness struct{ asked atomic.Bool }

func (w *sendWitness) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	w.asked.Store(true)
	return nil, nil //nolint:nilnil // There is no metadata to add.
}

func (*sendWitness) RequireTransportSecurity() bool { return false }

// Stream is a stream that clientv3 opens.
type Stream struct {
	Desc    *grpc.StreamDesc
	Method  string
	Options []grpc.CallOption
	// OneRequest is set if the caller sends one message, and only then receives.
	OneRequest bool
}

// NewStream opens a stream that ends with ctx, which the caller must end. It may first need a dial: see overflow.go.
func (c *Conn) NewStream(ctx context.Context, s Stream) (_ grpc.ClientStream, err error) {
	defer task.Recover(interceptor, &err)
	on, err := c.connForStream(ctx)
	if err != nil {
		return nil, err
	}
	options := s.Options
	if s.OneRequest {
		options = append(slices.Clip(options), oneRequest{})
	}
	stream, err := on.grpc.NewStream(ctx, s.Desc, s.Method, options...)
	return guardedStream{stream}, err
}

// guardedStream wraps a stream whose methods may be the code of a user's interceptor. It turns their panics into
// errors.
type guardedStream struct{ grpc.ClientStream }

func (s guardedStream) SendMsg(message any) (err error) {
	defer task.Recover(interceptor, &err)
	return s.ClientStream.SendMsg(message)
}

func (s guardedStream) RecvMsg(message any) (err error) {
	defer task.Recover(interceptor, &err)
	return s.ClientStream.RecvMsg(message)
}

// Saw notes the revision in a reply that has come on this connection.
func (c *Conn) Saw(reply any) {
	r, ok := reply.(interface{ GetHeader() *pb.ResponseHeader })
	if !ok {
		return
	}
	revision := r.GetHeader().GetRevision()
	for seen := c.revision.Load(); seen < revision; seen = c.revision.Load() {
		c.revision.CompareAndSwap(seen, revision)
	}
}

// Revision returns the highest revision that the member has reported on this connection.
func (c *Conn) Revision() int64 { return c.revision.Load() }

// Cause returns the underlying cause of a gRPC error that is not an answer from the member. The result holds no gRPC
// status, because clientv3 would replace or retry such an error.
func (c *Conn) Cause(ctx context.Context, err error) error {
	if errors.Is(err, errWrongPassword) {
		return explained(err, "with the credentials from "+c.login.credentials.Origin())
	}
	if task.Panicked(err) || errors.Is(err, ErrNoRoom) && ctx.Err() == nil {
		return err
	}
	if broke := c.failure(); broke != nil {
		return AttributeToMember(broke, c.endpoint)
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.New(status.Convert(err).Message())
}

// Close closes the socket first, so that gRPC does not wait for the member.
func (c *Conn) Close() {
	c.shared.logins.remove(c)
	_ = c.socket.Close()
	_ = c.grpc.Close()
	c.overflow.wait()
}
