package testutil

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// RequirePassword gives the user root a password, and turns authentication on if it is off. API servers that are stored
// here keep their access. It needs RootAdmin and a quorum.
func (e *Etcd) RequirePassword(ctx context.Context, password string) error {
	leader, err := e.Leader(ctx)
	if err != nil {
		return err
	}
	admin := leader.Admin()
	_, err = admin.UserAdd(ctx, "root", password)
	if errors.Is(err, rpctypes.ErrUserAlreadyExist) {
		_, err = admin.UserChangePassword(ctx, "root", password)
	}
	if err == nil {
		_, err = admin.UserGrantRole(ctx, "root", "root")
	}
	if err == nil && e.opts.endorsed {
		_, err = admin.UserAddWithOptions(ctx, apiServerEtcdUser, "", &clientv3.UserAddOptions{NoPassword: true})
		if err == nil || errors.Is(err, rpctypes.ErrUserAlreadyExist) {
			_, err = admin.UserGrantRole(ctx, apiServerEtcdUser, "root")
		}
	}
	if err == nil {
		_, err = admin.AuthEnable(ctx)
	}
	if err != nil {
		return fmt.Errorf("give etcd a password: %w", err)
	}
	return nil
}

// A rootPass is a random header by which members know the rig's admin clients. Those then need no login, so they work
// with no quorum, and when the code under test has chosen the password.
type rootPass string

const rootPassHeader = "testutil-root"

// GetRequestMetadata implements gRPC's PerRPCCredentials.
func (p rootPass) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{rootPassHeader: string(p)}, nil
}

// RequireTransportSecurity implements gRPC's PerRPCCredentials.
func (rootPass) RequireTransportSecurity() bool { return false }

// honouredBy returns the options with which a member serves the calls that have the pass as root's.
func (p rootPass) honouredBy(m *Member) []grpc.ServerOption {
	asRoot := func(ctx context.Context) context.Context {
		if server := m.server(); server != nil && slices.Contains(metadata.ValueFromIncomingContext(ctx, rootPassHeader), string(p)) {
			return server.AuthStore().WithRoot(ctx)
		}
		return ctx
	}
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			return handle(asRoot(ctx), request)
		}),
		grpc.ChainStreamInterceptor(func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
			return handle(service, streamWithContext{stream, asRoot(stream.Context())})
		}),
	}
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }
