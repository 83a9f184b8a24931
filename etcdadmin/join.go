package etcdadmin

import (
	"fmt"
	"strconv"
	"strings"
)

// reserved are the characters that etcd reads as more than text in --initial-cluster.
const reserved = ",=&;%+ \t\r\n"

// InitialCluster returns the value of --initial-cluster with which a member that
// has been added joins, such as "cp-1=https://10.0.0.1:2380,cp-2=https://10.0.0.2:2380".
// name is the member's --name. Take the report after [Admin.AddLearner], and start
// etcd with --initial-cluster-state=existing.
//
// etcd goes by the peer URLs, and needs only distinct names for the others. So one
// that has no usable name of its own is given its ID.
func (r Report) InitialCluster(id uint64, name string) (string, error) {
	if r.memberWithID(id) == nil {
		return "", fmt.Errorf("etcd member %x is not in the report: inspect again after adding it", id)
	}
	if name == "" || strings.ContainsAny(name, reserved) {
		return "", fmt.Errorf("%q cannot be a member's name in --initial-cluster", name)
	}
	var entries []string
	taken := map[string]bool{"": true, name: true}
	for _, m := range r.Members {
		label := m.Name
		if m.ID == id {
			label = name
		} else if taken[label] || strings.ContainsAny(label, reserved) {
			label = strconv.FormatUint(m.ID, 16)
		}
		taken[label] = true
		for _, url := range m.PeerURLs {
			if strings.ContainsAny(url, reserved) {
				return "", fmt.Errorf("the peer URL %q of etcd member %x cannot be written in --initial-cluster", url, m.ID)
			}
			entries = append(entries, label+"="+url)
		}
	}
	return strings.Join(entries, ","), nil
}
