package main

import (
	"context"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

const (
	noEtcdDeclared = "--no-etcd or --profiles says so"
	noEtcdObserved = "its API server is healthy, and it has no etcd Secret, etcd pod or control-plane Node"
)

// showsNoEtcd reports whether a cluster shows that its etcd is someone else's, as
// a cloud's is. A question that is not answered is no evidence.
func (f *fleet) showsNoEtcd(ctx context.Context, key types.NamespacedName) bool {
	route, inPods := f.plan(key).profile.Route.(etcdpool.PortForward)
	if !inPods || f.management == nil {
		return false
	}
	layout, usual := f.loader(key).Layout, kubeconfig.ClusterAPILayout(key)
	secrets := []types.NamespacedName{usual.EtcdCA.Secret, usual.EtcdClientCert.Secret}
	for _, item := range []kubeconfig.Item{layout.EtcdCA, layout.EtcdCAKey, layout.EtcdClientCert, layout.EtcdClientKey} {
		if item.Secret.Name != "" && !slices.Contains(secrets, item.Secret) {
			return false // The user has said where its etcd's Secrets are.
		}
	}
	for _, secret := range secrets {
		if _, err := f.credentials.Read(ctx, kubeconfig.Request{Cluster: key, Secret: secret, Live: true}); !errors.Is(err, kubeconfig.ErrNotFound) {
			return false
		}
	}
	clientset, err := f.Clientset(ctx, key)
	if err != nil {
		return false
	}
	if _, err := askReadiness(ctx, clientset); err != nil {
		return false
	}
	for _, selector := range []string{route.Selector, "component=etcd", "app=etcd-proxy"} {
		pods, err := clientset.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil || len(pods.Items) > 0 {
			return false
		}
	}
	for _, role := range []string{"control-plane", "controlplane", "master", "etcd"} {
		nodes, err := clientset.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: "node-role.kubernetes.io/" + role})
		if err != nil || len(nodes.Items) > 0 {
			return false
		}
	}
	return true
}
