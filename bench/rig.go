package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// rig is the parent's handle on one process of Servers.
type rig struct {
	Setup
	*child
	config     *rest.Config  // of the management cluster
	management client.Client // uncached
	keys       int
}

// startRig passes its flags to the process.
func startRig(ctx context.Context, flags ...string) (*rig, error) {
	process, err := startChild(ctx, append([]string{serveCommand}, flags...)...)
	if err != nil {
		return nil, err
	}
	r := &rig{child: process}
	if err := r.connect(); err != nil {
		r.close()
		return nil, fmt.Errorf("starting the servers: %w", err)
	}
	return r, nil
}

func (r *rig) connect() (err error) {
	if r.Setup, err = ask[Setup](r, "Setup"); err != nil {
		return err
	}
	r.config = &rest.Config{
		Host: r.Host, BearerToken: r.AdminToken, QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{CAData: r.CA, CertData: r.AdminCert, KeyData: r.AdminKey},
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(clientgoscheme.AddToScheme(scheme), clusterv1.AddToScheme(scheme)); err != nil {
		return err
	}
	r.management, err = client.New(r.config, client.Options{Scheme: scheme})
	return err
}

// ask calls a method of Servers that takes no argument.
func ask[T any](r *rig, method string) (reply T, err error) {
	err = r.control.Call("Servers."+method, struct{}{}, &reply)
	return reply, err
}

func (r *rig) set(f Fault) error { return r.control.Call("Servers.Set", f, &struct{}{}) }

func (r *rig) newEndpoint() (Endpoint, error) { return ask[Endpoint](r, "NewEndpoint") }

func (r *rig) sockets() (Sockets, error) { return ask[Sockets](r, "Sockets") }

func (r *rig) requests() (map[string]int, error) { return ask[map[string]int](r, "Requests") }

// newKeys stores, in this rig's management cluster, the Secrets of n new
// clusters at an endpoint, which may be another rig's.
func (r *rig) newKeys(ctx context.Context, n int, servers *rig, at Endpoint) ([]types.NamespacedName, error) {
	return r.store(ctx, slices.Repeat([]standin.Credentials{{Kubeconfig: at.Kubeconfig, EtcdCA: servers.EtcdCA, EtcdCAKey: servers.EtcdCAKey}}, n))
}

// store gives each cluster a new key, and stores its Secrets.
func (r *rig) store(ctx context.Context, clusters []standin.Credentials) ([]types.NamespacedName, error) {
	keys := make([]types.NamespacedName, len(clusters))
	var secrets []*corev1.Secret
	for i, c := range clusters {
		r.keys++
		keys[i] = types.NamespacedName{Namespace: "default", Name: fmt.Sprintf("cluster-%d", r.keys)}
		secrets = append(secrets, kubeconfigSecret(keys[i], Endpoint{Kubeconfig: c.Kubeconfig}), testutil.TLSSecret(keys[i], "etcd", c.EtcdCA, c.EtcdCAKey))
	}
	return keys, each(secrets, 32, func(secret *corev1.Secret) error { return r.management.Create(ctx, secret) })
}

func kubeconfigSecret(key types.NamespacedName, at Endpoint) *corev1.Secret {
	secret := testutil.KubeconfigSecret(key, testutil.Kubeconfig{})
	secret.Data["value"] = at.Kubeconfig
	return secret
}

// newManager reads Secrets live, as Cluster API's managers do.
func (r *rig) newManager() (ctrl.Manager, error) {
	options := ctrl.Options{Scheme: r.management.Scheme()}
	options.Metrics.BindAddress = "0"
	options.Controller.SkipNameValidation = ptr.To(true)
	options.Client.Cache = &client.CacheOptions{DisableFor: []client.Object{&corev1.Secret{}}}
	return ctrl.NewManager(r.config, options)
}

// runManager starts mgr, and returns a function that stops it and waits.
func runManager(ctx context.Context, mgr ctrl.Manager) (stop func()) {
	return background(ctx, func(ctx context.Context) {
		if err := mgr.Start(ctx); err != nil {
			fmt.Fprintln(os.Stderr, "bench: the manager stopped:", err)
		}
	})
}
