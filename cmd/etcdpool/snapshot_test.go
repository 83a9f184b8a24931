package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"os"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// damaging flips a bit in each chunk of a snapshot.
type damaging struct{ grpc.ClientStream }

func (d damaging) RecvMsg(m any) error {
	err := d.ClientStream.RecvMsg(m)
	if chunk, ok := m.(*pb.SnapshotResponse); ok && len(chunk.Blob) > 0 {
		chunk.Blob[0] ^= 1
	}
	return err
}

func TestASnapshotToStandardOutput(t *testing.T) {
	t.Parallel()
	sh := onNode(t, testutil.NewTestEtcd(t, testutil.EtcdOptions{}), 0)

	var stdout, stderr bytes.Buffer
	code := sh.call(t.Context(), "snapshot --standalone -", &stdout, &stderr)
	data := stdout.Next(max(0, stdout.Len()-sha256.Size))
	if sum := sha256.Sum256(data); code != exitHealthy || !bytes.Equal(sum[:], stdout.Bytes()) {
		t.Errorf("%v, and standard output is not just a snapshot: %s", code, &stderr)
	}
	if !strings.Contains(stderr.String(), "from member cp-1 to standard output") || exists("-") {
		t.Errorf("got %q, or a file named -", &stderr)
	}

	terminal := testutil.Must(os.OpenFile("/dev/ptmx", os.O_RDWR, 0))
	defer terminal.Close()
	stderr.Reset()
	if code := sh.call(t.Context(), "snapshot --pki-dir /no/such -", terminal, &stderr); code != exitError || !strings.Contains(stderr.String(), "is a terminal") {
		t.Errorf("to a terminal: %v and %q", code, &stderr)
	}

	access := testutil.Must(standaloneFlags{}.resolve(sh.machine, exists))
	profile := rule{Endpoints: access.endpoints}.plan(standaloneKey, kubeconfig.Policy{}).profile
	id, _, err := access.load(t.Context())
	testutil.NoError(t, err)
	profile.Layout = func(types.NamespacedName) kubeconfig.Layout { return id.layout }
	pool := testutil.Must(etcdpool.New(etcdpool.Options{Credentials: noSecrets, Profile: profile, EtcdDialOptions: []grpc.DialOption{
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, cc, method, options...)
			return damaging{stream}, err
		}),
	}}))
	defer pool.Close()
	stderr.Reset()
	err = (&fleet{admin: etcdadmin.New(pool)}).snapshot(t.Context(), standaloneKey, "-", false, "", io.Discard, &stderr)
	if err == nil || !strings.Contains(err.Error(), "checksum") || stderr.Len() > 0 {
		t.Errorf("a damaged snapshot gave %v and %q", err, &stderr)
	}
}
