package etcdconn

import (
	"context"
	"errors"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file puts etcd's requests, replies and errors into the machine's terms.

// AnswerOf says whether an error from gRPC is the member's own answer, and
// which. The code alone does not tell: etcd answers "no leader" with Unavailable.
func AnswerOf(err error) state.EtcdAnswer {
	s, _ := status.FromError(err)
	switch code, message := s.Code(), s.Message(); {
	case errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner):
		return state.IsLearner
	case errors.Is(err, rpctypes.ErrGRPCNoLeader):
		return state.HasNoLeader
	case errors.Is(err, rpctypes.ErrGRPCStopped):
		return state.IsStopping
	case strings.HasPrefix(message, "etcdserver:"):
		return state.OtherAnswer
	case code == codes.Unavailable, code == codes.DeadlineExceeded, code == codes.Canceled, code == codes.Internal,
		message == context.DeadlineExceeded.Error(), message == context.Canceled.Error():
		return state.NoAnswer
	default:
		return state.OtherAnswer
	}
}

// FactsOf returns what a member says of itself in its status.
func FactsOf(r *pb.StatusResponse) state.Facts {
	header := r.GetHeader()
	return state.Facts{ID: header.GetMemberId(), ClusterID: header.GetClusterId(), Leader: r.GetLeader(), Learner: r.GetIsLearner()}
}

// AttributeToMember returns a failure on the way to a member as a connection
// error. What goes wrong behind a working API server concerns the member alone.
func AttributeToMember(cause error) error {
	failure := state.Scope{Target: remoteerr.Etcd}.Wrap(cause)
	switch {
	case errors.Is(cause, portforward.ErrRefused):
		failure.Target, failure.Reason = remoteerr.Etcd, remoteerr.Refused
	case failure.Reason == remoteerr.TunnelFailed:
		failure.Target = remoteerr.Etcd
	}
	return failure
}

// Repeatable reports whether sending a request twice does no more than sending
// it once.
func Repeatable(request any) bool {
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
