package main

import (
	"context"
	"fmt"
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

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

const managementRemedy = "check --kubeconfig and --context or, if there is no management cluster, pass --standalone"

// management is the cluster that holds the others' Secrets.
type management struct {
	config    *rest.Config
	client    client.Client
	namespace string
	rules     rules
}

func openManagement(kube *genericclioptions.ConfigFlags, rs rules) (*management, error) {
	config, err := kube.ToRESTConfig()
	if err != nil {
		return nil, fmt.Errorf("the management cluster's kubeconfig: %w; %s", err, managementRemedy)
	}
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	if config.Timeout == 0 {
		config.Timeout = time.Minute
	}
	m := &management{config: config, rules: rs}
	m.namespace, _, err = kube.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return nil, err
	}
	// Discovery takes no context, so an interrupt could not end it.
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

// key reads NAME or NAMESPACE/NAME. It fails if the management cluster does not
// answer, which the pool would report as a fault of the cluster.
func (m *management) key(ctx context.Context, argument string) (types.NamespacedName, error) {
	key := splitName(argument, m.namespace)
	if key.Namespace == "" || key.Name == "" || strings.Contains(key.Name, "/") {
		return key, fmt.Errorf("%q is not a cluster: give NAME or NAMESPACE/NAME", argument)
	}
	secret := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
	err := m.client.Get(ctx, kubeconfig.ClusterAPILayout(key).Kubeconfig.Secret, secret)
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
		return key, fmt.Errorf("reading from the management cluster: %w; %s", err, managementRemedy)
	}
	return key, nil
}

// clusters finds the clusters in a namespace, or in all. It does not fetch the
// Secrets' data.
func (m *management) clusters(ctx context.Context, namespace string) ([]types.NamespacedName, error) {
	secrets := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "SecretList"}}
	if err := m.client.List(ctx, secrets, client.InNamespace(namespace)); err != nil {
		return nil, fmt.Errorf("listing the management cluster's Secrets: %w; %s", err, managementRemedy)
	}
	return m.rules.clustersIn(namespace, secrets.Items), nil
}
