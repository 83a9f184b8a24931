//go:build e2e

package e2e

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// explainsALostQuorum starts new pools at two moments. At the first the balancer
// still passes connections to API servers that have no storage. By the second it
// has no server left, and the kubelets have begun to restart them.
func explainsALostQuorum(t *testing.T, c *cluster) {
	survivor := c.nodes[2]
	lost := crashEtcd(t, c.nodes[0], c.nodes[1])

	for _, delay := range []time.Duration{3 * time.Second, 2 * time.Minute} {
		t.Run("After"+delay.String(), func(t *testing.T) {
			time.Sleep(time.Until(lost.Add(delay)))
			servers, err := balancedServers()
			must(t, "ask the balancer", err)
			t.Logf("%v after the loss the balancer has %s as %s", since(lost), survivor.name, servers[survivor.name].state)

			// The pools must start at the same moment, whatever -parallel is.
			var pools sync.WaitGroup
			run := func(name string, profile etcdpool.Profile, test func(*testing.T, *operator)) {
				pools.Go(func() {
					t.Run(name, func(t *testing.T) { test(t, newOperator(t, c, profile)) })
				})
			}
			run("InspectGivesTheCause", etcdpool.Kubeadm(), func(t *testing.T, o *operator) {
				failsWithTheCause(t, func(ctx context.Context) error {
					_, err := o.admin.Inspect(ctx, key)
					return err
				})
			})
			run("LiveCallGivesTheCause", etcdpool.Kubeadm(), func(t *testing.T, o *operator) {
				failsWithTheCause(t, o.callLive)
			})
			run("FallbackSavesASnapshot", withFallback(c), func(t *testing.T, o *operator) {
				rescuesTheData(t, o, survivor)
			})
			pools.Go(func() {
				t.Run("CommandExplainsAndSaves", func(t *testing.T) { commandExplainsAndSaves(t, survivor) })
			})
			pools.Wait()
		})
	}
}

func failsWithTheCause(t *testing.T, call func(context.Context) error) {
	began := time.Now()
	err := call(bounded(t))
	t.Logf("the first call returned after %v: %v", since(began), err)

	failure, ok := remoteerr.Find(err)
	if !ok {
		t.Fatal("that is not a connection error")
	}
	namesStorage := failure.Reason == remoteerr.StorageUnavailable
	namesBalancer := failure.Reason == remoteerr.Unreachable && strings.Contains(err.Error(), "no ready server")
	if !namesStorage && !namesBalancer {
		t.Error("the error names neither the API server's storage nor a balancer with no ready server")
	}
}

func rescuesTheData(t *testing.T, o *operator, survivor *node) {
	began := time.Now()
	report, err := o.admin.Inspect(bounded(t), key)
	must(t, "inspect", err)
	t.Logf("the first inspection took %v", since(began))
	for _, m := range report.Members {
		t.Logf("%s is %v: %v", m.Name, m.Health, m.Cause)
	}
	if report.Quorum || len(report.Members) != 3 || !memberNamed(report, survivor.name).Answered {
		t.Errorf("want no quorum, three members and an answer from %s: %+v", survivor.name, report)
	}

	result := o.saveSnapshot(t)
	if result.Linearizable || result.Member.Name != survivor.name {
		t.Errorf("want a snapshot from %s that is not linearizable: %+v", survivor.name, result)
	}
}
