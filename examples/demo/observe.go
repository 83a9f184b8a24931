package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// patience is how long a step waits for each thing that should happen.
const patience = time.Minute

// say prints a line, with the time since the step began.
func (d *demo) say(format string, args ...any) {
	fmt.Printf("  %5d ms  %s\n", time.Since(d.began).Milliseconds(), fmt.Sprintf(format, args...))
}

// await calls check until it returns nil.
func await(ctx context.Context, what string, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("gave up waiting for %s: %w", what, err)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// awaitPass returns a pass that begins after the call and is as wanted.
func (d *demo) awaitPass(ctx context.Context, what string, wanted func(*pass) bool) (p *pass, err error) {
	since := time.Now()
	err = await(ctx, what, func() error {
		p = d.latest.Load()
		if p == nil || p.began.Before(since) {
			return errors.New("the reconciler has not run")
		}
		if !wanted(p) {
			return fmt.Errorf("the reconciler saw: %v", p)
		}
		return nil
	})
	return p, err
}

// awaitHealthy returns a pass that finds these members Healthy and the rest Unhealthy.
func (d *demo) awaitHealthy(ctx context.Context, nodes ...string) (*pass, error) {
	return d.awaitPass(ctx, fmt.Sprintf("just %v to be healthy", nodes), func(p *pass) bool {
		return len(p.members) == len(allNodes) && !slices.ContainsFunc(p.members, func(m etcdadmin.Member) bool {
			if slices.Contains(nodes, m.Node) {
				return m.Health != etcdadmin.Healthy
			}
			return m.Health != etcdadmin.Unhealthy
		})
	})
}

func (p *pass) String() string {
	if p.err != nil {
		return p.err.Error()
	}
	var members []string
	for _, m := range p.members {
		text := fmt.Sprintf("%s %v", m.Node, m.Health)
		if failure, ok := remoteerr.Find(m.Cause); ok {
			text += fmt.Sprintf(" (%s)", failure.Reason)
		}
		members = append(members, text)
	}
	slices.Sort(members)
	return strings.Join(members, ", ")
}

func (p *pass) duration() string { return fmt.Sprintf("%.2f ms", p.took.Seconds()*1000) }

// noReconcileErrors checks controller-runtime's own count.
func noReconcileErrors() error {
	families, err := metrics.Registry.Gather()
	if err != nil {
		return err
	}
	for _, family := range families {
		if family.GetName() != "controller_runtime_reconcile_errors_total" {
			continue
		}
		if n := family.GetMetric()[0].GetCounter().GetValue(); n != 0 {
			return fmt.Errorf("the controller counted %v reconcile errors", n)
		}
		return nil
	}
	return errors.New("the controller has no count of reconcile errors")
}
