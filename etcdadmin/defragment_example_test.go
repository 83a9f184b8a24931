package etcdadmin_test

import (
	"context"
	"log"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

func ExampleAdmin_Defragment() {
	admin := etcdadmin.New(pool)

	done, err := admin.Defragment(context.Background(), types.NamespacedName{Namespace: "default", Name: "c1"})
	if err != nil {
		log.Fatal(err) // A reconciler would requeue, as it would while members remain.
	}
	if done.Member != nil {
		log.Printf("defragmented %s; %d to go", done.Member.Name, done.Remaining)
	}
}
