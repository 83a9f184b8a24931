package etcdadmin_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

func ExampleReport_MayRemove() {
	report := etcdadmin.Report{Quorum: true, Linearizable: true, Leader: 1, Members: []etcdadmin.Member{
		{ID: 1, Health: etcdadmin.Healthy},
		{ID: 2, Health: etcdadmin.Healthy},
		{ID: 3, Health: etcdadmin.Unknown},
	}}
	fmt.Println(report.MayRemove(3).Allowed)
	fmt.Println(report.MayRemove(2).Reason)
	fmt.Println(report.MayRemove(2, etcdadmin.WithAssumedHealthy(3)).Reason)
	// Output:
	// true
	// 1 of 2 voters would be known to be healthy, and a quorum takes 2: repair or remove the others first
	// 2 of 2 voters would be healthy, and a quorum takes 2
}

func ExampleReport_MayAdd() {
	report := etcdadmin.Report{Quorum: true, Leader: 1, Members: []etcdadmin.Member{{ID: 1, Health: etcdadmin.Healthy}}}
	verdict := report.MayAdd()
	fmt.Println(verdict.Allowed, verdict.Reason)
	// Output: true the only voter is healthy
}

func ExampleReport_NextLeader() {
	report := etcdadmin.Report{Quorum: true, Leader: 1, Members: []etcdadmin.Member{
		{ID: 1, Health: etcdadmin.Healthy},
		{ID: 2, Health: etcdadmin.Healthy},
		{ID: 3, Health: etcdadmin.Healthy},
		{ID: 4, Health: etcdadmin.Healthy, Learner: true},
	}}
	_, verdict := report.NextLeader(1, etcdadmin.WithPreferredSuccessors(4, 3))
	fmt.Println(verdict.Reason)
	// Output: member 3 is the first preferred successor that is a healthy voter
}

func ExampleAdmin_Remove() {
	admin := etcdadmin.New(pool)
	const id = 0x8e9e05c52164694d // from a report

	err := admin.Remove(context.Background(), types.NamespacedName{Namespace: "default", Name: "c1"}, id)
	var unsafe *etcdadmin.UnsafeError
	switch {
	case err == nil:
		fmt.Println("the machine can be deleted")
	case errors.As(err, &unsafe):
		fmt.Println("keeping the member:", unsafe.Reason)
	default:
		fmt.Println("trying again later:", err)
	}
}

// A reconciler can run all of this on every pass.
func ExampleAdmin_AddLearner() {
	admin := etcdadmin.New(pool)
	ctx, cluster := context.Background(), types.NamespacedName{Namespace: "default", Name: "c1"}

	id, err := admin.AddLearner(ctx, cluster, "https://cp-4.example:2380")
	if err != nil {
		log.Fatal(err)
	}
	// Start etcd on the new machine here.
	var notYet *etcdadmin.NotYetError
	if err := admin.Promote(ctx, cluster, id); errors.As(err, &notYet) {
		fmt.Println("trying again later:", notYet.Err)
	} else if err != nil {
		log.Fatal(err)
	}
}
