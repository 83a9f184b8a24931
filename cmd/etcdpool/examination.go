package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// examination holds the doctor's steps for one cluster, and the results that later steps need. One call to the pool
// covers several steps (TLS, authentication and storage, for example), so the call's error is saved and then reported
// by the step that it belongs to.
type examination struct {
	*fleet
	key     types.NamespacedName
	compare bool

	api       *kubeconfig.API
	clientset kubernetes.Interface
	apiErr    error
	nodes     []string
	memberErr []error // by node
	// reported holds the nodes whose fault already has a finding.
	reported []string
	// report is nil until etcd has listed its members.
	report *etcdadmin.Report
}

func (f *fleet) examine(ctx context.Context, key types.NamespacedName, compare bool) doctorReport {
	e := &examination{fleet: f, key: key, compare: compare}
	s := newSummary(key)
	r := doctorReport{Namespace: s.Namespace, Name: s.Name, Route: printable.Line(f.plan(key).route), Steps: e.findings(ctx), Members: s.Members}
	if e.report != nil {
		s = summarise(key, *e.report, nil)
		r.Diagnosis, r.Members, r.versionSummary = diagnose(*e.report), s.Members, s.versionSummary
	}
	if i := slices.IndexFunc(r.Steps, func(f finding) bool { return f.Result == resultBroken }); i >= 0 {
		r.FirstBroken, r.ExitCode = r.Steps[i].Step, r.Steps[i].code
	}
	return r
}

// findings takes the steps in order along the route to etcd. The API server comes first only if it is on that route.
func (e *examination) findings(ctx context.Context) []finding {
	p, loader := e.plan(e.key), e.loader(e.key)
	api, etcd := loadKubeconfig(ctx, loader), loadEtcd(ctx, loader)
	e.api = api.api
	withoutEtcd := func(evidence string) []finding {
		return walk(ctx, slices.Concat(e.credentialSteps("", api), e.apiSteps(), []step{
			{"etcd", func(context.Context) []finding { return skipped("the cluster has no etcd of yours: " + evidence) }},
		}))
	}
	switch {
	case p.profile.NoEtcd:
		return withoutEtcd(noEtcdDeclared)
	case etcd.err != nil && e.showsNoEtcd(ctx, e.key):
		return withoutEtcd(noEtcdObserved)
	case !p.direct():
		var local []step
		if e.localErr != nil {
			local = []step{{"local etcd", func(context.Context) []finding { return skipped(causeText(e.localErr)) }}}
		}
		return walk(ctx, slices.Concat(local, e.credentialSteps("", api, etcd), e.apiSteps(), []step{
			{"RBAC", e.rbac}, {"pods", e.pods}, {"tunnel", e.tunnels}, {"etcd TLS", e.etcdTLS},
		}, e.etcdSteps()))
	}

	found := walk(ctx, slices.Concat(e.credentialSteps("", etcd), []step{{"connection", e.connections}}, e.etcdSteps()))
	if failedWith(api.err, remoteerr.NotManaged) {
		return found
	}
	if _, err := e.profile(ctx, e.key); err != nil {
		return found // Skip the API steps, which would blame the API server for the profile's error.
	}
	for _, f := range walk(ctx, slices.Concat(e.credentialSteps("API ", api), e.apiSteps())) {
		// etcd is reached directly, so a fault of the API server makes the cluster unhealthy, not unreachable.
		f.code = min(f.code, exitUnhealthy)
		found = append(found, f)
	}
	return found
}

// failedWith reports whether err is a connection error with one of reasons.
func failedWith(err error, reasons ...remoteerr.Reason) bool {
	failure, ok := remoteerr.Find(err)
	return ok && slices.Contains(reasons, failure.Reason)
}

// loaded is the outcome of reading the kubeconfig, or etcd's credentials.
type loaded struct {
	from     []kubeconfig.Item
	expiries []kubeconfig.Expiry
	err      error
	// api is set for a kubeconfig that has loaded.
	api *kubeconfig.API
}

func loadKubeconfig(ctx context.Context, loader kubeconfig.Loader) loaded {
	l := loaded{from: []kubeconfig.Item{loader.Layout.Kubeconfig}}
	if l.api, l.err = loader.API(ctx, nil); l.err == nil {
		l.expiries = l.api.Expiries()
	}
	return l
}

func loadEtcd(ctx context.Context, loader kubeconfig.Loader) loaded {
	from := []kubeconfig.Item{loader.Layout.EtcdCA, loader.Layout.EtcdPassword}
	etcd, err := loader.Etcd(ctx, nil)
	if err != nil {
		return loaded{from: from, err: err}
	}
	return loaded{from: from, expiries: etcd.Expiries()}
}

func (e *examination) credentialSteps(prefix string, loads ...loaded) []step {
	var names []string
	var expiries []kubeconfig.Expiry
	var missing, malformed, expired error
	for _, l := range loads {
		for _, item := range l.from {
			if item.Secret.Name != "" {
				names = append(names, item.Secret.String())
			}
		}
		expiries = append(expiries, l.expiries...)
		switch {
		case failedWith(l.err, remoteerr.CredentialsMissing):
			missing = cmp.Or(missing, l.err)
		case errors.Is(l.err, kubeconfig.ErrExpired):
			expired = cmp.Or(expired, l.err)
		default:
			malformed = cmp.Or(malformed, l.err)
		}
	}
	expiry := step{prefix + "expiry", func(context.Context) []finding { return checkExpiry(expired, nextExpiry(expiries), time.Now()) }}
	if e.management == nil {
		return []step{expiry} // Files that are missing or malformed have ended the command already.
	}
	unless := func(err error, remedy, detail string) func(context.Context) []finding {
		return func(context.Context) []finding {
			if err != nil {
				return blocked(err, remedy)
			}
			return fine(detail)
		}
	}
	return []step{
		{prefix + "Secret", unless(missing, "Check the cluster's name, --namespace and --distribution, and that you may get Secrets there.", cmp.Or(strings.Join(slices.Compact(names), " and "), "none is needed"))},
		{prefix + "parsing", unless(malformed, "Correct the Secret as the message says. To let a kubeconfig run a program, pass --allow-exec.", "well-formed")},
		expiry,
	}
}

func checkExpiry(expired error, first *expirySummary, now time.Time) []finding {
	const remedy = "Renew it, and update the Secret or the file. Check this machine's clock too."
	switch {
	case expired != nil:
		return blocked(expired, remedy)
	case first == nil:
		return fine("nothing expires")
	case first.NotAfter.Before(now):
		return blocked(fmt.Errorf("the %s expired at %s", first.Credential, first.NotAfter.Format(time.RFC3339)), remedy)
	}
	return fine("the first to expire is the " + first.Credential + ", at " + first.NotAfter.Format(time.RFC3339))
}
