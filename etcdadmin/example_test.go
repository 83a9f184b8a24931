package etcdadmin_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
)

var pool *etcdpool.Pool // from etcdpool.New

func ExampleAdmin_Inspect() {
	admin := etcdadmin.New(pool) // Keep it for as long as the pool.

	report, err := admin.Inspect(context.Background(), types.NamespacedName{Namespace: "default", Name: "c1"})
	if err != nil {
		log.Fatal(err) // There is no member list. A reconciler would requeue.
	}
	for _, m := range report.Members {
		if m.Health != etcdadmin.Healthy {
			fmt.Printf("%s on %s is %v: %v\n", m.Name, m.Node, m.Health, m.Cause)
		}
	}
	fmt.Println("can lose", report.FaultTolerance, "more voters")
}

// Code that acts on a report can be tested without a cluster.
func ExampleReport() {
	report := etcdadmin.Report{Quorum: true, Leader: 1, Members: []etcdadmin.Member{
		{ID: 1, Node: "cp-1", Health: etcdadmin.Healthy},
		{ID: 2, Node: "cp-2", Health: etcdadmin.Healthy},
		{ID: 3, Node: "cp-3"},
	}}
	for _, m := range report.Members {
		fmt.Println(m.Node, m.Health)
	}
	// Output:
	// cp-1 Healthy
	// cp-2 Healthy
	// cp-3 Unknown
}
