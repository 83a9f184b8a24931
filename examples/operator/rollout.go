package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// pace is the time between passes while a rollout is under way.
const pace = time.Second

var errMoved = errors.New("the cluster has left this shard")

// roll takes one step towards the spec, and reports whether there was one to take.
func (r *reconciler) roll(ctx context.Context, cp *ControlPlane, report etcdadmin.Report) (rolling bool, err error) {
	switch {
	case cp.Spec.Replicas == 0:
		cp.Status.Rollout = ""
		return false, nil
	case r.providerFor == nil:
		cp.Status.Rollout = "spec.replicas needs an operator that runs with -machines"
		return false, nil
	case !report.Linearizable:
		cp.Status.Rollout = "Waiting for a quorum"
		return false, nil
	}
	key := client.ObjectKeyFromObject(cp)
	machines, err := r.providerFor(key).ListMachines(ctx)
	if err != nil {
		return false, err
	}
	next := plan(cp.Spec, machines, report)
	switch next.action {
	case "":
		cp.Status.Rollout = ""
		return false, nil
	case refuse:
		cp.Status.Rollout = fmt.Sprintf("Member %x works, and is on none of the listed machines", next.member)
		return false, nil
	case createMachine:
		// A name is never used twice, so a late RemoveNode cannot hit a successor.
		next.machine.Node = cp.Spec.Version + "-" + rand.String(5)
	}
	// The lock covers etcd, and not the machines. If another shard has acted between
	// the report and the list, they do not match, and the step could delete a voter's machine.
	if ours, err := r.shard.stillHas(ctx, r.live, key); !ours {
		return false, cmp.Or(err, errMoved)
	}
	err = r.take(ctx, key, next, report)
	ctrl.LoggerFrom(ctx).Info("Rollout", "action", next.action, "node", next.machine.Node, "done", err == nil)
	cp.Status.Rollout = next.String()
	return true, err
}

func (r *reconciler) take(ctx context.Context, key types.NamespacedName, s step, report etcdadmin.Report) error {
	provider, node := r.providerFor(key), s.machine.Node
	switch s.action {
	case createMachine:
		return provider.CreateMachine(ctx, node)
	case addLearner:
		_, err := r.admin.AddLearner(ctx, key, s.machine.PeerURL)
		return err
	case startMachine:
		initialCluster, err := report.InitialCluster(s.member, node)
		if err != nil {
			return err
		}
		return provider.StartMachine(ctx, node, initialCluster)
	case promote:
		return r.admin.Promote(ctx, key, s.member)
	case removeMember:
		return r.admin.Remove(ctx, key, s.member)
	case removeNode:
		return r.admin.RemoveNode(ctx, key, node)
	case deleteMachine:
		return provider.DeleteMachine(ctx, node)
	}
	return fmt.Errorf("there is no action %q", s.action)
}

func (s step) String() string {
	if s.action == removeMember {
		return fmt.Sprintf("%s member %x", s.action, s.member)
	}
	return fmt.Sprintf("%s %s", s.action, s.machine.Node)
}
