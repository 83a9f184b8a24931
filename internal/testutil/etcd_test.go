package testutil_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func put(t *testing.T, c *clientv3.Client, value string) {
	t.Helper()
	testutil.Eventually(t, "etcd takes a write", func() error {
		_, err := c.Put(t.Context(), "key", value)
		return err
	})
}

func get(t *testing.T, c *clientv3.Client) (value string, clusterID uint64) {
	t.Helper()
	var resp *clientv3.GetResponse
	testutil.Eventually(t, "etcd serves a read", func() (err error) {
		resp, err = c.Get(t.Context(), "key")
		return err
	})
	for _, kv := range resp.Kvs {
		value = string(kv.Value)
	}
	return value, resp.Header.ClusterId
}

func TestMembersKeepTheirDataAcrossStops(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 3})
	put(t, e.Admin(), "kept")
	testutil.NoError(t, e.MoveLeader(ctx, e.Member(2)))
	e.Member(2).Stop()
	if _, err := net.Dial("tcp", e.Member(2).Relay.Addr()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dial a stopped member: %v, want ECONNREFUSED", err)
	}
	if leader, err := e.Leader(ctx); err != nil || leader == e.Member(2) {
		t.Errorf("no other member leads: %v", err)
	}
	e.Member(0).Stop()
	e.Member(1).Stop()
	// Alone it finds no quorum, which must block neither Start nor Stop.
	testutil.NoError(t, e.Member(0).Start(ctx))
	e.Member(0).Stop()
	for _, m := range e.Members() {
		testutil.NoError(t, m.Start(ctx))
	}
	if got, _ := get(t, e.Member(2).Admin()); got != "kept" {
		t.Errorf("got %q after the restart", got)
	}
}

func TestNoSocketOutlivesItsMember(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	m := e.Member(0)
	config := &tls.Config{RootCAs: e.CA().Pool(), ServerName: m.Node, Certificates: []tls.Certificate{testutil.Must(e.CA().Client("user")).TLS()}}
	conn, err := tls.Dial("tcp", strings.TrimPrefix(m.Admin().Endpoints()[0], "https://"), config)
	testutil.NoError(t, err)
	defer conn.Close()
	// The first answer shows that etcd serves the socket. The second request never ends.
	fmt.Fprint(conn, "GET /version HTTP/1.1\r\nHost: etcd\r\n\r\nPOST /version HTTP/1.1\r\nHost: etcd\r\nContent-Length: 1\r\n\r\n")
	testutil.Must(conn.Read(make([]byte, 1)))

	m.Stop()
	testutil.NoError(t, conn.SetReadDeadline(time.Now().Add(10*time.Second)))
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the socket is still open")
	}
}

func TestRestoreGoesBackAndReplaceStartsAfresh(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{Members: 2})
	put(t, e.Admin(), "early")
	_, first := get(t, e.Admin())
	snapshot, err := e.Snapshot(t.Context())
	testutil.NoError(t, err)
	put(t, e.Admin(), "late")

	testutil.NoError(t, e.Restore(t.Context(), snapshot))
	if got, id := get(t, e.Admin()); got != "early" || id != first {
		t.Errorf("restored: %q in cluster %x, want early in %x", got, id, first)
	}
	testutil.NoError(t, e.Replace(t.Context(), nil))
	if got, id := get(t, e.Admin()); got != "" || id == first {
		t.Errorf("replaced: %q in cluster %x, want nothing in a new cluster", got, id)
	}
}

func TestMemberChangesCAsOnRestart(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	m, next := e.Member(0), testutil.Must(testutil.NewCA(testutil.CertOptions{RSA: true}))
	m.SetCAs(next, next)
	testutil.NoError(t, m.Restart(t.Context()))
	for ca, accepted := range map[*testutil.CA]bool{next: true, e.CA(): false} {
		config := &tls.Config{RootCAs: next.Pool(), ServerName: m.Node, Certificates: []tls.Certificate{testutil.Must(ca.Client("user")).TLS()}}
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
		resp, err := client.Get(m.Relay.URL() + "/version")
		if err == nil {
			_ = resp.Body.Close()
		}
		if (err == nil) != accepted {
			t.Errorf("client of %s: %v, want accepted=%v", ca.Cert.Subject, err, accepted)
		}
	}
}
