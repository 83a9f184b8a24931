package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// This file finds what is about to break, with no I/O. The limits are those of docs/alerts.yaml.

const (
	// quotaNotice is the percentage of the quota from which a database is warned of.
	quotaNotice = 80
	// expiryNotice is how long before its end a certificate is warned of.
	expiryNotice = 14 * 24 * time.Hour
	// defaultQuota is etcd's, and is assumed for a member that does not tell its own.
	defaultQuota = 2 << 30
)

// fullness is a database's size as a percentage of its quota. It is not positive if there is no quota.
func fullness(m etcdadmin.Member) int64 { return 100 * m.DBSize / cmp.Or(m.DBSizeQuota, defaultQuota) }

// judgeQuota looks at the member whose database is nearest its quota.
func judgeQuota(report etcdadmin.Report, c console) []finding {
	bounded := slices.DeleteFunc(answering(report), func(m etcdadmin.Member) bool { return m.DBSizeQuota < 0 })
	if len(bounded) == 0 {
		return skipped("no member that answers has a quota")
	}
	m := slices.MaxFunc(bounded, func(a, b etcdadmin.Member) int { return cmp.Compare(fullness(a), fullness(b)) })
	detail := fmt.Sprintf("the fullest member, %s, takes %d%% of %s", memberName(m), fullness(m), size(cmp.Or(m.DBSizeQuota, defaultQuota)))
	if m.DBSizeQuota == 0 {
		detail += ", which is etcd's default: the member does not tell its own quota"
	}
	switch {
	case fullness(m) < quotaNotice && m.DBSizeQuota == 0:
		return skipped(detail)
	case fullness(m) < quotaNotice:
		return fine(detail)
	case hasAlarm(report, etcdadmin.AlarmNoSpace):
		return warn(detail, nil) // The alarm's finding gives the remedy.
	default:
		return warn(detail+"; at 100% etcd refuses writes", c.freeSpace(report, false))
	}
}

func hasAlarm(report etcdadmin.Report, kind etcdadmin.AlarmType) bool {
	return slices.ContainsFunc(report.Alarms, func(a etcdadmin.Alarm) bool { return a.Type == kind })
}

// expiry is the end of a certificate. what names it, and can follow "the".
type expiry struct {
	what string
	at   time.Time
}

func (x expiry) describe(now time.Time) string {
	return fmt.Sprintf("the %s, at %s (%s)", x.what, x.at.UTC().Format(time.RFC3339), timeLeft(x.at.Sub(now)))
}

// judgeExpiries warns of each certificate that is near its end. One that is past it is a fault on the node that uses it,
// even while old connections last. Anywhere else the file may only be an old copy.
func judgeExpiries(expiries []expiry, c console, now time.Time) []finding {
	slices.SortStableFunc(expiries, func(a, b expiry) int { return a.at.Compare(b.at) })
	var near []string
	for _, x := range expiries {
		if x.at.Sub(now) < expiryNotice {
			near = append(near, x.describe(now))
		}
	}
	switch {
	case len(expiries) == 0:
		return fine("nothing expires")
	case len(near) == 0:
		return fine("the first certificate to expire is " + expiries[0].describe(now))
	case expiries[0].at.Before(now) && c.node.distribution != "":
		return unhealthy("time has run out, or soon will, for "+strings.Join(near, "; "), c.renewal())
	default:
		return warn("time runs out for "+strings.Join(near, "; "), c.renewal())
	}
}
