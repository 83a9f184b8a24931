package etcdadmin

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// alarmText is an alarm among the errors of a status: protobuf's text format, whose
// spaces vary, and which leaves out a member ID of 0.
var alarmText = regexp.MustCompile(`^\s*(?:memberID:\s*(\d+)\s+)?alarm:\s*(\w{1,64})\s*$`)

// alarmsIn returns the alarms that a member knows of, and an error if its status has
// a text that is none. Unlike a list of the alarms, a status needs no quorum, and
// writes nothing to the log.
func alarmsIn(status *clientv3.StatusResponse) (alarms []Alarm, unread error) {
	for _, text := range status.Errors {
		if parts := alarmText.FindStringSubmatch(text); parts != nil {
			id, _ := strconv.ParseUint(parts[1], 10, 64) // It is 0 if there is none.
			alarms = append(alarms, Alarm{MemberID: id, Type: AlarmType(parts[2])})
		} else if text != rpctypes.ErrNoLeader.Error() {
			unread = fmt.Errorf("the member reports an error that may be an alarm: %q", printable.Name(text))
		}
	}
	return alarms, unread
}

// Disarm clears one of a [Report]'s Alarms, and succeeds if it is already
// clear. Several members may have raised the same type, and writes resume only
// when none is left.
//
// It cures nothing. etcd raises NOSPACE again at the next write unless there is
// room (see [Admin.RecoverSpace]), and a CORRUPT member serves its wrong data
// again unless it has been replaced.
//
// The errors are those of [Admin.Remove].
func (a *Admin) Disarm(ctx context.Context, key types.NamespacedName, alarm Alarm) error {
	// To clientv3, no type and no member mean every alarm.
	if pb.AlarmType_value[string(alarm.Type)] == int32(pb.AlarmType_NONE) {
		return fmt.Errorf("cluster %s: cannot disarm an alarm of the unknown type %q: pass one of a report's Alarms", key, alarm.Type)
	}
	c := &attempt{admin: a, key: key, what: fmt.Sprintf("disarm the %s alarm of etcd member %x", alarm.Type, alarm.MemberID)}
	return c.run(ctx, func(r Report) error { return c.disarm(ctx, r, alarm) })
}

func (c *attempt) disarm(ctx context.Context, r Report, alarm Alarm) error {
	via := slices.IndexFunc(r.Members, func(m Member) bool { return !m.Learner && (m.Health == Healthy || m.Answered && m.ID == r.Leader) })
	if via < 0 { // A CORRUPT alarm may leave none Healthy.
		via = slices.IndexFunc(r.Members, func(m Member) bool { return !m.Learner && m.Leader == r.Leader })
	}
	if via < 0 {
		return c.again(errLeaderMoving)
	}
	// Sent even if the report lacks the alarm, which may have been raised since.
	return c.send(ctx, &r.Members[via], func(ctx context.Context, client *etcdpool.EtcdClient) error {
		_, err := client.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: alarm.MemberID, Alarm: pb.AlarmType(pb.AlarmType_value[string(alarm.Type)])})
		return err
	})
}
