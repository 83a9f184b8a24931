package etcdclient

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/goetcdpool/go-etcdpool/internal/cluster"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file tells the machine what callers' calls show about the members. That
// takes the cluster's lock, so replies are reported only if they are news.

func (c *Client) reportReply(call *cluster.Call, u etcdconn.Unary) {
	facts, tells := etcdconn.FactsOf(u)
	if _, isStatus := u.Reply.(*pb.StatusResponse); !isStatus && facts.ID != call.Facts.ID {
		tells = false // Behind etcd's gRPC proxy, each reply may be another member's.
	}
	if tells && (call.Facts.With(facts) != call.Facts || call.Standing == state.Overdue) {
		call.Send(state.MemberReported{ID: call.Use.Connection, Facts: facts})
	}
	if tells && !facts.Leaderless && !facts.Learner && call.Conn.Etcd.Behind() {
		call.RequestProbe() // There is a quorum to ask, before new writes hide a restore.
	}
	if list, tells := etcdconn.ListOf(u, call.Endpoint.Lists); tells && c.Snapshot().IsNews(list) {
		call.Send(list)
	}
	switch u.Reply.(type) {
	case *pb.MemberPromoteResponse, *pb.MoveLeaderResponse:
		call.Send(state.RolesChanged{})
	}
}

// reportRefusal steers calls to any voter away from a member. It costs a probe,
// so it is not done for a caller who has named the member and will ask it again.
func reportRefusal(call *cluster.Call, answer rules.EtcdAnswer) {
	if answer == rules.IsLearner || answer == rules.HasNoLeader {
		call.Send(state.MemberRefused{ID: call.Use.Connection, Answer: answer})
	}
}
