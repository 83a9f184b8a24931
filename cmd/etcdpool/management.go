package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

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

const managementRemedy = "check --kubeconfig and --context or, if there is no management cluster, pass --standalone"

// management is the management cluster, which holds the other clusters' Secrets.
type management struct {
	config    *rest.Config
	client    client.Client
	namespace string
	// namespaceGiven is set if namespace comes from the flag.
	namespaceGiven bool
	rules          rules
}

func openManagement(kube *genericclioptions.ConfigFlags, rs rules) (*management, error) {
	config, err := kube.ToRESTConfig()
	// A kubeconfig's user may have a colon in its name, but this one may as well be etcdctl's NAME:PASSWORD.
	if user := *kube.AuthInfoName; strings.Contains(user, ":") && (says(err, user) || says(err, strconv.Quote(user))) {
		return nil, errors.New("--user names no usable user in the management cluster's kubeconfig; for etcd's user, pass --standalone or --endpoints too")
	}
	if err != nil {
		return nil, fmt.Errorf("the management cluster's kubeconfig: %w; %s", err, managementRemedy)
	}
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	if config.Timeout == 0 {
		config.Timeout = time.Minute
	}
	m := &management{config: config, rules: rs}
	m.namespace, m.namespaceGiven, err = kube.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return nil, err
	}
	// Use a fixed mapper: API discovery takes no context, so an interrupt could not end it.
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Secret"), meta.RESTScopeNamespace)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Pod"), meta.RESTScopeNamespace)
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("the management cluster's credentials: %w", err)
	}
	if config.ExecProvider != nil {
		httpClient.Transport = abandoning{httpClient.Transport}
	}
	m.client, err = client.New(config, client.Options{Mapper: mapper, HTTPClient: httpClient})
	return m, err
}

// key parses NAME or NAMESPACE/NAME, and checks that the management cluster answers. Without that check, the pool would
// report the management cluster's failure as a fault of the named cluster.
func (m *management) key(ctx context.Context, argument string) (types.NamespacedName, error) {
	key := splitName(strings.ToLower(unquote(argument)), m.namespace)
	if key.Namespace == "" || key.Name == "" || strings.Contains(key.Name, "/") {
		return key, fmt.Errorf("%q is not a cluster: give NAME or NAMESPACE/NAME", argument)
	}
	if m.namespaceGiven && key.Namespace != m.namespace {
		return key, fmt.Errorf("%q is not in the namespace %s: leave out --namespace", argument, m.namespace)
	}
	secret := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
	err := m.client.Get(ctx, kubeconfig.ClusterAPILayout(key).Kubeconfig.Secret, secret)
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
		return key, fmt.Errorf("reading from the management cluster: %w; %s", err, managementRemedy)
	}
	return key, nil
}

// clusters finds the clusters in a namespace, or in all namespaces if namespace is "". It lists only the Secrets'
// metadata, and does not fetch their data.
func (m *management) clusters(ctx context.Context, namespace string) ([]types.NamespacedName, error) {
	secrets := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "SecretList"}}
	if err := m.client.List(ctx, secrets, client.InNamespace(namespace)); err != nil {
		return nil, fmt.Errorf("listing the management cluster's Secrets: %w; %s", err, managementRemedy)
	}
	return m.rules.clustersIn(namespace, secrets.Items), nil
}

// clustersIn returns, sorted, the clusters that have a kubeconfig among a namespace's Secrets, and the clusters that
// a rule's Match names exactly, as NAMESPACE/NAME with no wildcard. The namespace "" stands for all namespaces.
func (rs rules) clustersIn(namespace string, secrets []metav1.PartialObjectMetadata) []types.NamespacedName {
	kubeconfigOf := func(key types.NamespacedName) types.NamespacedName {
		return rs.find(key).layout(key, etcdpool.Profile{}).Kubeconfig.Secret
	}
	var keys []types.NamespacedName
	taken := map[types.NamespacedName]bool{}
	add := func(key types.NamespacedName) { keys, taken[kubeconfigOf(key)] = append(keys, key), true }

	var templates []string
	for _, r := range rs {
		templates = append(templates, r.Kubeconfig.Secret)
		key := splitName(r.Match, "")
		if key.Namespace != "" && !strings.ContainsAny(r.Match, `*?[\`) && (namespace == "" || namespace == key.Namespace) {
			add(key)
		}
	}
	const usual = "{name}-kubeconfig"
	for _, template := range append(templates, usual) {
		prefix, suffix, variable := strings.Cut(template, "{name}")
		if !variable {
			continue
		}
		for _, secret := range secrets {
			name := strings.TrimSuffix(strings.TrimPrefix(secret.Name, prefix), suffix)
			key, own := types.NamespacedName{Namespace: secret.Namespace, Name: name}, types.NamespacedName{Namespace: secret.Namespace, Name: secret.Name}
			// Providers keep extra kubeconfigs, such as <cluster>-user-kubeconfig, which are not further clusters.
			owner, labelled := secret.Labels["cluster.x-k8s.io/cluster-name"]
			further := template == usual && labelled && owner != name
			if name != secret.Name && !further && !taken[own] && kubeconfigOf(key) == own {
				add(key)
			}
		}
	}
	slices.SortFunc(keys, func(a, b types.NamespacedName) int { return strings.Compare(a.String(), b.String()) })
	return slices.Compact(keys)
}

// abandoning is a transport that returns when a request's context ends, even while client-go
// waits for an exec plugin. It is used for the user's own kubeconfig, whose plugin may need the
// terminal and so is run by client-go. Nothing can stop that plugin, so the request's goroutine
// may last until the command exits.
type abandoning struct{ next http.RoundTripper }

func (a abandoning) RoundTrip(req *http.Request) (*http.Response, error) {
	type result struct {
		resp *http.Response
		err  error
	}
	ctx, done := req.Context(), make(chan result)
	go func() {
		resp, err := a.next.RoundTrip(req)
		select {
		case done <- result{resp, err}:
		case <-ctx.Done():
			if err == nil {
				_ = resp.Body.Close()
			}
		}
	}()
	select {
	case r := <-done:
		return r.resp, r.err
	case <-ctx.Done():
		return nil, fmt.Errorf("no answer from the server, or from the kubeconfig's exec plugin: %w", ctx.Err())
	}
}
