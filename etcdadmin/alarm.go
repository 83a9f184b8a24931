package etcdadmin

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"
)

// Disarm clears one of a [Report]'s Alarms, and succeeds if it is already
// clear. Several members may have raised the same type, and writes resume only
// when none is left.
//
// It cures nothing. etcd raises NOSPACE again at the next write unless there is
// room (see [Admin.Defragment]), and a CORRUPT member serves its wrong data
// again unless it has been replaced.
//
// Without a quorum the error is an [UnsafeError], and after a lost reply an
// [OutcomeUnknownError].
func (a *Admin) Disarm(ctx context.Context, key types.NamespacedName, alarm Alarm) error {
	// To clientv3, no type and no member mean every alarm.
	kind := pb.AlarmType(pb.AlarmType_value[string(alarm.Type)])
	if kind == pb.AlarmType_NONE {
		return fmt.Errorf("cluster %s: cannot disarm an alarm of the unknown type %q: pass one of a report's Alarms", key, alarm.Type)
	}
	change := fmt.Sprintf("disarm the %s alarm of etcd member %x", alarm.Type, alarm.MemberID)
	release, err := a.turns.take(ctx, key, change)
	if err != nil {
		return err
	}
	defer release()

	report, err := a.Inspect(ctx, key)
	if err != nil {
		return err
	}
	if !report.Quorum {
		return &UnsafeError{Name: key.String(), Change: change, Reason: "the cluster has no known quorum; restore it first"}
	}
	client, err := a.pool.Etcd(ctx, key)
	if err != nil {
		return err
	}
	// Sent even if the report lacks the alarm, since listing may have failed.
	if _, err := client.AlarmDisarm(clientv3.WithRequireLeader(ctx), &clientv3.AlarmMember{MemberID: alarm.MemberID, Alarm: kind}); err != nil {
		return maintenanceError(key, change, err)
	}
	return nil
}
