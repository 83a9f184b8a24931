package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// A pool without a manager, on the Secrets of a management cluster.
func ExampleNew() {
	management, err := client.New(config.GetConfigOrDie(), client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	pool, err := etcdpool.New(etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: management}})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	ctx, key := context.Background(), types.NamespacedName{Namespace: "fleet", Name: "edge-1"}
	remote, err := pool.Client(ctx, key)
	if err != nil {
		log.Fatal(err)
	}
	var nodes corev1.NodeList
	if err := remote.List(ctx, &nodes); err != nil {
		log.Fatal(err)
	}
	etcd, err := pool.Etcd(ctx, key)
	if err != nil {
		log.Fatal(err)
	}
	members, err := etcd.MemberList(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(nodes.Items), "nodes,", len(members.Members), "etcd members")
}

// noSecrets is a management cluster in which no cluster has been created yet.
var noSecrets = kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
	return nil, kubeconfig.ErrNotFound
})

func ExamplePool_LiveClient() {
	pool, err := etcdpool.New(etcdpool.Options{Credentials: noSecrets})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	_, err = pool.LiveClient(context.Background(), types.NamespacedName{Namespace: "fleet", Name: "edge-1"})
	if failure, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err); ok {
		fmt.Println(failure.Name, failure.Target, failure.Reason)
	}
	// Output: fleet/edge-1 APIServer CredentialsMissing
}

func ExamplePool_Subscribe() {
	pool, err := etcdpool.New(etcdpool.Options{Credentials: noSecrets})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	events := pool.Subscribe(context.Background(), 10*time.Millisecond)
	if err := pool.Connect(types.NamespacedName{Namespace: "fleet", Name: "edge-1"}); err != nil {
		log.Fatal(err)
	}
	for range 2 {
		event := <-events
		fmt.Println(event.Cluster, event.Type, event.DownFor)
	}
	// Output:
	// fleet/edge-1 Disconnected 0s
	// fleet/edge-1 StillDown 10ms
}
