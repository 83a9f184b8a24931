package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/pods"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func (e *examination) etcdSteps() []step {
	steps := []step{
		{"quorum", e.quorum},
		{"members", func(context.Context) []finding { return judgeMembers(*e.report, e.console, e.reported) }},
		{"alarms", func(context.Context) []finding { return judgeAlarms(*e.report, e.console) }},
		{"membership", func(context.Context) []finding { return judgeMembership(*e.report, e.console, e.dialErrs) }},
		{"quota", func(context.Context) []finding { return judgeQuota(*e.report, e.console) }},
	}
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
		return blocked(err, advise("Check --distribution and --etcd-selector. An external or hosted etcd has no pods there: give its addresses, or describe it in --profiles.",
			e.console.kubectl()+" --namespace=kube-system get pods --show-labels"))
	}
	e.console.pods = e.podsByNode(ctx)
	return fine("on " + strings.Join(e.nodes, ", "))
}

// podsByNode finds the members' pods, for the remedies.
func (e *examination) podsByNode(ctx context.Context) map[string]*corev1.Pod {
	route, _ := e.plan(e.key).profile.Route.(etcdpool.PortForward)
	list, err := e.clientset.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: route.Selector})
	if err != nil {
		return nil
	}
	return pods.ByNode(list.Items)
}

func (e *examination) dialMembers(ctx context.Context) {
	errs := make([]error, len(e.nodes))
	var wg sync.WaitGroup
	for i, node := range e.nodes {
		wg.Go(func() {
			if _, errs[i] = e.EtcdMember(ctx, e.key, node); errs[i] != nil && e.console.wasGiven(node) {
				errs[i] = e.identifyPort(ctx, node, errs[i])
			}
		})
	}
	wg.Wait()
	e.dialErrs = map[string]error{}
	for i, err := range errs {
		if err != nil {
			e.dialErrs[e.nodes[i]] = err
		}
	}
}

// faults returns a finding for each node whose dial failed with an error of the calling step. The function
// belongs picks those errors. These findings make the cluster unhealthy, or unreachable if no member works.
func (e *examination) faults(belongs func(error) bool) (found []finding) {
	noneWorks := len(e.dialErrs) == len(e.nodes)
	for _, node := range e.nodes {
		err := e.dialErrs[node]
		if err == nil || !belongs(err) {
			continue
		}
		fault := unhealthy(causeText(err), memberRemedy(err, e.console, node, false))[0]
		e.reported = append(e.reported, node)
		if noneWorks {
			fault.code, fault.final = exitUnreachable, len(e.reported) == len(e.nodes)
		}
		if noneWorks && isMute(err) && e.console.byAddress() {
			fault.Actions = e.console.reviveMute(node)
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
		var look string
		if hosted := e.console.hosted; hosted != nil {
			look = e.console.managementKubectl(hosted.Namespace) + " get pods --show-labels"
		}
		return blocked(err, advise("Check the endpoints or, for a hosted etcd, its namespace and selector, and that you may list pods there.", look))
	}
	e.dialMembers(ctx)
	if len(e.dialErrs) < len(e.nodes) {
		return fine("etcd answers at " + strings.Join(slices.DeleteFunc(slices.Clone(e.nodes), func(node string) bool { return e.dialErrs[node] != nil }), ", "))
	}
	found := e.faults(func(error) bool { return true })
	if err := e.dialErrs[e.nodes[0]]; e.management == nil && len(found) == 1 && failedWith(err, remoteerr.Refused, remoteerr.Timeout) && !isMute(err) {
		found[0].Actions = found[0].Actions.then("Other members may answer: pass their addresses with --endpoints.")
	}
	return found
}

func (e *examination) quorum(ctx context.Context) []finding {
	report, err := e.inspectEtcd(ctx, e.key)
	if err != nil {
		r := accessRemedy(err, e.console)
		if r == nil {
			r = advise("etcd accepts connections and lists no members: read its logs.", e.console.logs(e.nodes[0]))
		}
		found := blocked(err, r)
		if !errors.Is(err, remoteerr.ErrConnection) {
			found[0].code = exitUnhealthy
		}
		return found
	}
	var wg sync.WaitGroup
	for i, m := range report.Members {
		if m.Answered && m.DBSizeQuota == 0 {
			wg.Go(func() { report.Members[i].DBSizeQuota = e.askQuota(ctx, m.Node, !e.console.plain()) })
		}
		if !m.CertificateExpiry.IsZero() {
			e.serving = append(e.serving, expiry{"serving certificate of " + memberName(m), m.CertificateExpiry})
		}
	}
	wg.Wait()
	if e.isLimited(ctx, e.key, report) {
		e.console = e.console.asRoot()
	}
	e.report = &report
	return []finding{judgeQuorum(report, e.console)}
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
		r := accessRemedy(err, e.console)
		if r == nil {
			r = advise("The data can be compared once every voter answers and has caught up: try again then.", e.console.etcdpool("doctor", "--compare-data"))
		}
		return unhealthy("not compared: "+causeText(err), r) // The user asked for the comparison, so this must not count as healthy.
	case len(verification.Odd) > 0:
		var odd []uint64
		for _, m := range verification.Odd {
			odd = append(odd, m.ID)
		}
		return unhealthy("these members differ from the majority: "+names(verification.Odd), e.console.replaceMembers(*e.report, odd...))
	case !verification.Consistent:
		return unhealthy("the members differ, and no majority was seen to agree",
			advise("Save a snapshot of each member with --member.", e.console.snapshotEach(*e.report)...).then("Restore the cluster from the right one, or from a backup."))
	}
	detail := fmt.Sprintf("the voters hold the same data at revision %d", verification.Revision)
	if len(verification.Unchecked) > 0 {
		detail += "; etcd does not let learners be compared: " + names(verification.Unchecked)
	}
	return fine(detail)
}
