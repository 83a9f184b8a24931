package testutil

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
)

// containRemovalPanic keeps one panic of etcd's from ending the tests. A member
// that is asked for its status between its removal and its exit panics. A real
// one thereby exits a moment early; an embedded one shares our process.
func containRemovalPanic() grpc.ServerOption {
	return grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (reply any, err error) {
		defer func() {
			switch cause := recover(); cause {
			case nil:
			case "failed to find local ID in cluster members":
				reply, err = nil, rpctypes.ErrGRPCStopped
			default:
				panic(cause)
			}
		}()
		return handle(ctx, request)
	})
}
