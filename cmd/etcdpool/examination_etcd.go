package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func (e *examination) etcdSteps() []step {
	steps := []step{{"quorum", e.quorum}, {"members", e.members}}
	if e.compare {
		steps = append(steps, step{"data", e.data})
	}
	return steps
}

func (e *examination) pods(ctx context.Context) []finding {
	var err error
	e.nodes, err = e.EtcdNodes(ctx, e.key)
	if err == nil && len(e.nodes) == 0 {
		err = errors.New("no pod in kube-system matches the selector")
	}
	if err != nil {
		return blocked(err, "Check --distribution and --etcd-selector. An external or hosted etcd has no pods there: give its addresses, or describe it in --profiles.")
	}
	return fine("on " + strings.Join(e.nodes, ", "))
}

func (e *examination) dialMembers(ctx context.Context) {
	e.memberErr = make([]error, len(e.nodes))
	var wg sync.WaitGroup
	for i, node := range e.nodes {
		wg.Go(func() { _, e.memberErr[i] = e.EtcdMember(ctx, e.key, node) })
	}
	wg.Wait()
}

// faults returns a finding for each node whose dial failed with an error of the calling step. The function
// belongs picks those errors. These findings make the cluster unhealthy, or unreachable if no member works.
func (e *examination) faults(belongs func(error) bool) (found []finding) {
	for i, err := range e.memberErr {
		if err == nil || !belongs(err) {
			continue
		}
		fault := unhealthy(causeText(err), memberRemedy(err, e.plan(e.key)))[0]
		e.reported = append(e.reported, e.nodes[i])
		if !slices.Contains(e.memberErr, nil) {
			fault.code, fault.final = exitUnreachable, len(e.reported) == len(e.nodes)
		}
		found = append(found, fault)
	}
	return found
}

func (e *examination) tunnels(ctx context.Context) []finding {
	e.dialMembers(ctx)
	if found := e.faults(func(err error) bool { return !reachedEtcd(err) }); found != nil {
		return found
	}
	return fine("to every member")
}

func (e *examination) etcdTLS(context.Context) []finding {
	if found := e.faults(reachedEtcd); found != nil {
		return found
	}
	if e.plan(e.key).noCertificate {
		return fine("every member that was reached is trusted, and asks for no client certificate")
	}
	return fine("every member that was reached is trusted, and accepts the client certificate")
}

// connections dials the members directly, and reports a fault only if none answers. Whether a silent address matters
// depends on etcd's member list, which the later steps read.
func (e *examination) connections(ctx context.Context) []finding {
	var err error
	e.nodes, err = e.EtcdNodes(ctx, e.key)
	if err == nil && len(e.nodes) == 0 {
		err = errors.New("found no etcd " + e.plan(e.key).route)
	}
	if err != nil {
		return blocked(err, "Check the endpoints or, for a hosted etcd, its namespace and selector, and that you may list pods there.")
	}
	e.dialMembers(ctx)
	var answering []string
	for i, node := range e.nodes {
		if e.memberErr[i] == nil {
			answering = append(answering, node)
		}
	}
	if answering == nil {
		found := e.faults(func(error) bool { return true })
		if e.management == nil && len(found) == 1 && accessRemedy(e.memberErr[0], e.plan(e.key)) == "" {
			found[0].Remedy += " Other members may answer: pass their addresses with --endpoints."
		}
		return found
	}
	return fine("etcd answers at " + strings.Join(answering, ", "))
}

func (e *examination) quorum(ctx context.Context) []finding {
	report, err := e.admin.Inspect(ctx, e.key)
	if err = asUnauthorized(err); err != nil {
		found := blocked(err, cmp.Or(accessRemedy(err, e.plan(e.key)), "etcd accepts connections and lists no members: read its logs."))
		if !errors.Is(err, remoteerr.ErrConnection) {
			found[0].code = exitUnhealthy
		}
		return found
	}
	e.report = &report
	return []finding{judgeQuorum(report)}
}

func (e *examination) members(context.Context) []finding {
	return judgeMembers(*e.report, e.plan(e.key), e.reported)
}

func (e *examination) data(ctx context.Context) []finding {
	verification, err := e.admin.Verify(ctx, e.key)
	names := func(members []etcdadmin.Member) string {
		var all []string
		for _, m := range members {
			all = append(all, memberName(m))
		}
		return strings.Join(all, ", ")
	}
	switch {
	case err != nil:
		// The user asked for the comparison, so a failure to compare must not count as healthy.
		return unhealthy("not compared: "+causeText(err),
			cmp.Or(accessRemedy(err, e.plan(e.key)), "The data can be compared once every voter answers and has caught up: try again then."))
	case len(verification.Odd) > 0:
		return unhealthy("these members differ from the majority: "+names(verification.Odd),
			"Save a snapshot with --member "+soundVoter(*e.report, verification)+". Then remove the members that differ, and add new ones.")
	case !verification.Consistent:
		return unhealthy("the members differ, and no majority was seen to agree", "Save a snapshot of each member with --member, and restore the cluster from the right one, or from a backup.")
	}
	detail := fmt.Sprintf("the voters hold the same data at revision %d", verification.Revision)
	if len(verification.Unchecked) > 0 {
		detail += "; etcd does not let learners be compared: " + names(verification.Unchecked)
	}
	return fine(detail)
}

// soundVoter returns the ID of a voter in the majority. Unlike a name, an ID is safe to paste into a shell.
func soundVoter(report etcdadmin.Report, verification etcdadmin.Verification) string {
	for _, m := range report.Members {
		if !m.Learner && !slices.ContainsFunc(verification.Odd, func(odd etcdadmin.Member) bool { return odd.ID == m.ID }) {
			return hex(m.ID)
		}
	}
	return "ID"
}
