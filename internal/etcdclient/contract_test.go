package etcdclient

import (
	"errors"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// The stubs' gRPC connection is closed, and only carries interceptors. If gRPC ceased to call
// them, every call would fail with its own error, and none would be sent.
func TestGRPCCallsTheInterceptorsOfAClosedConnection(t *testing.T) {
	reached := errors.New("the interceptor was called")
	stubs := testutil.Must(newStubs(&Options{}, func() (*Client, error) { return nil, reached }, "node"))
	if _, err := stubs.KV.Get(t.Context(), "key"); !errors.Is(err, reached) {
		t.Errorf("a call got %v", err)
	}
	if _, err := pb.NewWatchClient(stubs.grpc).Watch(t.Context()); !errors.Is(err, reached) {
		t.Errorf("a stream got %v", err)
	}
}
