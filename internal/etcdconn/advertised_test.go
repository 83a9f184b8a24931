package etcdconn

import (
	"regexp"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func TestOnlyOneMachinesAddressIsTakenFromAList(t *testing.T) {
	for url, want := range map[string]string{
		"https://10.0.0.1:2379":            "10.0.0.1:2379",
		"https://[fd00::1]:2379/":          "[fd00::1]:2379",
		"https://Etcd-0.etcd.ns.svc.:2379": "Etcd-0.etcd.ns.svc.:2379",
		"https://localhost:2379":           "localhost:2379 on this host",
		"https://[::ffff:127.0.0.1]:2379":  "[::ffff:127.0.0.1]:2379 on this host",
		"http://10.0.0.1:2379":             "10.0.0.1:2379 with no TLS",
		"unixs://etcd:2379":                "",
		"https://10.0.0.1":                 "",
		"https://10.0.0.1:70000":           "",
		"https://user@10.0.0.1:2379":       "",
		"https://0.0.0.0:2379":             "",
		"https://169.254.0.1:2379":         "",
		"https://[fe80::1%25eth0]:2379":    "",
		"https://a_b\x1b:2379":             "",
	} {
		var got string
		for _, address := range advertised(&pb.Member{ClientURLs: []string{url}}).Addresses {
			got = address.HostPort
			if address.Loopback {
				got += " on this host"
			}
			if address.Plain {
				got += " with no TLS"
			}
		}
		if got != want {
			t.Errorf("%q: got %q, want %q", url, got, want)
		}
	}
}

// Whatever a member advertises, an address that is taken from it is a plain host and port.
func FuzzAdvertised(f *testing.F) {
	for _, url := range []string{"https://10.0.0.1:2379", "https://[fd00::1]:2379/", "https://Etcd-0.ns.svc.:1?a#b", "https://u@[fe80::1%25eth0]:2379"} {
		f.Add(url)
	}
	plain := regexp.MustCompile(`^[0-9A-Za-z.:-]+$`)
	f.Fuzz(func(t *testing.T, url string) {
		address, usable := addressOf(url)
		if !usable {
			return
		}
		again, _ := addressOf("https://" + address.HostPort)
		if again.Plain = address.Plain; again != address || !plain.MatchString(address.Host) {
			t.Errorf("got %+v, and from that %+v", address, again)
		}
	})
}
