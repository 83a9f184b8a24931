package kcpadapter_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/goetcdpool/go-etcdpool/kcpadapter"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func Example() {
	mgr, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{})
	if err != nil {
		log.Fatal(err)
	}
	// A ConfigMap stands in for the type that describes a cluster.
	pool, err := kcpadapter.NewPool(mgr, kcpadapter.Options{Owner: &corev1.ConfigMap{}})
	if err != nil {
		log.Fatal(err)
	}
	listMembers := reconcile.Func(func(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
		if err := mgr.GetClient().Get(ctx, req.NamespacedName, &corev1.ConfigMap{}); err != nil {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
		etcd, err := pool.Etcd(ctx, req.NamespacedName)
		if err != nil {
			return ctrl.Result{}, err
		}
		list, err := etcd.MemberList(ctx)
		if err != nil {
			return ctrl.Result{}, err
		}
		ctrl.LoggerFrom(ctx).Info("Listed etcd", "members", len(list.Members))
		return ctrl.Result{RequeueAfter: time.Minute}, nil
	})
	err = ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).
		WatchesRawSource(kcpadapter.Events(pool)).
		Complete(kcpadapter.Wrap(listMembers))
	if err != nil {
		log.Fatal(err)
	}
	if err := mgr.Start(ctrl.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}

func ExampleResult() {
	unreachable := remoteerr.New(remoteerr.APIServer, remoteerr.Refused, errors.New("connection refused"))

	result, err := kcpadapter.Result(reconcile.Result{}, unreachable)
	fmt.Println(result.RequeueAfter, err)

	result, err = kcpadapter.Result(reconcile.Result{RequeueAfter: time.Minute}, fmt.Errorf("listing nodes: %w", unreachable))
	fmt.Println(result.RequeueAfter, err)

	_, err = kcpadapter.Result(reconcile.Result{}, errors.Join(unreachable, errors.New("patching the status: conflict")))
	fmt.Println("still an error:", err != nil)
	// Output:
	// 5s <nil>
	// 1m0s <nil>
	// still an error: true
}
