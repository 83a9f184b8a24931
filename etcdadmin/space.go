package etcdadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// spaceMargin is the percentage of the quota that must be free before NOSPACE is
// disarmed. With less, the next few writes would raise it again.
const spaceMargin = 10

// recounts is how many times a compaction is repeated to make etcd update its count of free space.
// etcd counts a freed page only once its own older reads have ended, which takes up to three commits
// of its database. A full cluster makes no commits by itself, but every request to compact causes
// one. Without the repeats, RecoverSpace could wrongly conclude that the data itself fills the quota.
const recounts = 4

// fewRevisions is the most revisions that a "small" compaction discards. A small compaction
// counts as a step of RecoverSpace only if it frees space. Otherwise the steps might never
// end: while leases expire, a full cluster always has a few more revisions to compact.
const fewRevisions = 100

var (
	errSpaceRecounted = errors.New("etcd is still counting its free space")
	errNothingGained  = errors.New("a defragmentation has gained nothing")
)

// SpaceOption tells [Admin.RecoverSpace] what only the caller knows.
type SpaceOption func(*spaceRule)

type spaceRule struct {
	quota   int64
	compact bool
	keep    int64
}

// WithQuota gives the members' --quota-backend-bytes, which etcd sets to 2 GiB by default. The
// value is used for a member that does not report its own quota. No member does before etcd 3.6.
func WithQuota(bytes int64) SpaceOption { return func(r *spaceRule) { r.quota = bytes } }

// WithCompaction lets RecoverSpace discard etcd's old revisions. keep is how many of the latest
// revisions stay. That cannot be undone, and makes watchers that are further behind list again.
func WithCompaction(keep int64) SpaceOption {
	return func(r *spaceRule) { r.compact, r.keep = true, keep }
}

// SpaceResult says what a call to [Admin.RecoverSpace] did.
type SpaceResult struct {
	// Done is set if no NOSPACE alarm is left. Call again until it is.
	Done bool
	// Step says what was done, for a log or a status. It is empty if nothing was.
	Step string
}

// RecoverSpace takes one step out of a NOSPACE alarm: it compacts, defragments one member,
// or disarms. It needs no state, so call it on each pass of a reconciler until it is done.
// A defragmentation or a small compaction that gains nothing does not count as a step: the
// same call goes on to the next step, or fails. Without a NOSPACE alarm it does nothing.
//
// It compacts only with [WithCompaction], and only once defragmenting has not been enough.
// It disarms only when every member's file, learners' too, is at least 10% under
// its quota. If it can get no further, or a quota is not known (see [WithQuota]),
// the error is an [UnsafeError] that says what to do. The other conditions, time
// limits and errors are those of [Admin.Defragment].
func (a *Admin) RecoverSpace(ctx context.Context, key types.NamespacedName, options ...SpaceOption) (SpaceResult, error) {
	op := &operation{admin: a, key: key, what: "recover etcd from NOSPACE", onDatabase: true, writes: ofVoters}
	var rule spaceRule
	for _, option := range options {
		option(&rule)
	}
	if rule.quota < 0 || rule.keep < 0 {
		return SpaceResult{}, op.failed(errors.New("neither the quota nor the revisions to keep can be negative"))
	}

	var result SpaceResult
	err := op.run(ctx, func(r Report) (err error) {
		result, err = op.takeStep(ctx, r, rule)
		return err
	})
	if err != nil {
		return SpaceResult{}, err
	}
	return result, nil
}

func (op *operation) takeStep(ctx context.Context, r Report, rule spaceRule) (SpaceResult, error) {
	futile := op.admin.memory.of(op.key).futile
	plan := rule.plan(r, futile)
	if plan.compact {
		revision, many, err := op.compact(ctx, r.memberWithID(r.Leader), rule.keep)
		compacted := SpaceResult{Step: fmt.Sprintf("compacted up to revision %d", revision)}
		if many || err != nil {
			return compacted, err
		}
		later, err := op.admin.Inspect(ctx, op.key)
		switch helped := !rule.plan(later, futile).compact; {
		case err != nil:
			return SpaceResult{}, err
		case helped && revision != 0:
			return compacted, nil
		case helped:
			return SpaceResult{}, op.again(errSpaceRecounted)
		}
	}
	switch {
	case plan.defragment != nil:
		inVain, err := op.defragment(ctx, r, plan.defragment)
		if inVain {
			err = op.again(errNothingGained)
		}
		return SpaceResult{Step: "defragmented member " + plan.defragment.label()}, err
	case plan.stuck != "":
		return SpaceResult{}, op.unsafe(plan.stuck)
	case len(plan.disarm) == 0:
		return SpaceResult{Done: true}, nil
	}
	for _, alarm := range plan.disarm {
		if err := op.disarm(ctx, r, alarm); err != nil {
			return SpaceResult{}, err
		}
	}
	return SpaceResult{Done: true, Step: "disarmed NOSPACE"}, nil
}

// spacePlan is the next step. takeStep tries compact, defragment, stuck and disarm in that order.
type spacePlan struct {
	defragment *Member
	compact    bool
	stuck      string
	disarm     []Alarm
}

