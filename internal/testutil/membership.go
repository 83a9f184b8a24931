package testutil

import "slices"

// Removed reports whether a running member knows that m was removed from the
// cluster. It needs no quorum.
func (m *Member) Removed() bool {
	return slices.ContainsFunc(m.etcd.Members(), func(other *Member) bool {
		server := other.server()
		return server != nil && server.IsIDRemoved(m.ID())
	})
}
