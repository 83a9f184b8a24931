package capi

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg/etcd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/kcpadapter"
)

// This file has the two methods that patches/wire.patch gives to KubeadmControlPlane.

// EtcdClient is the function [EtcdClient] on this cache's pool. In addition, if a read fails or no member has a leader,
// each source from [ClusterCache.GetClusterSource] reports the cluster 5 s later. KubeadmControlPlane puts such a
// failure into its conditions and asks for no requeue, and etcd can recover with no change to anything that it watches.
func (c *ClusterCache) EtcdClient(ctx context.Context, cluster client.ObjectKey, nodes []string) (*etcd.Client, error) {
	return etcdOf{cluster: cluster, pool: c.pool, admin: c.admin, recheck: func() { c.recheck(cluster) }}.client(ctx, nodes)
}

// EtcdMemberConditions inspects a cluster's etcd, and returns the EtcdMemberHealthy condition of the member on each of
// nodes. KubeadmControlPlane's own check looks only at the member list and the alarms, which do not show that a member
// has died or stalled.
//
// If a condition is not true, or etcd has a member on none of nodes, the cluster is reported again, as after a failure
// of [ClusterCache.EtcdClient].
func (c *ClusterCache) EtcdMemberConditions(ctx context.Context, cluster client.ObjectKey, nodes []string) map[string]metav1.Condition {
	in := kcpadapter.ConditionInput{Grace: -1}
	for _, node := range nodes {
		in.Expected = append(in.Expected, kcpadapter.ExpectedMember{Name: node, Node: node})
	}
	in.Report, in.Err = c.admin.Inspect(ctx, cluster)
	conditions, _ := kcpadapter.EtcdConditions(in)
	if conditions.Cluster.Status != metav1.ConditionTrue {
		c.recheck(cluster)
	}
	return conditions.Members
}
