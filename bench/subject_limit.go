package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/portforward"
)

// limit is bare gRPC connections through the pool's kind of tunnel, held open,
// with no discovery, probe, breaker or judgement.
type limit struct {
	rig   *rig
	tls   *tls.Config
	conns map[types.NamespacedName][]*grpc.ClientConn
}

func newLimit(r *rig) (*limit, error) {
	pair, err := tls.X509KeyPair(r.EtcdCert, r.EtcdKey)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	config.RootCAs.AppendCertsFromPEM(r.EtcdCA)
	return &limit{rig: r, tls: config, conns: map[types.NamespacedName][]*grpc.ClientConn{}}, nil
}

func (l *limit) add(ctx context.Context, key types.NamespacedName) error {
	secret := kubeconfigSecret(key, Endpoint{})
	if err := l.rig.management.Get(ctx, client.ObjectKeyFromObject(secret), secret); err != nil {
		return err
	}
	config, err := clientcmd.RESTConfigFromKubeConfig(secret.Data["value"])
	if err != nil {
		return err
	}
	tunnels, err := portforward.New(config)
	if err != nil {
		return err
	}
	for _, node := range l.rig.Nodes {
		conn, err := grpc.NewClient("passthrough:///localhost",
			grpc.WithTransportCredentials(credentials.NewTLS(l.tls)),
			grpc.WithReadBufferSize(0), // TLS has one
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				return tunnels.Dial(ctx, types.NamespacedName{Namespace: "kube-system", Name: "etcd-" + node}, testutil.EtcdPort)
			}))
		if err != nil {
			return err
		}
		l.conns[key] = append(l.conns[key], conn)
	}
	return nil
}

// pass asks for every member's status, the member list and the alarms, at once.
func (l *limit) pass(ctx context.Context, key types.NamespacedName) error {
	conns := l.conns[key]
	var calls errgroup.Group
	for _, conn := range conns {
		calls.Go(func() error {
			status, err := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
			if err == nil && (status.Leader == 0 || len(status.Errors) > 0) {
				return fmt.Errorf("a member has the leader %x and the errors %q", status.Leader, status.Errors)
			}
			return err
		})
	}
	calls.Go(func() error {
		list, err := pb.NewClusterClient(conns[0]).MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
		if err == nil && len(list.Members) != members {
			return fmt.Errorf("there are %d members, not %d", len(list.Members), members)
		}
		return err
	})
	calls.Go(func() error {
		list, err := pb.NewMaintenanceClient(conns[0]).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
		if err == nil && len(list.Alarms) > 0 {
			return fmt.Errorf("there are %d alarms", len(list.Alarms))
		}
		return err
	})
	return calls.Wait()
}

func (l *limit) remove(_ context.Context, key types.NamespacedName) (err error) {
	for _, conn := range l.conns[key] {
		err = errors.Join(err, conn.Close())
	}
	delete(l.conns, key)
	return err
}

func (*limit) close() {}
