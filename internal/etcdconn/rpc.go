package etcdconn

import (
	"context"
	"errors"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// answered reports whether an error from gRPC is the member's own answer. The
// code alone does not tell: etcd answers "no leader" with Unavailable.
func answered(err error) bool {
	s, _ := status.FromError(err)
	if strings.HasPrefix(s.Message(), "etcdserver:") {
		return true
	}
	switch s.Code() {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Internal:
		return false
	default:
		return s.Message() != context.DeadlineExceeded.Error() && s.Message() != context.Canceled.Error()
	}
}

func describe(err error) string { return status.Convert(err).Message() }

// repeatable reports whether sending a request twice does no more than sending
// it once.
func repeatable(request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest, *pb.MemberListRequest, *pb.StatusRequest, *pb.HashKVRequest,
		*pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest,
		*pb.AuthStatusRequest, *pb.AuthUserGetRequest, *pb.AuthUserListRequest, *pb.AuthRoleGetRequest, *pb.AuthRoleListRequest:
		return true
	case *pb.AlarmRequest:
		return r.GetAction() == pb.AlarmRequest_GET
	case *pb.TxnRequest:
		return onlyReads(r.GetSuccess()) && onlyReads(r.GetFailure())
	default:
		return false
	}
}

func onlyReads(ops []*pb.RequestOp) bool {
	for _, op := range ops {
		if op.GetRequestRange() == nil {
			return false
		}
	}
	return true
}

// askElsewhere reports whether another member might serve a request that this
// one answered with err, and notes what the answer says about the member.
func (m *member) askElsewhere(err error, repeatable bool) bool {
	switch {
	case errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner):
		m.amend(func(f *facts) { f.learner = true })
		return true
	case errors.Is(err, rpctypes.ErrGRPCNoLeader):
		m.amend(func(f *facts) { f.leader = 0 })
		return repeatable
	default:
		return repeatable && errors.Is(err, rpctypes.ErrGRPCStopped)
	}
}
