package etcdpool_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// The pool interrupts a stream by cancelling a context of its own. Here the caller's deadline passes while the stream
// winds down, so that two things have ended it, and neither is the caller's cancellation.
func TestAStreamThatThePoolInterruptsJustBeforeItsDeadlineGivesAConnectionError(t *testing.T) {
	t.Parallel()
	loseConnectionDuringUpgrade := func(r *execRig, sockets *lingeringSockets) {
		r.Front.Intercept(only(pathHas("/portforward", "/exec"), func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			sockets.closeEarlier()
			hangs(w, req, next)
		}))
	}
	for name, call := range map[string]func(context.Context, *execRig, *lingeringSockets) error{
		"a tunnel that opens": func(ctx context.Context, r *execRig, sockets *lingeringSockets) error {
			loseConnectionDuringUpgrade(r, sockets)
			return errOf(r.pool.DialPod(ctx, r.Key, r.pod(0), testutil.EtcdPort))
		},
		"a command that opens": func(ctx context.Context, r *execRig, sockets *lingeringSockets) error {
			loseConnectionDuringUpgrade(r, sockets)
			return r.exec(ctx, etcdpool.ExecOptions{Command: []string{"hang"}})
		},
		"a command that runs": func(ctx context.Context, r *execRig, _ *lingeringSockets) error {
			withdraw := func() {
				secret := r.kubeconfig(r.Kubeconfig())
				r.secrets.Delete(secret)
				r.pool.SecretChanged(client.ObjectKeyFromObject(secret))
			}
			return r.exec(ctx, etcdpool.ExecOptions{Command: []string{"hang"}, Stdout: onOutput(withdraw)})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var sockets lingeringSockets
			r := newExecRig(t, func(o *etcdpool.Options) { o.Profile.Dial = sockets.dial })
			r.live()
			ctx, cancel := context.WithTimeout(t.Context(), short)
			defer cancel()
			sockets.lingerUntil(ctx)

			err := call(ctx, r, &sockets)

			if !errors.Is(err, remoteerr.ErrConnection) || errors.Is(err, context.Canceled) {
				t.Fatalf("want a connection error that is no cancellation, got: %v", err)
			}
		})
	}
}

// lingeringSockets dials sockets. The Close of one that was dialled after lingerUntil returns only when its context ends.
type lingeringSockets struct {
	mu      sync.Mutex
	until   context.Context
	earlier []net.Conn
}

func (s *lingeringSockets) lingerUntil(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.until = ctx
}

func (s *lingeringSockets) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err != nil:
		return nil, err
	case s.until == nil:
		s.earlier = append(s.earlier, conn)
		return conn, nil
	}
	return lingeringSocket{conn, s.until}, nil
}

// closeEarlier closes the sockets that were dialled before lingerUntil.
func (s *lingeringSockets) closeEarlier() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.earlier {
		_ = conn.Close()
	}
}

type lingeringSocket struct {
	net.Conn
	until context.Context
}

func (s lingeringSocket) Close() error {
	err := s.Conn.Close()
	<-s.until.Done()
	return err
}
