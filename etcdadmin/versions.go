package etcdadmin

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/version"
)

// This file lists what differs between etcd's releases, and the limits in etcd
// that no member reports. "make test-etcd" checks each of them on real servers.

var (
	// listsLocally: MemberList ignores the request to be linearizable, and gives the
	// member's own copy. That field of the request is new in 3.5.
	listsLocally = releases{between("3.0.0", "3.5.0")}
	// addsOnlyIfAllConnected: no member is added, not even a learner, while a voter is
	// down. https://github.com/etcd-io/etcd/pull/21641 ended that.
	addsOnlyIfAllConnected = releases{between("3.0.0", "3.5.30"), between("3.6.0", "3.6.11")}
	// hidesDefaultQuota: a status reports the quota as 0 when it is defaultQuota.
	// https://github.com/etcd-io/etcd/pull/20786 ended that. Before 3.6 a status
	// has no quota at all, so there 0 may stand for any quota.
	hidesDefaultQuota = releases{between("3.6.0", "3.6.6")}
	// upgradesFrom has the oldest release from which each minor version may be reached. The figures are not checked on
	// servers: they are from https://etcd.io/docs/v3.7/upgrades/upgrade_3_6/ and upgrade_3_7.
	upgradesFrom = map[minor]*version.Version{6: version.MustParseGeneric("3.5.32"), 7: version.MustParseGeneric("3.6.11")}
)

const (
	// defaultQuota is DefaultQuotaBytes in etcd's server/storage/quota.go.
	defaultQuota = 2 << 30
	// maxUnacknowledged is how many appends a leader sends to a member without hearing
	// back from it: maxInflightMsgs in etcd's server/etcdserver/raft.go.
	maxUnacknowledged = 512
	// keptEntries is how much of its log a leader keeps for members that lag:
	// DefaultSnapshotCatchUpEntries in etcd's server/etcdserver/server.go.
	keptEntries = 5000
)

// releases are some of etcd's versions.
type releases []span

// span is a range of versions that includes first and excludes end.
type span struct{ first, end *version.Version }

func between(first, end string) span {
	return span{version.MustParseGeneric(first), version.MustParseGeneric(end)}
}

// include reports whether text is a version in r. It is false if text cannot be parsed.
func (r releases) include(text string) bool {
	v, err := version.ParseGeneric(text)
	return err == nil && slices.ContainsFunc(r, func(s span) bool { return v.AtLeast(s.first) && v.LessThan(s.end) })
}
