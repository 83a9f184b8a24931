package etcdconn

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

// lease is a borrower's clientv3.Lease.
type lease struct{ *Borrower }

func (l lease) Grant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	return l.stubs.lease.Grant(ctx, ttl)
}

func (l lease) Revoke(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseRevokeResponse, error) {
	return l.stubs.lease.Revoke(ctx, id)
}

func (l lease) TimeToLive(ctx context.Context, id clientv3.LeaseID, options ...clientv3.LeaseOption) (*clientv3.LeaseTimeToLiveResponse, error) {
	return l.stubs.lease.TimeToLive(ctx, id, options...)
}

func (l lease) Leases(ctx context.Context) (*clientv3.LeaseLeasesResponse, error) {
	return l.stubs.lease.Leases(ctx)
}

func (l lease) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	return l.stubs.lease.KeepAliveOnce(ctx, id)
}

// KeepAlive gives each lease a clientv3.Lease of its own. A shared one would
// keep its goroutines and its stream until it was closed.
func (l lease) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	out := make(chan *clientv3.LeaseKeepAliveResponse, clientv3.LeaseResponseChSize)
	closed, now := l.life(), l.stubs.lastingNow()
	for _, life := range []context.Context{closed, now.history} {
		if life.Err() != nil {
			close(out)
			return out, context.Cause(life)
		}
	}
	remote := lastingLeaseClient{pb.NewLeaseClient(l.stubs.grpc), now}
	lessor := clientv3.NewLeaseFromLeaseClient(remote, silent, now.conn.cfg.CallTimeout)
	in, err := lessor.KeepAlive(ctx, id)
	if err != nil {
		_ = lessor.Close()
		return in, err
	}
	go func() {
		life, cancel := task.Until(closed, now.history)
		defer cancel()
		context.AfterFunc(life, func() { _ = lessor.Close() })
		defer close(out)
		for response := range in {
			select {
			case out <- response:
			default: // As in clientv3, a slow reader misses responses.
			}
		}
	}()
	return out, nil
}

type lastingLeaseClient struct {
	pb.LeaseClient
	mark lasting
}

func (c lastingLeaseClient) LeaseKeepAlive(ctx context.Context, options ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	return c.LeaseClient.LeaseKeepAlive(context.WithValue(ctx, lastingKey{}, c.mark), options...)
}
