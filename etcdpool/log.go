package etcdpool

import (
	"k8s.io/klog/v2"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// logChanges writes one line for each change of state.
func (r *run) logChanges(before, now Status) {
	key := r.cluster.key
	log := r.options.Logger.WithValues("Cluster", klog.KRef(key.Namespace, key.Name))
	if now.State != before.State {
		switch now.State {
		case StateConnected:
			log.Info("Connected to the cluster")
		case StateDegraded:
			log.Info("New connections to the cluster fail, though the held one works", describe(now.Err)...)
		case StateDown:
			log.Info("Cannot reach the cluster", describe(now.Err)...)
		case StateNotReady:
			log.V(1).Info("Not connecting to the cluster", describe(now.Err)...)
		default:
		}
	}
	if now.RefreshErr != nil && reason(now.RefreshErr) != reason(before.RefreshErr) {
		log.Info("Keeping the credentials in use, since the newest cannot be used", describe(now.RefreshErr)...)
	}
	if now.EtcdErr != nil && reason(now.EtcdErr) != reason(before.EtcdErr) && now.State.Up() && reason(now.EtcdErr) != remoteerr.NotManaged {
		log.Info("Cannot reach etcd", describe(now.EtcdErr)...)
	}

	for _, member := range now.Members {
		was := before.member(member.Node)
		if member.State == was.State || member.State == StateConnecting {
			continue
		}
		// What only follows from a line above is a detail.
		memberLog := log.WithValues("Node", klog.KRef("", member.Node))
		if !ownFault(member.Err) && !ownFault(was.Err) || now.EtcdErr != nil {
			memberLog = memberLog.V(1)
		}
		switch member.State {
		case StateConnected:
			memberLog.Info("Connected to the etcd member")
		case StateDegraded:
			memberLog.Info("New connections to the etcd member fail, though the held one works", describe(member.Err)...)
		default:
			memberLog.Info("Cannot reach the etcd member", describe(member.Err)...)
		}
	}
}

func ownFault(err error) bool {
	failure, ok := remoteerr.Find(err)
	return ok && failure.Target == remoteerr.Etcd
}

func reason(err error) remoteerr.Reason {
	if failure, ok := remoteerr.Find(err); ok {
		return failure.Reason
	}
	return ""
}

func describe(err error) []any { return []any{"reason", reason(err), "err", err} }
