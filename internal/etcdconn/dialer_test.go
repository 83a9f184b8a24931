package etcdconn_test

import (
	"net"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestWhatAListedNameMayResolveTo(t *testing.T) {
	listener := testutil.Listen(t)
	defer func() { _ = listener.Close() }()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	for name, tc := range map[string]struct {
		to      state.Endpoint
		allowed bool
	}{
		"a configured endpoint":        {state.Endpoint{}, true},
		"a listed one":                 {state.Endpoint{MemberID: 1}, false},
		"a listed one by a local seed": {state.Endpoint{MemberID: 1, MayBeLoopback: true}, true},
	} {
		conn, err := etcdconn.Dialer(tc.to).DialContext(t.Context(), "tcp", "localhost:"+port)
		if err == nil {
			_ = conn.Close()
		}
		if tc.allowed != (err == nil) || err != nil && !strings.Contains(err.Error(), "no member may have") {
			t.Errorf("%s: got %v", name, err)
		}
	}

	check := etcdconn.Dialer(state.Endpoint{MemberID: 1, MayBeLoopback: true}).Control // It opens nothing.
	for resolved, allowed := range map[string]bool{
		"10.0.0.1:2379": true, "[fd00::1]:2379": true, "169.254.0.1:2379": false, "[fe80::1%eth0]:2379": false, "0.0.0.0:2379": false,
	} {
		if err := check("tcp", resolved, nil); allowed != (err == nil) {
			t.Errorf("%s: got %v", resolved, err)
		}
	}
}
