package etcdconn

import (
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// This file screens what a member list says. It has come from the remote side.

func advertised(m *pb.Member) state.Advertised {
	member := state.Advertised{ID: m.GetID()}
	for _, text := range m.GetClientURLs() {
		if address, usable := addressOf(text); usable {
			member.Addresses = append(member.Addresses, address)
		}
	}
	return member
}

// addressOf accepts https://host:port, if the host can be one machine's.
func addressOf(text string) (_ state.Address, usable bool) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "https" || u.User != nil {
		return state.Address{}, false
	}
	host := u.Hostname()
	if port, _ := strconv.ParseUint(u.Port(), 10, 16); port == 0 || u.Port() != strconv.FormatUint(port, 10) {
		return state.Address{}, false
	}
	usable = len(validation.IsDNS1123Subdomain(strings.ToLower(strings.TrimSuffix(host, ".")))) == 0
	if ip, err := netip.ParseAddr(host); err == nil {
		usable = ip.Zone() == "" && (ip.IsGlobalUnicast() || ip.IsLoopback())
	}
	return state.Address{HostPort: net.JoinHostPort(host, u.Port()), Host: host, Loopback: IsLoopback(host)}, usable
}

// IsLoopback reports whether a host's name or address stands for this machine.
func IsLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
