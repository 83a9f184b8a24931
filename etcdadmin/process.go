package etcdadmin

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// This file tells whether a member has restarted. Its connection cannot show that: a tunnel may break while the member
// runs on, and a quick restart may fall between two dials, or into a time when no operator was running.
//
// etcd's API has no start time, but a member numbers its requests with a counter that shows it. As the package
// go.etcd.io/etcd/pkg/v3/idutil documents, the counter has 48 bits, and begins at the process's start in milliseconds,
// times 256. So a restart makes it leap by 256,000 for each second that the old process had run, which is far more than
// requests can add. A new lease's ID is that counter, below the last bits of the member's ID.

const (
	counterBits     = 48
	countsPerMilli  = 256
	memberBitsInIDs = 15
	// maxRequestRate is more requests than one member proposes in a second.
	maxRequestRate = 50_000
)

var errNoCounter = errors.New("the member's request counter cannot be read")

// process is a member's process, as seen at one time.
type process struct {
	Counter int64     `json:"counter"`
	At      time.Time `json:"at"`
	// Unseen is set if the member could not be asked. Counter is then what a process would have that started at At.
	Unseen bool `json:"unseen,omitempty"`
}

// anyProcessBefore stands for a process that could not be asked. It relies on the member's clock being near ours.
func anyProcessBefore(now time.Time) process {
	return process{Counter: now.UnixMilli() * countsPerMilli, At: now, Unseen: true}
}

// succeeds reports whether p is known to be a later process than old. It can miss that if old had run only briefly.
func (p process) succeeds(old process) bool {
	const spare = 64 - counterBits
	rise := (p.Counter - old.Counter) << spare >> spare // The counter wraps around.
	if old.Unseen {
		return rise > 0
	}
	// Only a new process can have a lower counter, if the member's clock was set back.
	elapsed := p.At.Sub(old.At).Abs() + 100*time.Millisecond
	return rise < 0 || float64(rise) > maxRequestRate*elapsed.Seconds()
}

// beganAfter reports whether p is known to have begun after a time at which old ran. Unlike succeeds, it works even if old
// had run only briefly. But it shows nothing if the member's clock is so far ahead that old would pass too.
func (p process) beganAfter(t time.Time, old process) bool {
	return p.succeeds(anyProcessBefore(t)) && !old.succeeds(anyProcessBefore(t))
}

// processOf reads a member's counter, from a lease that expires at once. The error is errNoCounter for a learner and
// during an alarm, since no lease is granted then.
func (op *operation) processOf(ctx context.Context, m *Member) (process, error) {
	if m.Learner {
		return process{}, errNoCounter
	}
	ctx, cancel := op.admin.withTimeout(ctx, op.admin.patience(m.Latency))
	defer cancel()
	client, err := op.admin.pool.EtcdMember(ctx, op.key, m.Node)
	if err != nil {
		return process{}, err
	}
	lease, err := client.Grant(ctx, 1)
	switch {
	case isAlarmed(err):
		return process{}, errNoCounter
	case err != nil:
		return process{}, fmt.Errorf("member %s granted no lease: %w", m.label(), err)
	case lease.GetMemberId() != m.ID:
		return process{}, fmt.Errorf("member %x answered in place of member %s", lease.GetMemberId(), m.label())
	case int64(lease.ID)>>counterBits != int64(m.ID%(1<<memberBitsInIDs)):
		return process{}, errNoCounter
	}
	return process{Counter: int64(lease.ID) % (1 << counterBits), At: time.Now()}, nil
}

func isAlarmed(err error) bool {
	return errors.Is(err, rpctypes.ErrNoSpace) || errors.Is(err, rpctypes.ErrCorrupt)
}
