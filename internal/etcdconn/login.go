package etcdconn

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file gets a connection its token, and loginrpc.go puts the token on calls.
//
// A login costs etcd a bcrypt hash and a log entry, and needs a voter and a quorum. So a connection first tries the
// token that its cluster got last. But it keeps a token of its own, until its member refuses that token: a member
// forgets simple tokens when it restarts or has not seen them lately, and one that lags blocks on a token that is too new.

// errWrongPassword does not name the user, who may be the password in the wrong key.
var errWrongPassword = errors.New("etcd refused the user or the password")

// pass is what a login gave. Its token is empty if etcd has authentication off. A nil pass stands for no login.
type pass struct{ token string }

// on returns a context whose calls carry the pass.
func (p *pass) on(ctx context.Context) context.Context {
	if p.isAnonymous() {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, p.token)
}

func (p *pass) isAnonymous() bool { return p == nil || p.token == "" }

// isRefusedBy reports whether another pass might have avoided an error. etcd has then not acted on the request. With no
// token etcd goes by the client certificate, whose user may lack the permission, or not exist.
func (p *pass) isRefusedBy(err error) bool {
	return refusesToken(err) || p.isAnonymous() && slices.Contains([]string{"permission denied", "user name not found"}, refusalOf(err))
}

func refusesToken(err error) bool {
	return slices.Contains([]string{"invalid auth token", "revision of auth store is old", "revision in header is old", "user name is empty"}, refusalOf(err))
}

// refusalOf returns the text of one of etcd's errors. The codes differ between releases and calls, and so does the
// prefix: some pass the errors of etcd's package auth on as they are.
func refusalOf(err error) string {
	return strings.TrimPrefix(strings.TrimPrefix(status.Convert(err).Message(), "etcdserver: "), "auth: ")
}

// account identifies a user and a password without holding them.
type account [sha256.Size]byte

// logins is what the connections of one cluster share. The zero value is ready.
type logins struct {
	mu   sync.Mutex
	open map[*Conn]struct{}
	// latest is the newest token, which was given to the account.
	latest  *pass
	account account
}

func (all *logins) add(c *Conn) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.open == nil {
		all.open = map[*Conn]struct{}{}
	}
	all.open[c] = struct{}{}
}

func (all *logins) remove(c *Conn) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.open, c)
}

func (all *logins) voters() []*Conn {
	all.mu.Lock()
	defer all.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(all.open)), func(c *Conn) bool { return !c.voter.Load() })
}

func (all *logins) share(of account, p *pass) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.account, all.latest = of, p
}

// latestOf returns the newest token if it is this account's, or else nil.
func (all *logins) latestOf(of account) *pass {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.account != of {
		return nil
	}
	return all.latest
}

// login is one connection's login. Its methods interceptors, begin and maintain do nothing if it is nil.
type login struct {
	conn           *Conn
	credentials    *kubeconfig.Etcd
	account        account
	hasCertificate bool
	// current is nil until a login has worked, and once the member has refused the pass.
	current atomic.Pointer[pass]
	// renewing holds a value during a login, so that the calls that wait for a pass share that login.
	renewing chan struct{}
}

// newLogin returns nil if the credentials have no password.
func newLogin(c *Conn, credentials *kubeconfig.Etcd) *login {
	user, password := credentials.Login()
	if user == "" {
		return nil
	}
	return &login{
		conn: c, credentials: credentials, account: sha256.Sum256(fmt.Appendf(nil, "%q %q", user, password)),
		hasCertificate: !c.endpoint.Plain && credentials.ClientCertificate() != nil, renewing: make(chan struct{}, 1),
	}
}

// begin logs in on a new connection. A member that can serve no login now is still worth a connection, unless that
// would replace one that works with a password that may not. previous may be nil.
func (l *login) begin(ctx context.Context, previous *Conn) error {
	if l == nil {
		return nil
	}
	_, err := l.renewWithin(ctx, l.conn.shared.Timings.DialTimeout/3, nil)
	switch {
	case err == nil, errors.Is(err, errWrongPassword):
		return err
	case previous != nil && previous.usable.Err() == nil && (previous.login == nil || previous.login.account != l.account):
		return fmt.Errorf("etcd cannot check the new password now: %s", printable.Cause(err))
	default:
		return nil
	}
}

