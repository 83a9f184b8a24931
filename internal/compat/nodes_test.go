//go:build etcdproc

package compat

import (
	"context"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/etcdproc"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestAMemberWhoseHostNameTheKubeletHasLowered(t *testing.T) {
	t.Parallel()
	s := newSite(t, etcdproc.Options{Flags: unguarded, Configure: func(m *etcdproc.Member) { m.Name = strings.Replace(m.Name, "cp-3", "CP-3", 1) }})
	s.routeTo(s.Members()[:2]...) // The third's pod is gone.
	if strays := s.awaitHealthy(2).Unaccounted("cp-1", "cp-2", "cp-3"); len(strays) > 0 {
		t.Errorf("a listed machine's member is unaccounted for: %+v", strays)
	}
	testutil.NoError(t, s.admin.RemoveNode(t.Context(), key, "cp-3"))
	s.wantVoters(s.Member(0), 2)
}

func TestRemoveNodeLeavesTheHeirOfAnAddressAlone(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t, etcdproc.Options{Flags: unguarded})
	testutil.NoError(t, s.admin.RemoveNode(ctx, key, "cp-3"))
	s.join(s.Inherit("cp-4", s.Member(2))) // The route still says cp-3.
	if m, found := s.awaitHealthy(3).MemberOn("cp-3"); found {
		t.Errorf("cp-3 has the member %s", m.Name)
	}
	wantA[*etcdadmin.UnsafeError](t, s.admin.RemoveNode(ctx, key, "cp-3"), "another machine")
	s.wantVoters(s.Member(0), 3)
}

func TestDiscoveryTriesEachOfAMembersAddresses(t *testing.T) {
	t.Parallel()
	unreachable := map[string]bool{}
	e := etcdproc.New(t, etcdproc.Options{Configure: func(m *etcdproc.Member) {
		// etcd sorts the URLs, and these come first.
		address := strings.Replace(m.Relay.Addr(), "127.0.0.1", "127.0.0.0", 1)
		unreachable[address], m.Flags = true, []string{"--advertise-client-urls", "https://" + address + "," + m.Relay.URL()}
	}})
	for name, fail := range map[string]func(context.Context) error{
		"the first has no route": func(context.Context) error { return &net.OpError{Op: "dial", Err: syscall.ENETUNREACH} },
		"the first is silent":    func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
	} {
		t.Run(name, func(t *testing.T) {
			route := routeTo(e.Member(0))
			route.Discover, route.Dial = true, func(ctx context.Context, network, address string) (net.Conn, error) {
				if unreachable[address] {
					return nil, fail(ctx)
				}
				return new(net.Dialer).DialContext(ctx, network, address)
			}
			s := &site{Cluster: e, t: t}
			s.connect("root", etcdpool.Options{Profile: etcdpool.Profile{Route: route}})
			if r := s.awaitHealthy(3); len(r.Disagreements) > 0 {
				t.Errorf("got %+v", r.Disagreements)
			}
		})
	}
}
