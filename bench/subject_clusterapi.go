package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	bootstrapv1 "sigs.k8s.io/cluster-api/api/bootstrap/kubeadm/v1beta2"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	kcp "sigs.k8s.io/cluster-api/controlplane/kubeadm/pkg"
	"sigs.k8s.io/cluster-api/controlplane/kubeadm/setup"
	"sigs.k8s.io/cluster-api/util/cache"
	"sigs.k8s.io/cluster-api/util/collections"
	"sigs.k8s.io/cluster-api/util/conditions"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
)

const memberHealthy = controlplanev1.KubeadmControlPlaneMachineEtcdMemberHealthyCondition

// clusterAPI is Cluster API's own code, with KubeadmControlPlane's defaults.
type clusterAPI struct {
	rig        *rig
	management *kcp.Management
	stop       func()
}

func newClusterAPI(ctx context.Context, r *rig) (*clusterAPI, error) {
	mgr, err := r.newManager()
	if err != nil {
		return nil, err
	}
	secrets, err := setup.CreateSecretCachingClient(mgr)
	if err != nil {
		return nil, err
	}
	clusters, err := clustercache.SetupWithManager(ctx, mgr, clustercache.Options{
		SecretClient: secrets,
		Cache:        setup.ClusterCacheCacheOptions(),
		Client:       setup.ClusterCacheClientOptions("bench", 20, 30),
	}, controller.Options{MaxConcurrentReconciles: 100})
	if err != nil {
		return nil, err
	}
	return &clusterAPI{rig: r, stop: runManager(ctx, mgr), management: &kcp.Management{
		Client:              mgr.GetClient(),
		SecretCachingClient: secrets,
		ClusterCache:        clusters,
		EtcdDialTimeout:     10 * time.Second,
		EtcdCallTimeout:     15 * time.Second,
		EtcdLogger:          zap.NewNop(),
		ClientCertCache:     cache.New[kcp.ClientCertEntry](ctx, 24*time.Hour),
	}}, nil
}

func clusterObject(key types.NamespacedName) *clusterv1.Cluster {
	cluster := &clusterv1.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}
	cluster.Status.Initialization.InfrastructureProvisioned = ptr.To(true)
	return cluster
}

func (c *clusterAPI) add(ctx context.Context, key types.NamespacedName) error {
	// Connecting before its cache has the Secret would cost a 30 s back-off.
	if err := await(ctx, "the Secret cache", func() error {
		secret := kubeconfigSecret(key, Endpoint{})
		return c.management.SecretCachingClient.Get(ctx, client.ObjectKeyFromObject(secret), secret)
	}); err != nil {
		return err
	}
	if err := c.rig.management.Create(ctx, clusterObject(key)); err != nil {
		return err
	}
	return await(ctx, "the ClusterCache to connect", func() error {
		_, err := c.client(ctx, key)
		return err
	})
}

func (c *clusterAPI) pass(ctx context.Context, key types.NamespacedName) error {
	return c.passFrom(ctx, key, "")
}

// passFrom has the first node, if one is named, asked before the others.
func (c *clusterAPI) passFrom(ctx context.Context, key types.NamespacedName, first string) error {
	plane := &kcp.ControlPlane{KCP: &controlplanev1.KubeadmControlPlane{}, Cluster: clusterObject(key), Machines: collections.New()}
	for _, node := range c.rig.Nodes {
		machine := &clusterv1.Machine{ObjectMeta: metav1.ObjectMeta{Name: node}}
		machine.Status.NodeRef.Name = node
		if node == first {
			machine.Status.Conditions = []metav1.Condition{{Type: memberHealthy, Status: metav1.ConditionTrue}}
		}
		plane.Machines.Insert(machine)
		plane.Nodes = append(plane.Nodes, &kcp.Node{ObjectMeta: kcp.ObjectMeta{Name: node}})
	}
	workload, err := c.management.GetWorkloadCluster(ctx, plane.Cluster, bootstrapv1.EncryptionAlgorithmRSA2048)
	if err != nil {
		return err
	}
	workload.UpdateEtcdConditions(ctx, plane)
	for _, machine := range plane.Machines {
		if !conditions.IsTrue(machine, memberHealthy) {
			return fmt.Errorf("cluster %s: member %s is not healthy: %s", key, machine.Name, conditions.GetMessage(machine, memberHealthy))
		}
	}
	if len(plane.EtcdMembers) != members {
		return fmt.Errorf("cluster %s has %d members, not %d", key, len(plane.EtcdMembers), members)
	}
	return nil
}

func (c *clusterAPI) remove(ctx context.Context, key types.NamespacedName) error {
	if err := c.rig.management.Delete(ctx, clusterObject(key)); err != nil {
		return err
	}
	return await(ctx, "the ClusterCache to disconnect", func() error {
		if _, err := c.client(ctx, key); errors.Is(err, clustercache.ErrClusterNotConnected) {
			return nil
		}
		return errors.New("it is still connected")
	})
}

func (c *clusterAPI) close() { c.stop() }

func (c *clusterAPI) client(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	return c.management.ClusterCache.GetClient(ctx, key)
}

func (c *clusterAPI) liveClient(ctx context.Context, key types.NamespacedName) (client.Client, error) {
	return c.management.ClusterCache.GetUncachedClient(ctx, key)
}

func (c *clusterAPI) restConfig(ctx context.Context, key types.NamespacedName) (*rest.Config, error) {
	return c.management.ClusterCache.GetRESTConfig(ctx, key)
}
