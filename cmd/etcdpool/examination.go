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
	console console

	api       *kubeconfig.API
	etcd      *kubeconfig.Etcd
	clientset kubernetes.Interface
	apiErr    error
	nodes     []string
	// dialErrs has the nodes that could not be dialled.
	dialErrs map[string]error
	// serving holds the expiries of the servers' own certificates.
	serving []expiry
	// storageWorks is set if the API server has shown that it reads from its etcd.
	storageWorks bool
	// reported holds the nodes whose fault already has a finding.
	reported []string
	// report is nil until etcd has listed its members.
	report *etcdadmin.Report
}

func (f *fleet) examine(ctx context.Context, key types.NamespacedName, compare bool) doctorReport {
	e := &examination{fleet: f, key: key, compare: compare, console: f.console(key)}
	s := newSummary(key)
	r := doctorReport{Namespace: s.Namespace, Name: s.Name, Route: printable.Line(f.plan(key).route), Steps: e.findings(ctx), Members: s.Members}
	if e.report != nil {
		s = summarise(key, *e.report, nil)
		r.Diagnosis, r.Members, r.versionSummary = diagnose(*e.report), s.Members, s.versionSummary
	}
	var commands []string
	for _, found := range r.Steps {
		for _, a := range found.Actions {
			commands = append(commands, a.Commands...)
		}
		if r.FirstBroken == "" && found.code != exitHealthy {
			r.ExitCode = found.code
			if found.Result == resultBroken {
				r.FirstBroken = found.Step
			}
		}
	}
	r.Setup = e.console.setup(commands)
	return r
}

// findings takes the steps in order along the route to etcd. The API server comes first only if it is on that route.
func (e *examination) findings(ctx context.Context) []finding {
	p, loader := e.plan(e.key), e.loader(e.key)
	api, etcd := loadKubeconfig(ctx, loader), loadEtcd(ctx, loader)
	e.api, e.etcd = api.api, etcd.etcd
	e.console.minted = e.etcd != nil && !e.etcd.RenewAt().IsZero()
	withoutEtcd := func(evidence string) []finding {
		found := walk(ctx, slices.Concat(e.credentialSteps("", api), e.apiSteps(), []step{{"etcd", func(context.Context) []finding { return e.foreignEtcd(evidence) }}}))
		return append(found, e.certificates(ctx)...)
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
		found := walk(ctx, slices.Concat(local, e.credentialSteps("", api, etcd), e.apiSteps(), []step{
			{"RBAC", e.rbac}, {"pods", e.pods}, {"tunnel", e.tunnels}, {"etcd TLS", e.etcdTLS},
		}, e.etcdSteps()))
		if failure, _ := remoteerr.Find(e.localErr); isMute(e.localErr) && e.report == nil {
			found[0].Actions = e.console.reviveMute(failure.Node)
			found[0].Remedy = found[0].Actions.text()
		}
		return append(found, e.certificates(ctx)...)
	}

	found := walk(ctx, slices.Concat(e.credentialSteps("", etcd), []step{{"connection", e.connections}}, e.etcdSteps()))
	// With a profile that fails, the API steps would blame the API server for that.
	if _, err := e.profile(ctx, e.key); err == nil && !failedWith(api.err, remoteerr.NotManaged) {
		for _, f := range walk(ctx, slices.Concat(e.credentialSteps("API ", api), e.apiSteps())) {
			// etcd is reached directly, so a fault of the API server makes the cluster unhealthy, not unreachable.
			f.code = min(f.code, exitUnhealthy)
			found = append(found, f)
		}
	}
	return append(found, e.certificates(ctx)...)
}

// foreignEtcd ends the steps for a cluster whose etcd is someone else's. Only the API server can show that it works.
func (e *examination) foreignEtcd(evidence string) []finding {
	detail := "the cluster has no etcd of yours: " + evidence
	if e.storageWorks {
		return skipped(detail)
	}
	return unknown(detail+"; nothing has shown that its API server can read", advise("Let the kubeconfig's user get /readyz, or the namespace kube-system.", e.console.kubectl()+" auth can-i --list"))
}

// certificates takes the last step, for the certificates that the servers have shown and those in a node's folder. It
// builds on no other step, since an expired certificate may be why they failed.
func (e *examination) certificates(ctx context.Context) []finding {
	expiries := e.serving
	for _, file := range e.certificateFiles {
		if chain := readCertificates(ctx, file); len(chain) > 0 {
			expiries = append(expiries, expiry{"file " + file, chain[0].NotAfter})
		}
	}
	if len(expiries) == 0 {
		return nil
	}
	return walk(ctx, []step{{"certificates", func(context.Context) []finding { return judgeExpiries(expiries, e.console, time.Now()) }}})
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
	// One of these is set if the load has succeeded.
	api  *kubeconfig.API
	etcd *kubeconfig.Etcd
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
	return loaded{from: from, expiries: etcd.Expiries(), etcd: etcd}
}

func (e *examination) credentialSteps(prefix string, loads ...loaded) []step {
	var names, describe []string
	var expiries []kubeconfig.Expiry
	var missing, malformed, expired error
	for _, l := range loads {
		for _, item := range l.from {
			if item.Secret.Name != "" {
				names = append(names, item.Secret.String())
				describe = append(describe, e.console.managementKubectl(item.Secret.Namespace)+sh(" describe secret %s", item.Secret.Name))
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
	dates := step{prefix + "expiry", func(context.Context) []finding { return checkExpiry(expired, expiries, e.console, time.Now()) }}
	if e.management == nil {
		return []step{dates} // Files that are missing or malformed have ended the command already.
	}
	unless := func(err error, r remedy, detail string) func(context.Context) []finding {
		return func(context.Context) []finding {
			if err != nil {
				return blocked(err, r)
			}
			return fine(detail)
		}
	}
	return []step{
		{prefix + "Secret", unless(missing, advise("Check the cluster's name, --namespace and --distribution, and that you may get Secrets there.",
			e.console.managementKubectl(e.key.Namespace)+" get secrets"), cmp.Or(strings.Join(slices.Compact(names), " and "), "none is needed"))},
		{prefix + "parsing", unless(malformed, advise("Correct the Secret as the message says. To let a kubeconfig run a program, pass --allow-exec.", slices.Compact(describe)...), "well-formed")},
		dates,
	}
}

func checkExpiry(expired error, credentials []kubeconfig.Expiry, c console, now time.Time) []finding {
	first := nextExpiry(credentials)
	if expired == nil && first != nil && first.NotAfter.Before(now) {
		expired = fmt.Errorf("the %s expired at %s", first.Credential, first.NotAfter.Format(time.RFC3339))
	}
	if expired != nil {
		return blocked(expired, append(advise("Check this machine's clock.", "date -u"), c.renewal()...))
	}
	var expiries []expiry
	for _, x := range credentials {
		// A token is made to be short-lived, and replaced. For the other, see nextExpiry.
		if x.Credential != "api-token" && x.Credential != "etcd-client-certificate" {
			expiries = append(expiries, expiry{x.Credential, x.NotAfter})
		}
	}
	if first != nil && len(expiries) == 0 {
		return fine("the first to expire is " + expiry{first.Credential, first.NotAfter}.describe(now))
	}
	return judgeExpiries(expiries, c, now)
}
