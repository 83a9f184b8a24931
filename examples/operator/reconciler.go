package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// interval catches what raises no event, such as an alarm.
const interval = 30 * time.Second

type reconciler struct {
	client client.Client
	live   client.Reader
	pool   *etcdpool.Pool
	admin  *etcdadmin.Admin
	nodes  *kcpadapter.Watcher[*corev1.Node, ctrl.Request]
	settings
}

func (r *reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	cp := &ControlPlane{}
	if err := r.client.Get(ctx, req.NamespacedName, cp); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	before := cp.DeepCopy()
	report, err := r.observe(ctx, cp)
	if remoteerr.IsNotOurs(err) {
		return ctrl.Result{}, nil // If the cluster comes back, so does an event.
	}
	graceLeft := r.setConditions(cp, before.Status, report, err)
	rolling := false
	if err == nil {
		rolling, err = r.change(ctx, cp, report)
	}
	if errors.Is(err, errMoved) || remoteerr.IsNotOurs(err) {
		return ctrl.Result{}, nil // The status is no longer this replica's to write.
	}

	cp.Status.Unreachable = ""
	var down *remoteerr.RemoteClusterConnectionError
	if errors.As(err, &down) {
		cp.Status.Unreachable = string(down.Target) + "/" + string(down.Reason)
	}
	if !equality.Semantic.DeepEqual(before.Status, cp.Status) {
		// The lock keeps a stale read from moving DownSince.
		patch := client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{})
		err = errors.Join(err, r.client.Status().Patch(ctx, cp, patch))
	}
	if rolling {
		return ctrl.Result{RequeueAfter: pace}, err
	}
	if err != nil && graceLeft == 0 {
		return ctrl.Result{}, err // Wrap chooses the wait.
	}
	return ctrl.Result{RequeueAfter: min(interval, cmp.Or(graceLeft, interval))}, err
}

// observe lists the control-plane Nodes in the status, and inspects etcd.
func (r *reconciler) observe(ctx context.Context, cp *ControlPlane) (etcdadmin.Report, error) {
	key := client.ObjectKeyFromObject(cp)
	if _, err := r.nodes.Watch(key); err != nil {
		return etcdadmin.Report{}, err
	}
	remote, err := r.pool.Client(ctx, key)
	if err != nil {
		return etcdadmin.Report{}, err
	}
	var nodes corev1.NodeList
	if err := remote.List(ctx, &nodes, client.HasLabels{"node-role.kubernetes.io/control-plane"}); err != nil {
		return etcdadmin.Report{}, err
	}
	report, err := r.admin.Inspect(ctx, key)
	ids := map[string]string{}
	for _, m := range cp.Status.Members {
		ids[m.Node] = m.ID
	}
	for _, m := range report.Members {
		if m.ID != 0 {
			ids[m.Node] = strconv.FormatUint(m.ID, 16)
		}
	}
	cp.Status.Members = nil
	for _, node := range nodes.Items {
		cp.Status.Members = append(cp.Status.Members, Member{Node: node.Name, ID: ids[node.Name]})
	}
	slices.SortFunc(cp.Status.Members, func(a, b Member) int { return cmp.Compare(a.Node, b.Node) })
	return report, err
}

func (r *reconciler) setConditions(cp *ControlPlane, last Status, report etcdadmin.Report, err error) (graceLeft time.Duration) {
	in := kcpadapter.ConditionInput{
		Report: report, Err: err, Connection: r.pool.Status(client.ObjectKeyFromObject(cp)),
		Previous:   kcpadapter.Conditions{Members: map[string]metav1.Condition{}, DownSince: last.DownSince},
		Generation: cp.Generation, Grace: r.grace,
	}
	if c := meta.FindStatusCondition(last.Conditions, kcpadapter.ConditionEtcdClusterHealthy); c != nil {
		in.Previous.Cluster = *c
	}
	for _, m := range last.Members {
		in.Previous.Members[m.Node] = m.Condition
	}
	for _, m := range cp.Status.Members {
		deleting := slices.Contains(cp.Spec.RemoveMembers, m.ID)
		in.Expected = append(in.Expected, kcpadapter.ExpectedMember{Name: m.Node, Node: m.Node, Deleting: deleting, Generation: cp.Generation})
	}
	conditions, graceLeft := kcpadapter.EtcdConditions(in)
	meta.SetStatusCondition(&cp.Status.Conditions, conditions.Cluster)
	cp.Status.DownSince = conditions.DownSince
	for i, m := range cp.Status.Members {
		cp.Status.Members[i].Condition = conditions.Members[m.Node]
	}
	return graceLeft
}

// change makes at most one change, since the report is then out of date. Members
// that the user has asked to remove go before any that a rollout would choose.
func (r *reconciler) change(ctx context.Context, cp *ControlPlane, report etcdadmin.Report) (rolling bool, err error) {
	cp.Status.Removal = ""
	leaving := slices.DeleteFunc(slices.Clone(report.Members), func(m etcdadmin.Member) bool {
		return !slices.Contains(cp.Spec.RemoveMembers, strconv.FormatUint(m.ID, 16))
	})
	if len(leaving) > 0 {
		return false, r.removeOne(ctx, cp, leaving)
	}
	return r.roll(ctx, cp, report)
}

// removeOne removes the first member that can safely go. The pool's
// event for the loss of that member brings the next pass.
func (r *reconciler) removeOne(ctx context.Context, cp *ControlPlane, leaving []etcdadmin.Member) (err error) {
	for _, m := range leaving {
		var unsafe *etcdadmin.UnsafeError
		err = r.admin.Remove(ctx, client.ObjectKeyFromObject(cp), m.ID)
		if !errors.As(err, &unsafe) {
			return err
		}
		cp.Status.Removal = "It is unsafe to " + unsafe.Change + ": " + unsafe.Reason
	}
	return err
}
