package etcdadmin

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// MayUpgrade says whether a member may come back with a version of etcd, such as "3.6.5", which may be older than its
// own. Whether it may be stopped for that is for [Report.MayStop] to say. The rules are those of etcd's guides:
//
//   - Any patch release of the member's minor version will do.
//   - An upgrade goes one minor version at a time, and all members finish one before any begins the next. Every member
//     must be Healthy, with no alarm and no downgrade under way. For 3.6 all members of 3.5 must run 3.5.32 or later,
//     and for 3.7 all members of 3.6 must run 3.6.11 or later.
//   - A member may go back for as long as another is seen to run the old version. After that, enable etcd's downgrade
//     first, and wait until all members have converted their storage. That needs etcd 3.6.
//   - A member that does not answer has an unknown version. It may come back with a minor version that the cluster
//     runs already.
//
// A report does not show flags or the contents of the old v2 store, so read the guide's checklist for those.
func (r Report) MayUpgrade(id uint64, to string) Verdict {
	target, err := version.ParseGeneric(to)
	m := r.memberWithID(id)
	switch doubt := r.identityInDoubt(); {
	case err != nil || target.Major() != 3:
		return deny("%.64q is not a version of etcd 3, such as 3.6.5", to)
	case doubt != "":
		return deny("%s", doubt)
	case m == nil:
		return deny("member %x is not listed", id)
	}
	switch own, next := minorOf(m.Version), minor(target.Minor()); {
	case own == 0:
		return r.mayReturnWith(m, next)
	case next == own:
		return allow("member %x stays on etcd %v", id, own)
	case next == own+1:
		return r.mayRiseTo(next)
	case next == own-1:
		return r.mayFallTo(m, next)
	default:
		return deny("member %x runs etcd %v, and etcd changes by one minor version at a time", id, own)
	}
}

func (r Report) mayReturnWith(m *Member, next minor) Verdict {
	switch {
	case r.DowngradeTo != "" && next == minorOf(r.DowngradeTo):
		return deny("member %x does not show that it has converted its storage to etcd %v: bring it back as it was first", m.ID, next)
	case next != 0 && r.runs(next):
		return allow("member %x does not give its version, and the cluster runs etcd %v already", m.ID, next)
	default:
		return deny("member %x does not give its version, and the cluster is not known to run etcd %v: bring it back as it was first", m.ID, next)
	}
}

// runs reports whether the cluster or any of its members is known to be at a version.
func (r Report) runs(v minor) bool {
	return minorOf(r.ClusterVersion) == v || slices.ContainsFunc(r.Members, func(m Member) bool { return minorOf(m.Version) == v })
}

func (r Report) mayRiseTo(next minor) Verdict {
	if r.DowngradeTo != "" {
		return deny("a downgrade to etcd %s is under way: finish or cancel it first", r.DowngradeTo)
	}
	if unwell := r.whyUnwell(); unwell != "" {
		return deny("%s", unwell)
	}
	if behind := r.filter(func(m Member) bool { return minorOf(m.Version) < next-1 }); len(behind) > 0 {
		return deny("member %x runs etcd %s: bring every member to %v first", behind[0].ID, printable.Name(behind[0].Version), next-1)
	}
	for _, m := range r.Members {
		switch own, stored := minorOf(m.Version), minorOf(m.StorageVersion); {
		case own == next-1 && stored != 0 && stored < own:
			return deny("member %x has yet to convert its storage to etcd %v: wait", m.ID, own)
		case own == next-1 && upgradesFrom[next] != nil && version.MustParseGeneric(m.Version).LessThan(upgradesFrom[next]):
			return deny("member %x runs etcd %s: bring every member to %v or later before an upgrade to %v", m.ID, printable.Name(m.Version), upgradesFrom[next], next)
		}
	}
	if next == 5 {
		return allow("all members are ready for etcd 3.5, unless authentication is on: a report does not show that, and etcd then supports no rolling upgrade from 3.4")
	}
	return allow("all members are ready for etcd %v", next)
}

func (r Report) mayFallTo(m *Member, next minor) Verdict {
	unconverted := slices.IndexFunc(r.Members, func(other Member) bool { return minorOf(other.StorageVersion) > next })
	switch unwell := r.whyUnwell(); {
	case !r.runs(next) && next < 5:
		return deny("the cluster is not known to be at etcd %v still, and a downgrade to it depends on flags that a report does not show: follow etcd's guide", next)
	case !r.runs(next):
		return deny("the cluster is not known to be at etcd %v still: enable etcd's downgrade to it first", next)
	case unconverted >= 0:
		return deny("member %x has yet to convert its storage to etcd %v: wait", r.Members[unconverted].ID, next)
	case r.DowngradeTo == "":
		return allow("the cluster is still at etcd %v, so member %x may go back", next, m.ID)
	case unwell != "":
		return deny("%s", unwell)
	default:
		return allow("a downgrade to etcd %v is under way, and all members have converted their storage", next)
	}
}

// whyUnwell returns why the cluster would fail "etcdctl endpoint health", which etcd's guides begin with, or "".
func (r Report) whyUnwell() string {
	if i := slices.IndexFunc(r.Members, func(m Member) bool { return m.Health != Healthy }); i >= 0 {
		return notAllHealthy(r.Members[i])
	}
	if len(r.Alarms) > 0 {
		return fmt.Sprintf("there is a %s alarm: cure it first", printable.Name(string(r.Alarms[0].Type)))
	}
	return ""
}

// minor is the x of etcd 3.x, or 0 if it is not known.
type minor uint

func minorOf(text string) minor {
	if v, err := version.ParseGeneric(text); err == nil && v.Major() == 3 {
		return minor(v.Minor())
	}
	return 0
}

func (m minor) String() string { return fmt.Sprintf("3.%d", uint(m)) }

// clusterVersionOf works out the cluster's version as etcd does, since no call of etcd's API gives it: it is the
// lowest of the members' versions, or a downgrade's target. If some member has not answered, storage that has
// reached the others' version shows that the cluster has too. Older storage shows nothing: it follows seconds later.
func clusterVersionOf(members []Member, downgradeTo string) string {
	var running, stored []minor
	for _, m := range members {
		if v := minorOf(m.Version); v != 0 {
			running = append(running, v)
		}
		if v := minorOf(m.StorageVersion); v != 0 {
			stored = append(stored, v)
		}
	}
	switch {
	case downgradeTo != "":
		return downgradeTo
	case len(running) > 0 && len(running) == len(members):
		return slices.Min(running).String()
	case len(running) > 0 && slices.Contains(stored, slices.Min(running)):
		return slices.Min(running).String()
	default:
		return ""
	}
}
