package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// parallelClusters limits how many clusters status inspects at once, which bounds its open sockets.
const parallelClusters = 64

// statusRequest is what the user has asked of status.
type statusRequest struct {
	args       []string
	single     bool
	all, watch bool
	interval   time.Duration
	output     format
}

func newStatus(t *target) *cobra.Command {
	var r statusRequest
	command := &cobra.Command{
		Use:   "status [CLUSTER]",
		Short: "Show a cluster's etcd members, or every cluster in the namespace",
		Example: `  etcdpool status -A                 # one line for each cluster
  etcdpool status prod --watch       # a cluster's members, again at each change
  sudo etcdpool status --standalone  # on a control-plane node`,
		Args: func(command *cobra.Command, args []string) error {
			switch {
			case len(args) == 0:
				return nil
			case r.watch && slices.ContainsFunc(args, isEtcdctlFormat):
				return errWatchFormat
			}
			return t.args(0)(command, args)
		},
		ValidArgsFunction: t.completeCluster(cobra.ShellCompDirectiveNoFileComp),
		RunE: func(command *cobra.Command, args []string) error {
			r.args, r.single = args, len(args) > 0 || t.isStandalone()
			switch {
			case r.all && r.single:
				return errors.New("give either a cluster or --all-namespaces, which needs a management cluster")
			case len(t.etcdEndpoints) > 0 && !r.single:
				return errors.New("--etcd-endpoints is for one cluster: name it, or describe the fleet with --profiles")
			case command.Flags().Changed("interval") && !r.watch:
				return errors.New("--interval needs --watch")
			case r.interval <= 0:
				return fmt.Errorf("--interval is %v: it must be positive", r.interval)
			}
			if err := r.output.check(); err != nil {
				return err
			}
			return r.run(command, t)
		},
	}
	command.Flags().BoolVarP(&r.all, "all-namespaces", "A", false, "Show the clusters of all namespaces")
	command.Flags().BoolVarP(&r.watch, "watch", "w", false, "Go on until interrupted, and print again after each change")
	command.Flags().DurationVar(&r.interval, "interval", 2*time.Second, "The pause between the inspections of --watch")
	r.output.addFlag(command)
	return command
}

func (r *statusRequest) run(command *cobra.Command, t *target) error {
	ctx := command.Context()
	f, err := t.open(ctx, command.ErrOrStderr())
	if err != nil {
		return err
	}
	defer f.Close()
	keys, err := r.chosen(ctx, f)
	if err != nil {
		return err
	}
	if r.watch {
		return r.follow(command, f, keys)
	}
	summary := f.inspect(ctx, keys, f.Forget)
	if err := ctx.Err(); err != nil {
		return err
	}
	var out bytes.Buffer
	if err := r.print(&out, summary, time.Now()); err != nil {
		return err
	}
	if _, err := out.WriteTo(command.OutOrStdout()); err != nil {
		return err
	}
	return summary.code().orNil()
}

func (r *statusRequest) chosen(ctx context.Context, f *fleet) ([]types.NamespacedName, error) {
	if r.single {
		key, err := f.clusterKey(ctx, r.args)
		return []types.NamespacedName{key}, err
	}
	namespace, where := f.management.namespace, "the namespace "+f.management.namespace
	if r.all {
		namespace, where = "", "any namespace"
	}
	keys, err := f.management.clusters(ctx, namespace)
	if err == nil && len(keys) == 0 {
		err = fmt.Errorf("found no Secret named <cluster>-kubeconfig in %s; if this is no management cluster, pass --standalone", where)
	}
	return keys, err
}

func (r *statusRequest) print(out *bytes.Buffer, summary fleetSummary, now time.Time) error {
	switch {
	case r.output != "":
		return encode(out, r.output, summary)
	case r.single:
		printMembers(out, summary.Clusters[0], now)
	default:
		printFleet(out, summary.Clusters, now)
	}
	return nil
}

// inspect summarises the clusters in parallel, and calls done for each as soon as it has finished with that cluster.
func (f *fleet) inspect(ctx context.Context, keys []types.NamespacedName, done func(types.NamespacedName)) fleetSummary {
	summaries := make([]clusterSummary, len(keys))
	var group errgroup.Group
	group.SetLimit(parallelClusters)
	for i, key := range keys {
		group.Go(func() error {
			defer done(key)
			summaries[i] = f.inspectCluster(ctx, key)
			return nil
		})
	}
	_ = group.Wait() // Each cluster's error is in its summary.
	return fleetSummary{summaries}
}

func (f *fleet) inspectCluster(ctx context.Context, key types.NamespacedName) clusterSummary {
	p := f.plan(key)
	if p.profile.NoEtcd {
		api := loadKubeconfig(ctx, f.loader(key))
		if failedWith(api.err, remoteerr.CredentialsMissing) {
			return summarise(key, etcdadmin.Report{}, api.err)
		}
		return summariseNoEtcd(key, noEtcdDeclared).withExpiry(api)
	}
	report, err := f.inspectEtcd(ctx, key)
	if p.byAddress() {
		report = f.seen.excuseFormer(key, report)
	}
	s := summarise(key, report, err)
	if err != nil && f.showsNoEtcd(ctx, key) {
		s = summariseNoEtcd(key, noEtcdObserved)
	} else {
		s.Route = printable.Line(p.route)
	}
	pooled := loaded{expiries: f.Status(key).Expiries, err: err}
	if p.direct() { // On a direct route the pool did not need the kubeconfig, so load it for its expiries.
		return s.withExpiry(loadKubeconfig(ctx, f.loader(key)), pooled)
	}
	return s.withExpiry(pooled)
}

// withExpiry sets Expired if one of the loads failed because a certificate has expired. Otherwise it sets NextExpiry to
// the next credential to expire.
func (s clusterSummary) withExpiry(loads ...loaded) clusterSummary {
	var expiries []kubeconfig.Expiry
	for _, l := range loads {
		if errors.Is(l.err, kubeconfig.ErrExpired) {
			s.Expired = printable.Line(unusable{l.err}.Error())
			return s
		}
		expiries = append(expiries, l.expiries...)
	}
	s.NextExpiry = nextExpiry(expiries)
	return s
}

// nextExpiry returns the earliest expiry, or nil if nothing expires. It skips "etcd-client-certificate": the command
// may have just signed that certificate for its own use, and then its expiry says nothing about the cluster. A client
// certificate from a Secret or a file still counts, because it is listed again as "etcd-supplied-certificate".
func nextExpiry(expiries []kubeconfig.Expiry) (first *expirySummary) {
	for _, e := range expiries {
		if e.Credential != "etcd-client-certificate" && (first == nil || e.NotAfter.Before(first.NotAfter)) {
			first = &expirySummary{Credential: e.Credential, NotAfter: e.NotAfter.UTC()}
		}
	}
	return first
}