// maintain logs in before a probe, if the connection has no pass. It also finds out whether authentication has been
// turned on, which no refusal shows if the client certificate's user may do everything.
func (l *login) maintain(ctx context.Context) error {
	if l == nil {
		return nil
	}
	if p := l.current.Load(); p == nil || p.isAnonymous() && l.hasCertificate {
		if _, err := l.renewWithin(ctx, l.conn.shared.Timings.ProbeTimeout/3, p); errors.Is(err, errWrongPassword) {
			return err
		}
	}
	return nil
}

// renewWithin is renew for those who have something else to do if there is no quorum.
func (l *login) renewWithin(ctx context.Context, limit time.Duration, old *pass) (*pass, error) {
	ctx, cancel := l.conn.shared.Clock.WithTimeout(clientv3.WithRequireLeader(ctx), limit)
	defer cancel()
	return l.renew(ctx, old)
}

// renew returns a pass other than old, and logs in if the connection has none. The error is the login's answer from
// gRPC, or a connection error for a wrong password. That also retires the connection, so that the pool reads the
// Secrets again and dials with what they hold.
func (l *login) renew(ctx context.Context, old *pass) (*pass, error) {
	select {
	case l.renewing <- struct{}{}:
		defer func() { <-l.renewing }()
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	if p := l.current.Load(); p != nil && p != old {
		return p, nil
	}
	all := &l.conn.shared.logins
	p := all.latestOf(l.account)
	if p == nil || p == old || !l.isAccepted(ctx, p) {
		var err error
		if p, err = l.logIn(ctx); err != nil {
			return nil, err
		}
		if !p.isAnonymous() {
			all.share(l.account, p)
		}
	}
	l.current.Store(p)
	return p, nil
}

// logIn asks the connection's member for a token. A learner gives none, but accepts one from a voter.
func (l *login) logIn(ctx context.Context) (*pass, error) {
	p, err := l.logInThrough(ctx, l.conn)
	if err == nil || AnswerOf(err) != rules.IsLearner {
		return p, err
	}
	for _, voter := range l.conn.shared.logins.voters() {
		bounded, cancel := l.conn.shared.Clock.WithTimeout(ctx, l.conn.shared.Timings.OverdueAfter())
		p, err := l.logInThrough(bounded, voter)
		cancel()
		if errors.Is(err, errWrongPassword) || err == nil && l.isAccepted(ctx, p) {
			return p, err
		}
	}
	return nil, err
}

func (l *login) logInThrough(ctx context.Context, c *Conn) (_ *pass, err error) {
	defer task.Recover(interceptor, &err)
	user, password := l.credentials.Login()
	reply, err := pb.NewAuthClient(c.grpc).Authenticate(ctx, &pb.AuthenticateRequest{Name: user, Password: password}, asItIs{})
	switch {
	case err == nil, errors.Is(err, rpctypes.ErrGRPCAuthNotEnabled):
		return &pass{token: reply.GetToken()}, nil
	case strings.Contains(status.Convert(err).Message(), "authentication failed"): // Also for a user who has no password.
		l.conn.retire()
		return nil, remoteerr.New(remoteerr.Etcd, remoteerr.Unauthorized, errWrongPassword)
	default:
		return nil, err
	}
}

// isAccepted reports whether the member soon serves a read with a pass, or refuses it only for the user's permissions.
func (l *login) isAccepted(ctx context.Context, p *pass) bool {
	ctx, cancel := l.conn.shared.Clock.WithTimeout(metadata.NewOutgoingContext(ctx, nil), l.conn.shared.Timings.OverdueAfter())
	defer cancel()
	_, err := own(p.on(ctx), func(ctx context.Context, read *pb.RangeRequest, options ...grpc.CallOption) (*pb.RangeResponse, error) {
		return pb.NewKVClient(l.conn.grpc).Range(ctx, read, append(options, asItIs{})...)
	}, probeRead(true))
	return gotThrough(err) && !p.isRefusedBy(err)
}