func (rule spaceRule) plan(r Report, futile futileDefragmentations) (plan spacePlan) {
	alarms := slices.DeleteFunc(slices.Clone(r.Alarms), func(a Alarm) bool { return a.Type != AlarmNoSpace })
	// A Healthy voter is current, so if there is one, no alarm is missing from the report.
	if len(alarms) == 0 && slices.ContainsFunc(r.Members, Member.isHealthyVoter) {
		return plan
	}
	due, unsafe := defragmentRule{}.plan(r, futile)
	if unsafe != "" {
		return spacePlan{stuck: unsafe}
	}
	if unknown := r.filter(func(m Member) bool { return m.DBSizeQuota == 0 }); len(unknown) > 0 && rule.quota == 0 {
		return spacePlan{stuck: fmt.Sprintf("member %s does not report its quota, as before etcd 3.6: pass WithQuota", unknown[0].label())}
	}
	tooLarge := r.filter(func(m Member) bool { return !rule.fits(m, m.DBSize) })
	if len(tooLarge) == 0 {
		return spacePlan{disarm: alarms}
	}

	// If a file is still too large after a defragmentation that gained nothing, there is no use in stalling the other members.
	hopeless := slices.ContainsFunc(tooLarge, func(m Member) bool { return futile.isFresh(m) && futile.gain(r, m) < defragmentFloor })
	if i := slices.IndexFunc(due, func(m Member) bool { return !rule.fits(m, m.DBSize) }); i >= 0 && !hopeless {
		plan.defragment = &due[i]
	}
	voters := slices.DeleteFunc(slices.Clone(tooLarge), func(m Member) bool { return m.Learner })
	plan.compact = rule.compact && len(voters) > 0 && plan.defragment == nil
	switch {
	case plan.defragment != nil:
	case len(voters) == 0:
		plan.stuck = fmt.Sprintf("the file of learner %s is too large, and etcd does not let it be defragmented: promote or remove it", tooLarge[0].label())
	case !rule.compact:
		plan.stuck = "defragmenting frees too little: allow the history to be discarded with WithCompaction, delete keys, or raise the quota"
	default:
		plan.stuck = "the data itself fills the quota: delete keys, keep fewer revisions, or raise it; " +
			"if a snapshot is being taken, it holds free space, so try again after it"
	}
	return plan
}

// fits reports whether a size leaves the margin free. A negative quota is no limit.
func (rule spaceRule) fits(m Member, size int64) bool {
	quota := cmp.Or(m.DBSizeQuota, rule.quota)
	return quota < 0 || size <= quota-quota/100*spaceMargin
}

// compact discards old revisions, and leaves as many as keep says. It returns the revision that it has compacted
// up to, or 0 if there was nothing to discard. many is set if it has discarded more than fewRevisions.
func (op *operation) compact(ctx context.Context, leader *Member, keep int64) (compacted int64, many bool, err error) {
	if leader == nil {
		return 0, false, op.again(errLeaderMoving)
	}
	client, err := op.clientOf(ctx, leader)
	if err != nil {
		return 0, false, err
	}
	status, err := client.Status(ctx, leader.Node)
	if err != nil {
		return 0, false, op.failed(err)
	}
	revision := status.Header.GetRevision() - keep
	if revision <= 1 {
		return 0, false, nil
	}
	few := op.admin.hasCompacted(ctx, op.key, *leader, max(1, revision-fewRevisions))
	for i := 0; i <= recounts && !many && err == nil; i++ {
		err = op.sendWithin(ctx, noLimit, leader, func(ctx context.Context, client *etcdpool.EtcdClient) error {
			// A physical compaction returns when the pages are free.
			_, err := client.Compact(hint.Lengthy.On(clientv3.WithRequireLeader(ctx)), revision, clientv3.WithCompactPhysical())
			if err == nil {
				compacted, many = revision, !few
			} else if errors.Is(err, rpctypes.ErrCompacted) {
				return nil
			}
			return err
		}, op.explain)
	}
	return compacted, many, err
}

// alarmText matches an alarm among the errors of a status. The alarm is in protobuf's
// text format, in which the spacing varies and a member ID of 0 is left out.
var alarmText = regexp.MustCompile(`^\s*(?:memberID:\s*(\d+)\s+)?alarm:\s*(\w{1,64})\s*$`)

// alarmsIn returns the alarms that a member knows of. unread is set if the
// status has an error that is neither an alarm nor "no leader". Unlike a request
// to list the alarms, a status needs no quorum, and writes nothing to the log.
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
	// An unknown type would be sent as NONE. If the member ID were 0 too, clientv3 would disarm every alarm.
	if pb.AlarmType_value[string(alarm.Type)] == int32(pb.AlarmType_NONE) {
		return fmt.Errorf("cluster %s: cannot disarm an alarm of the unknown type %q: pass one of a report's Alarms", key, alarm.Type)
	}
	op := &operation{admin: a, key: key, what: fmt.Sprintf("disarm the %s alarm of etcd member %x", alarm.Type, alarm.MemberID)}
	return op.run(ctx, func(r Report) error { return op.disarm(ctx, r, alarm) })
}

func (op *operation) disarm(ctx context.Context, r Report, alarm Alarm) error {
	via := slices.IndexFunc(r.Members, func(m Member) bool { return !m.Learner && (m.Health == Healthy || m.Answered && m.ID == r.Leader) })
	if via < 0 { // With a CORRUPT alarm no voter may be Healthy, so take any voter that names the leader.
		via = slices.IndexFunc(r.Members, func(m Member) bool { return !m.Learner && m.Leader == r.Leader })
	}
	if via < 0 {
		return op.again(errLeaderMoving)
	}
	// Sent even if the report lacks the alarm, which may have been raised since.
	return op.send(ctx, &r.Members[via], func(ctx context.Context, client *etcdpool.EtcdClient) error {
		_, err := client.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: alarm.MemberID, Alarm: pb.AlarmType(pb.AlarmType_value[string(alarm.Type)])})
		return err
	})
}
