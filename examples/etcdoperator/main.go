// Command etcdoperator keeps three etcd members in pods for each ConfigMap that asks for them. See README.md.
package main

import (
	"context"
	"flag"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func main() {
	namespace := flag.String("namespace", "default", "where the ConfigMaps and their members are")
	flag.Parse()
	ctrl.SetLogger(klog.Background())
	// A pod is named <cluster>-<digit>, and the cluster's Service gives it this name in DNS.
	peerURL := func(pod string) string {
		return "http://" + pod + "." + pod[:len(pod)-2] + "." + *namespace + ".svc:2380"
	}
	if err := run(ctrl.SetupSignalHandler(), ctrl.GetConfigOrDie(), ctrl.Options{}, *namespace, peerURL); err != nil {
		klog.Exit(err)
	}
}

func run(ctx context.Context, config *rest.Config, options ctrl.Options, namespace string, peerURL func(pod string) string) error {
	options.Cache.DefaultNamespaces = map[string]cache.Config{namespace: {}}
	// The reconciler reads past the cache, since it deletes claims on the strength of what it reads.
	options.NewClient = func(config *rest.Config, _ client.Options) (client.Client, error) {
		return client.New(config, client.Options{})
	}
	options.LeaderElection, options.LeaderElectionNamespace, options.LeaderElectionID = true, namespace, "etcdoperator"
	mgr, err := ctrl.NewManager(config, options)
	if err != nil {
		return err
	}
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{
		Pool: etcdpool.Options{ProfileFor: profileFor(config)}, Owner: &corev1.ConfigMap{}, Filter: isCluster, Namespaces: []string{namespace},
	})
	if err != nil {
		return err
	}
	r := &reconciler{client: mgr.GetClient(), pool: pool, admin: etcdadmin.New(pool), peerURL: peerURL}
	if err := ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).Owns(&corev1.Pod{}).Complete(kcpadapter.Wrap(r)); err != nil {
		return err
	}
	return mgr.Start(ctx)
}

// profileFor reaches a cluster's pods through the operator's own API server, and logs in with the cluster's Secret.
func profileFor(config *rest.Config) func(context.Context, client.ObjectKey) (etcdpool.Profile, error) {
	return func(_ context.Context, key client.ObjectKey) (etcdpool.Profile, error) {
		login := kubeconfig.Layout{EtcdUser: kubeconfig.Item{Secret: key, Key: "username"}, EtcdPassword: kubeconfig.Item{Secret: key, Key: "password"}}
		return etcdpool.Profile{
			RESTConfig: config,
			Route:      etcdpool.PortForward{Namespace: key.Namespace, Selector: clusterLabel + "=" + key.Name, ByPod: true},
			Policy:     kubeconfig.Policy{AllowInsecureEtcd: true},
			Layout:     func(client.ObjectKey) kubeconfig.Layout { return login },
		}, nil
	}
}
