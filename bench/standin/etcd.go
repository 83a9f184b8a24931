package standin

import (
	"context"
	"crypto/tls"
	"net"
	"path"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

const raftTerm = 2

// member is an etcd member with no keys, in a cluster that the first one leads.
type member struct {
	*Cluster
	index int
}

// serveEtcd returns when the connection has ended.
func (c *Cluster) serveEtcd(ctx context.Context, raw net.Conn, index int) {
	conn := tls.Server(raw, c.tls.Load().members[index])
	if conn.HandshakeContext(ctx) == nil {
		_ = serveGRPC(conn, member{c, index}.answer) // It ends when the client has left.
	}
}

func (m member) answer(method string, request []byte) ([]byte, error) {
	m.fleet.count("etcd " + path.Base(method))
	switch method {
	case "/etcdserverpb.KV/Range":
		return unary(request, func(*pb.RangeRequest) (*pb.RangeResponse, bool) { return &pb.RangeResponse{Header: m.header()}, true })
	case "/etcdserverpb.KV/Txn":
		return unary(request, m.txn)
	case "/etcdserverpb.Cluster/MemberList":
		return unary(request, m.memberList)
	case "/etcdserverpb.Maintenance/Status":
		return unary(request, m.status)
	case "/etcdserverpb.Maintenance/Alarm":
		return unary(request, func(req *pb.AlarmRequest) (*pb.AlarmResponse, bool) {
			return &pb.AlarmResponse{Header: m.header()}, req.Action == pb.AlarmRequest_GET
		})
	case healthpb.Health_Check_FullMethodName:
		return unary(request, func(*healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, bool) {
			return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, true
		})
	default:
		return nil, errUnimplemented
	}
}

func (m member) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: m.etcdID, MemberId: m.memberIDs[m.index], Revision: m.fleet.revision(), RaftTerm: raftTerm}
}

// txn serves a transaction that has only reads and no comparison.
func (m member) txn(req *pb.TxnRequest) (*pb.TxnResponse, bool) {
	reply := &pb.TxnResponse{Header: m.header(), Succeeded: true}
	for range req.Success {
		reply.Responses = append(reply.Responses, &pb.ResponseOp{
			Response: &pb.ResponseOp_ResponseRange{ResponseRange: &pb.RangeResponse{Header: m.header()}},
		})
	}
	writes := slices.ContainsFunc(req.Success, func(op *pb.RequestOp) bool { return op.GetRequestRange() == nil })
	return reply, len(req.Compare) == 0 && !writes
}

func (m member) memberList(*pb.MemberListRequest) (*pb.MemberListResponse, bool) {
	reply := &pb.MemberListResponse{Header: m.header()}
	reply.Header.Revision = 0 // etcd leaves it out here.
	for i, id := range m.memberIDs {
		host := "https://" + nodeAddress(i)
		reply.Members = append(reply.Members, &pb.Member{
			ID: id, Name: nodeName(i), PeerURLs: []string{host + ":2380"}, ClientURLs: []string{host + ":2379"},
		})
	}
	return reply, true
}

func (m member) status(*pb.StatusRequest) (*pb.StatusResponse, bool) {
	header := m.header()
	return &pb.StatusResponse{
		Header: header, Version: "3.6.5", StorageVersion: "3.6.0", Leader: m.memberIDs[0],
		DbSize: 24 << 20, DbSizeInUse: 16 << 20, DbSizeQuota: 2 << 30,
		RaftTerm: raftTerm, RaftIndex: uint64(header.Revision), RaftAppliedIndex: uint64(header.Revision),
	}, true
}
