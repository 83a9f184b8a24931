package state

import "slices"

// This file decides who the members are on a route through pods that has a
// fallback. A pod's member is dialled by tunnel, and else at its node's fallback
// address. While the pods cannot be listed, the other addresses are members too.

// Fallback is where a member is dialled if no tunnel to it opens.
type Fallback struct{ Address, ServerName string }

// followFallback brings in the fallback's members when the API server fails, and
// takes them out when it is back and the pods are known.
func (m *Machine) followFallback() {
	pods := m.etcd.pods
	if pods == nil {
		return
	}
	unlistable := m.apiFailure() != nil || m.etcd.listErr != nil || pods.blind && !pods.listed
	if blind := unlistable && len(m.etcd.fallback) > 0; blind != pods.blind {
		pods.blind = blind
		m.setPodMembers()
	}
}

func (m *Machine) onPodsListed(e PodsListed) {
	m.etcd.pods.endpoints, m.etcd.pods.listed = e.Endpoints, true
	m.setPodMembers()
}

func (m *Machine) setPodMembers() {
	pods := m.etcd.pods
	endpoints := slices.Clone(pods.endpoints)
	for _, to := range m.etcd.fallback {
		if i := slices.IndexFunc(pods.endpoints, func(pod Endpoint) bool { return pod.Node == to.Node }); i >= 0 {
			endpoints[i].Fallback = Fallback{Address: to.Address, ServerName: to.ServerName}
		} else if pods.blind {
			endpoints = append(endpoints, to)
		}
	}
	m.setMembers(endpoints)
	m.etcd.listed = pods.listed || pods.blind
}
