package main

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var allNodes = []string{"cp-1", "cp-2", "cp-3"}

var steps = []struct {
	title string
	run   func(*demo, context.Context) error
}{
	{"A cluster appears, with its Secrets", (*demo).create},
	{"The etcd member on cp-2 stops", (*demo).stopMember},
	{"The cluster is cut off (and cp-2 comes back behind the outage)", (*demo).cutOff},
	{"The kubeconfig Secret gets a new endpoint", (*demo).move},
	{"The cluster is deleted", (*demo).delete},
}

func (d *demo) create(ctx context.Context) error {
	core := d.cluster.API.Client.CoreV1()
	for _, secret := range d.cluster.Secrets() {
		if _, err := core.Secrets(key.Namespace).Create(ctx, secret, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: key.Name}}
	if _, err := core.ConfigMaps(key.Namespace).Create(ctx, object, metav1.CreateOptions{}); err != nil {
		return err
	}
	p, err := d.awaitHealthy(ctx, allNodes...)
	if err != nil {
		return err
	}
	d.say("%v", p)

	before := d.cluster.Relay().Accepted()
	if p, err = d.awaitHealthy(ctx, allNodes...); err != nil {
		return err
	}
	d.say("the next inspection takes %s and %d new connections", p.duration(), d.cluster.Relay().Accepted()-before)
	return nil
}

func (d *demo) stopMember(ctx context.Context) error {
	d.cluster.Node(1).Member.Stop()
	d.say("it has shut down")
	p, err := d.awaitHealthy(ctx, "cp-1", "cp-3")
	if err != nil {
		return err
	}
	d.say("%v", p)
	return nil
}

func (d *demo) cutOff(ctx context.Context) error {
	d.cluster.Relay().Refuse()
	d.cluster.Relay().Cut()
	var failure *remoteerr.RemoteClusterConnectionError
	breakerOpen := func(p *pass) (found bool) {
		failure, found = remoteerr.Find(p.err)
		return found && failure.BreakerOpen
	}
	p, err := d.awaitPass(ctx, "the breaker to open", breakerOpen)
	if err != nil {
		return err
	}
	d.say("%s: %s, breaker open", failure.Target, failure.Reason)

	if err := d.cluster.Node(1).Member.Start(ctx); err != nil {
		return err
	}
	for before := d.passes.Load(); d.passes.Load() < before+10; {
		if p, err = d.awaitPass(ctx, "a requeue", breakerOpen); err != nil {
			return err
		}
	}
	if err := noReconcileErrors(); err != nil {
		return err
	}
	d.say("10 requeues, 0 reconcile errors; the last inspection failed in %s", p.duration())
	return nil
}

func (d *demo) move(ctx context.Context) error {
	relay, err := d.cluster.MoveEndpoint()
	if err != nil {
		return err
	}
	d.relays = append(d.relays, relay)
	if _, err := d.cluster.API.Client.CoreV1().Secrets(key.Namespace).Update(ctx, d.cluster.KubeconfigSecret(), metav1.UpdateOptions{}); err != nil {
		return err
	}
	if err := await(ctx, "the pool to follow", func() error {
		config, err := d.pool.RESTConfig(ctx, key)
		if err == nil && config.Host != relay.URL() {
			return fmt.Errorf("it still uses %s", config.Host)
		}
		return err
	}); err != nil {
		return err
	}
	d.say("the pool has moved from %s to %s", d.relays[0].Addr(), relay.Addr())
	p, err := d.awaitHealthy(ctx, allNodes...)
	if err != nil {
		return err
	}
	d.say("%v", p)
	return nil
}

func (d *demo) delete(ctx context.Context) error {
	sockets, goroutines := d.sockets(), d.goroutines.Count()
	if sockets == 0 || goroutines == 0 {
		return errors.New("the pool held nothing to release")
	}
	if err := d.cluster.API.Client.CoreV1().ConfigMaps(key.Namespace).Delete(ctx, key.Name, metav1.DeleteOptions{}); err != nil {
		return err
	}
	if err := await(ctx, "the pool to release the cluster", func() error {
		if state, open := d.pool.Status(key).State, d.sockets(); state != etcdpool.StateIdle || open > 0 {
			return fmt.Errorf("it is %s, with %d sockets", state, open)
		}
		return d.goroutines.Check()
	}); err != nil {
		return err
	}
	d.say("sockets %d -> %d, goroutines in the pool's code %d -> %d", sockets, d.sockets(), goroutines, d.goroutines.Count())
	return noReconcileErrors()
}
