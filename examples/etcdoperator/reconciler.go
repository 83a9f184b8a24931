package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

// reconciler remembers nothing. Each pass reads the objects and etcd afresh, and takes the next step.
type reconciler struct {
	client  client.Client
	pool    *etcdpool.Pool
	admin   *etcdadmin.Admin
	peerURL func(pod string) string
}

// cluster is one cluster's objects, as one pass has read them. A claim or a pod that does not exist has no UID.
type cluster struct {
	*reconciler
	key    client.ObjectKey
	config corev1.ConfigMap
	names  []string
	claims map[string]*corev1.PersistentVolumeClaim
	pods   map[string]*corev1.Pod
}

func (r *reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	c := &cluster{reconciler: r, key: req.NamespacedName, names: []string{req.Name + "-0", req.Name + "-1", req.Name + "-2"}}
	if err := r.client.Get(ctx, c.key, &c.config); err != nil || !isCluster(&c.config) {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	return ctrl.Result{RequeueAfter: time.Second}, c.step(ctx)
}

// runPods reads the claims and the pods, and gives each claim a pod. It needs no etcd, so it also ends an outage.
func (c *cluster) runPods(ctx context.Context) error {
	c.claims, c.pods = map[string]*corev1.PersistentVolumeClaim{}, map[string]*corev1.Pod{}
	for _, name := range c.names {
		key, claim, pod := client.ObjectKey{Namespace: c.key.Namespace, Name: name}, &corev1.PersistentVolumeClaim{}, &corev1.Pod{}
		err := cmp.Or(client.IgnoreNotFound(c.client.Get(ctx, key, claim)), client.IgnoreNotFound(c.client.Get(ctx, key, pod)))
		switch {
		case err != nil:
		case claim.UID != "" && claim.Labels[clusterLabel] != c.key.Name, pod.UID != "" && pod.Labels[clusterLabel] != c.key.Name:
			err = fmt.Errorf("the name %s is taken by a claim or a pod that is not this cluster's", name)
		case pod.Status.Phase == corev1.PodFailed, pod.Status.Phase == corev1.PodSucceeded: // It has been evicted.
			err = c.remove(ctx, pod)
		case pod.UID == "" && claim.UID != "" && claim.DeletionTimestamp == nil:
			pod = c.newPod(claim)
			err = c.client.Create(ctx, pod)
		}
		if c.claims[name], c.pods[name] = claim, pod; err != nil {
			return err
		}
	}
	return nil
}

// step takes the first that is due of founding, accepting a restore, clearing away, growing and restarting.
func (c *cluster) step(ctx context.Context) error {
	if err := c.runPods(ctx); err != nil {
		return err
	}
	known := c.config.Data["clusterID"]
	if known == "" && !slices.ContainsFunc(c.names, func(name string) bool { return c.claims[name].UID != "" }) {
		return c.found(ctx)
	}
	report, err := c.admin.Inspect(ctx, c.key)
	answering := strconv.FormatUint(report.ClusterID, 16)
	switch replaced := func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.ClusterReplaced }; {
	case err != nil:
		return err
	case known == "":
		return c.secure(ctx, answering)
	case known != answering: // Claims are deleted below, so only an administrator may say which etcd is the right one.
		return &etcdadmin.UnsafeError{Name: c.key.String(), Change: "go on", Reason: "another etcd answers: if you restored it, set clusterID to " + answering}
	case slices.ContainsFunc(report.Disagreements, replaced):
		return c.pool.AcceptEtcd(c.key, report.ClusterID)
	}
	members := map[string]etcdadmin.Member{}
	for _, name := range c.names {
		if i := slices.IndexFunc(report.Members, func(m etcdadmin.Member) bool { return slices.Contains(m.PeerURLs, c.peerURL(name)) }); i >= 0 {
			members[name] = report.Members[i]
		} else if report.Linearizable && c.claims[name].UID+c.pods[name].UID != "" { // A removal or a restore has left them behind.
			return cmp.Or(c.remove(ctx, c.claims[name]), c.remove(ctx, c.pods[name]))
		}
	}
	var due []uint64
	for _, name := range c.names {
		switch m, hasClaim := members[name], c.claims[name].UID != "" && c.claims[name].DeletionTimestamp == nil; {
		case m.ID == 0:
			_, err := c.admin.AddLearner(ctx, c.key, c.peerURL(name))
			return err
		case !hasClaim && m.Name != "": // Its data is gone or going, so it must join anew.
			return c.admin.Remove(ctx, c.key, m.ID)
		case !hasClaim:
			initialCluster, err := report.InitialCluster(m.ID, name)
			if err != nil {
				return err
			}
			return c.client.Create(ctx, c.newClaim(name, initialCluster))
		case m.Learner:
			return c.admin.Promote(ctx, c.key, m.ID)
		case c.pods[name].Annotations["revision"] != c.newPod(c.claims[name]).Annotations["revision"]:
			due = append(due, m.ID)
		}
	}
	id, verdict := report.NextToStop(due...)
	if i := slices.IndexFunc(c.names, func(name string) bool { return members[name].ID == id }); verdict.Allowed {
		return c.admin.Restart(ctx, c.key, id, func(ctx context.Context) error { return c.replacePod(ctx, c.names[i]) })
	} else if len(due) > 0 {
		return &etcdadmin.UnsafeError{Name: c.key.String(), Change: "restart a member", Reason: verdict.Reason}
	}
	return nil
}

// secure turns authentication on, and then records the cluster's ID, which ends the founding.
func (c *cluster) secure(ctx context.Context, clusterID string) error {
	var secret corev1.Secret
	etcd, err := c.pool.Etcd(ctx, c.key)
	if err = cmp.Or(err, c.client.Get(ctx, c.key, &secret)); err != nil {
		return err
	}
	if _, err := etcd.UserAdd(ctx, "root", string(secret.Data["password"])); err != nil && !errors.Is(err, rpctypes.ErrUserAlreadyExist) {
		return err
	}
	if _, err := etcd.UserGrantRole(ctx, "root", "root"); err != nil {
		return err
	}
	if _, err := etcd.AuthEnable(ctx); err != nil {
		return err
	}
	c.config.Data["clusterID"] = clusterID
	return c.client.Update(ctx, &c.config)
}
