package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// target is the flags that say where the clusters are and how they are reached.
type target struct {
	kube         *genericclioptions.ConfigFlags
	distribution string
	selector     string
	allowExec    []string
	dialTimeout  time.Duration
}

func (t *target) addFlags(flags *pflag.FlagSet) {
	t.kube.AddFlags(flags)
	flags.StringVar(&t.distribution, "distribution", "kubeadm", "The kind of the clusters: kubeadm, rke2 or k3s")
	flags.StringVar(&t.selector, "etcd-selector", "", "The label selector of the etcd pods in kube-system, if it is not the distribution's")
	flags.StringSliceVar(&t.allowExec, "allow-exec", nil, "The exec plugins that a cluster's kubeconfig may run on this machine")
	flags.DurationVar(&t.dialTimeout, "dial-timeout", 10*time.Second, "How long to wait for each connection to a cluster")
}

// fleet is an open pool on the management cluster's Secrets.
type fleet struct {
	*etcdpool.Pool
	options    etcdpool.Options
	management client.Client
	namespace  string
}

func (t *target) open() (*fleet, error) {
	preset, ok := map[string]func() etcdpool.Profile{"kubeadm": etcdpool.Kubeadm, "rke2": etcdpool.RKE2, "k3s": etcdpool.K3s}[t.distribution]
	if !ok {
		return nil, fmt.Errorf("unknown --distribution %q: it is kubeadm, rke2 or k3s", t.distribution)
	}
	profile := preset()
	profile.Policy.AllowExec = t.allowExec
	if route, _ := profile.Route.(etcdpool.PortForward); t.selector != "" {
		route.Selector = t.selector
		profile.Route = route
	}

	config, err := t.kube.ToRESTConfig()
	if err != nil {
		return nil, fmt.Errorf("the management cluster's kubeconfig: %w", err)
	}
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	if config.Timeout == 0 {
		config.Timeout = time.Minute
	}
	f := &fleet{}
	f.namespace, _, err = t.kube.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return nil, err
	}
	// Discovery takes no context, so an interrupt could not end it.
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Secret"), meta.RESTScopeNamespace)
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	if config.ExecProvider != nil {
		httpClient.Transport = abandoning{httpClient.Transport}
	}
	f.management, err = client.New(config, client.Options{Mapper: mapper, HTTPClient: httpClient})
	if err != nil {
		return nil, err
	}
	f.options = etcdpool.Options{Credentials: kubeconfig.Secrets{Reader: f.management}, Profile: profile, DialTimeout: t.dialTimeout}
	f.Pool, err = etcdpool.New(f.options)
	return f, err
}

// with runs a command on one cluster.
func (t *target) with(ctx context.Context, cluster string, run func(*fleet, types.NamespacedName) error) error {
	f, err := t.open()
	if err != nil {
		return err
	}
	defer f.Close()
	key, err := f.key(ctx, cluster)
	if err != nil {
		return err
	}
	return run(f, key)
}

// key reads NAME or NAMESPACE/NAME. It fails if the management cluster does not
// answer, which the pool would report as a fault of the cluster.
func (f *fleet) key(ctx context.Context, argument string) (types.NamespacedName, error) {
	key := types.NamespacedName{Namespace: f.namespace, Name: argument}
	if namespace, name, ok := strings.Cut(argument, "/"); ok {
		key = types.NamespacedName{Namespace: namespace, Name: name}
	}
	if key.Namespace == "" || key.Name == "" || strings.Contains(key.Name, "/") {
		return key, fmt.Errorf("%q is not a cluster: give NAME or NAMESPACE/NAME", argument)
	}
	secret := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
	err := f.management.Get(ctx, kubeconfig.ClusterAPILayout(key).Kubeconfig.Secret, secret)
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
		return key, fmt.Errorf("reading from the management cluster: %w; check --kubeconfig and --context", err)
	}
	return key, nil
}

// clusters finds the clusters in a namespace, or in all, by their kubeconfig
// Secrets. It does not fetch the Secrets' data.
func (f *fleet) clusters(ctx context.Context, namespace string) ([]types.NamespacedName, error) {
	secrets := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "SecretList"}}
	if err := f.management.List(ctx, secrets, client.InNamespace(namespace)); err != nil {
		return nil, fmt.Errorf("listing the management cluster's Secrets: %w", err)
	}
	var keys []types.NamespacedName
	for _, secret := range secrets.Items {
		name, ok := strings.CutSuffix(secret.Name, "-kubeconfig")
		// Providers keep further ones, such as <cluster>-user-kubeconfig.
		if owner, labelled := secret.Labels["cluster.x-k8s.io/cluster-name"]; ok && (!labelled || owner == name) {
			keys = append(keys, types.NamespacedName{Namespace: secret.Namespace, Name: name})
		}
	}
	slices.SortFunc(keys, func(a, b types.NamespacedName) int { return strings.Compare(a.String(), b.String()) })
	return keys, nil
}
