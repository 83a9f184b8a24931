package etcdconn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"syscall"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file puts etcd's requests, replies and errors into the machine's terms.

// proposalDropped is the text of raft's ErrProposalDropped, which etcd passes on as it is.
const proposalDropped = "raft proposal dropped"

// AnswerOf says whether an error from gRPC is the member's own answer, and
// which. The code alone does not tell: etcd answers "no leader" with Unavailable.
func AnswerOf(err error) rules.EtcdAnswer {
	s, _ := status.FromError(err)
	switch code, message := s.Code(), s.Message(); {
	case task.Panicked(err), errors.Is(err, errWrongPassword):
		return rules.NoAnswer
	case message == rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner): // Its code is Unavailable before etcd 3.6.
		return rules.IsLearner
	case errors.Is(err, rpctypes.ErrGRPCNoLeader):
		return rules.HasNoLeader
	case errors.Is(err, rpctypes.ErrGRPCStopped):
		return rules.IsStopping
	case code == codes.Unknown && message == proposalDropped:
		return rules.DroppedProposal
	case strings.HasPrefix(message, "etcdserver:"):
		if code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled {
			return rules.IsUnavailable
		}
		return rules.OtherAnswer
	case code == codes.Unavailable, code == codes.DeadlineExceeded, code == codes.Canceled, code == codes.Internal,
		message == context.DeadlineExceeded.Error(), message == context.Canceled.Error():
		return rules.NoAnswer
	default:
		return rules.OtherAnswer
	}
}

// WithCurrentCode returns a member's answer with the gRPC code that current etcd releases use. Before etcd 3.6 a
// learner refuses with Unavailable. clientv3 retries on that code, so it would reopen the stream again and again.
func WithCurrentCode(answer error) error {
	if AnswerOf(answer) == rules.IsLearner {
		return rpctypes.ErrGRPCNotSupportedForLearner
	}
	return answer
}

// FactsOf returns what a reply says about the member that gave it. tells is false unless the reply shows whether the
// member votes and has a leader.
func FactsOf(u Unary) (facts state.Facts, tells bool) {
	var header *pb.ResponseHeader
	switch r := u.Reply.(type) {
	case *pb.StatusResponse:
		header, facts = r.GetHeader(), state.Facts{Leader: r.GetLeader(), Leaderless: r.GetLeader() == 0, Learner: r.GetIsLearner()}
	case *pb.PutResponse: // Only a voter that has a leader serves this case and the cases below.
		header = r.GetHeader()
	case *pb.DeleteRangeResponse:
		header = r.GetHeader()
	case *pb.TxnResponse:
		if !Repeatable(u.Request) {
			header = r.GetHeader()
		}
	case *pb.RangeResponse:
		if request, _ := u.Request.(*pb.RangeRequest); !request.GetSerializable() {
			header = r.GetHeader()
		}
	}
	facts.ID, facts.ClusterID, facts.Term = header.GetMemberId(), header.GetClusterId(), header.GetRaftTerm()
	return facts, header != nil
}

// ListOf returns the member list in a reply, if the reply has a list. The members' addresses are included only if
// addresses is set, and unusable addresses are left out.
func ListOf(u Unary, addresses bool) (list state.MembersListed, tells bool) {
	reply, ok := u.Reply.(interface {
		GetHeader() *pb.ResponseHeader
		GetMembers() []*pb.Member
	})
	if !ok || len(reply.GetMembers()) == 0 {
		return list, false
	}
	// The reply to a change of members has a confirmed list, because a quorum has agreed to the change. The reply to
	// MemberList has one only if the request was linearizable.
	list.ClusterID, list.Confirmed = reply.GetHeader().GetClusterId(), true
	switch r := u.Request.(type) {
	case *pb.MemberListRequest:
		list.Confirmed = r.GetLinearizable()
	case *pb.MemberRemoveRequest:
		list.Removed = r.GetID()
	}
	for _, m := range reply.GetMembers() {
		if addresses {
			list.Advertised = append(list.Advertised, advertised(m))
		}
		if m.GetIsLearner() {
			list.Learners = append(list.Learners, m.GetID())
		} else {
			list.Voters = append(list.Voters, m.GetID())
		}
	}
	return list, true
}

// AttributeToMember turns a failure on the way to a member into a connection error. If the API server works and a
// tunnel fails behind it, the error blames the member and not the API server.
func AttributeToMember(cause error, to state.Endpoint) error {
	failure := rules.Scope{Target: remoteerr.Etcd}.Wrap(cause)
	switch refused := errors.Is(cause, stream.ErrRefused); {
	case refused && to.Proxied:
		failure.Target, failure.Reason = remoteerr.Etcd, remoteerr.TunnelFailed
		failure.Err = fmt.Errorf("the pod %s refuses, and is taken for a proxy, so etcd may be running: %w", to.Pod, failure.Err)
	case refused && to.NoLoopback:
		failure.Target, failure.Reason = remoteerr.Etcd, remoteerr.TunnelFailed
		failure.Err = fmt.Errorf("etcd may be running in the pod %s, and not listen on loopback, where a tunnel ends; "+
			"add https://127.0.0.1:%d to its --listen-client-urls, or give the route a fallback: %w", to.Pod, to.Port, failure.Err)
	case refused:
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

// The code below validates the addresses in a member list, because they come from the remote side.

func advertised(m *pb.Member) state.Advertised {
	member := state.Advertised{ID: m.GetID()}
	for _, text := range m.GetClientURLs() {
		if address, usable := addressOf(text); usable {
			member.Addresses = append(member.Addresses, address)
		}
	}
	return member
}

// addressOf accepts http:// or https://host:port, if the host is a DNS name or an IP address that can belong to a single machine.
func addressOf(text string) (_ state.Address, usable bool) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.User != nil {
		return state.Address{}, false
	}
	host := u.Hostname()
	if port, _ := strconv.ParseUint(u.Port(), 10, 16); port == 0 || u.Port() != strconv.FormatUint(port, 10) {
		return state.Address{}, false
	}
	usable = len(validation.IsDNS1123Subdomain(strings.ToLower(strings.TrimSuffix(host, ".")))) == 0
	if ip, err := netip.ParseAddr(host); err == nil {
		usable = isOneMachine(ip)
	}
	return state.Address{HostPort: net.JoinHostPort(host, u.Port()), Host: host, Loopback: IsLoopback(host), Plain: u.Scheme == "http"}, usable
}

func isOneMachine(ip netip.Addr) bool {
	return ip.Zone() == "" && (ip.IsGlobalUnicast() || ip.IsLoopback())
}

// Dialer returns the default dialer for an endpoint. If the endpoint has come from a member list, the dialer
// checks each address that its name resolves to, just as an address in the list itself is checked.
func Dialer(to state.Endpoint) *net.Dialer {
	if to.MemberID == 0 {
		return &net.Dialer{}
	}
	return &net.Dialer{Control: func(_, resolved string, _ syscall.RawConn) error {
		address, err := netip.ParseAddrPort(resolved)
		if ip := address.Addr(); err != nil || !isOneMachine(ip) || ip.IsLoopback() && !to.MayBeLoopback {
			return fmt.Errorf("the member list names %s, which resolves to an address that no member may have", to.Address)
		}
		return nil
	}}
}

// IsLoopback reports whether a host's name or address stands for this machine.
func IsLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
