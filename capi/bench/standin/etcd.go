package standin

import (
	"context"
	"crypto/tls"
	"math"
	"net"
	"net/http"
	"path"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

const raftTerm = 2

// member is an etcd member with no keys, in a cluster that the first one leads.
type member struct {
	*Cluster
	index int
}

// serveEtcd returns when the connection has ended. Like etcd on kubeadm's client
// port, it serves gRPC with the HTTP/2 server of x/net.
func (c *Cluster) serveEtcd(ctx context.Context, raw net.Conn, index int) {
	conn := tls.Server(raw, c.tls.Load().members[index])
	if conn.HandshakeContext(ctx) != nil {
		return
	}
	server := http2.Server{MaxConcurrentStreams: math.MaxUint32}
	server.ServeConn(conn, &http2.ServeConnOpts{Context: ctx, Handler: member{c, index}, BaseConfig: &http.Server{ErrorLog: quiet}}) //nolint:gosec // It only lends its log.
}

func (m member) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.fleet.count("etcd " + path.Base(r.URL.Path))
	switch r.URL.Path {
	case "/etcdserverpb.KV/Range":
		unary(w, r, func(*pb.RangeRequest) (*pb.RangeResponse, bool) { return &pb.RangeResponse{Header: m.header()}, true })
	case "/etcdserverpb.KV/Txn":
		unary(w, r, m.txn)
	case "/etcdserverpb.Cluster/MemberList":
		unary(w, r, m.memberList)
	case "/etcdserverpb.Maintenance/Status":
		unary(w, r, m.status)
	case "/etcdserverpb.Maintenance/Alarm":
		unary(w, r, func(req *pb.AlarmRequest) (*pb.AlarmResponse, bool) {
			return &pb.AlarmResponse{Header: m.header()}, req.Action == pb.AlarmRequest_GET
		})
	case healthpb.Health_Check_FullMethodName:
		unary(w, r, func(*healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, bool) {
			return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, true
		})
	default:
		unimplemented(w, r)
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
