package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/portforward"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// fleet is an open pool, and how it reaches each cluster.
type fleet struct {
	*etcdpool.Pool
	admin *etcdadmin.Admin
	// management is nil in standalone mode.
	management  *management
	credentials kubeconfig.Source
	dialTimeout time.Duration
	plan        func(types.NamespacedName) plan
	invocation
	// localErr is why standalone mode does not use this machine's own etcd member.
	localErr error
	seen     addressBook
}

// plan is how one cluster is reached.
type plan struct {
	// profile always has its Layout set. If hosted is set, its Route has no endpoints: fleet.profile finds them.
	profile etcdpool.Profile
	hosted  *hostedPods
	// route describes the route for the user, in words that can follow "etcd", such as "at 10.0.0.1:2379".
	route string
	// noCertificate is set for TLS with no client certificate.
	noCertificate bool
	distribution  string
}

// direct reports whether etcd is reached without the cluster's API server.
func (p plan) direct() bool {
	_, direct := p.profile.Route.(etcdpool.Direct)
	return direct
}

// byAddress reports whether etcd is reached at addresses that the user has given.
func (p plan) byAddress() bool { return p.direct() && p.hosted == nil }

// wasGiven reports whether a node is one of the addresses that the user has given.
func (p plan) wasGiven(node string) bool {
	route, _ := p.profile.Route.(etcdpool.Direct)
	return slices.ContainsFunc(route.Endpoints, func(e etcdpool.Endpoint) bool { return strings.HasSuffix(e.Address, "://"+node) })
}

func newFleet(m *management, how invocation, dialTimeout time.Duration, planFor func(types.NamespacedName) plan) (*fleet, error) {
	f := &fleet{management: m, credentials: noSecrets, invocation: how, dialTimeout: dialTimeout, plan: planFor}
	if m != nil {
		f.credentials = kubeconfig.Secrets{Reader: m.client}
	}
	var err error
	f.Pool, err = etcdpool.New(etcdpool.Options{Credentials: f.credentials, ProfileFor: f.profile, DialTimeout: f.dialTimeout})
	f.admin = etcdadmin.New(f.Pool)
	return f, err
}

func (f *fleet) profile(ctx context.Context, key types.NamespacedName) (_ etcdpool.Profile, err error) {
	p := f.plan(key)
	if route, ok := p.profile.Route.(etcdpool.Direct); ok && p.hosted != nil {
		p.profile.Route, err = f.management.routeTo(ctx, *p.hosted, route.ServerName)
	}
	return p.profile, err
}

// loader reads a cluster's credentials as the pool does.
func (f *fleet) loader(key types.NamespacedName) kubeconfig.Loader {
	profile := f.plan(key).profile
	return kubeconfig.Loader{Source: f.credentials, Cluster: key, Layout: profile.Layout(key), Policy: profile.Policy}
}

// clusterKey returns the cluster that args[0] names or, in standalone mode, the only cluster.
func (f *fleet) clusterKey(ctx context.Context, args []string) (types.NamespacedName, error) {
	if f.management == nil {
		return standaloneKey, nil
	}
	return f.management.key(ctx, args[0])
}

// noSecrets is the source of a pool whose credentials all come from files.
var noSecrets kubeconfig.SourceFunc = func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
	return nil, kubeconfig.ErrNotFound
}

// checkRoute validates a route by making a pool with it. It strips the name of the pool's option from the error.
func checkRoute(route etcdpool.Route) error {
	profile := etcdpool.Profile{Route: route, Policy: kubeconfig.Policy{AllowInsecureEtcd: true}}
	pool, err := etcdpool.New(etcdpool.Options{Credentials: noSecrets, Profile: profile})
	if err != nil {
		for range 3 { // the package, the option and its field
			err = cmp.Or(errors.Unwrap(err), err)
		}
		return err
	}
	pool.Close()
	return nil
}

// hostedPods are etcd members that run in the management cluster.
type hostedPods struct {
	Namespace string `json:"namespace"`
	Selector  string `json:"selector"`
	Port      int    `json:"port"`
}

// routeTo returns a route that reaches each hosted pod by a port-forward, since a Service's name does not resolve on
// the user's machine. Each pod's name is used as its member's node name.
func (m *management) routeTo(ctx context.Context, hosted hostedPods, serverName string) (etcdpool.Direct, error) {
	route := etcdpool.Direct{ServerName: serverName}
	var pods corev1.PodList
	if err := m.client.List(ctx, &pods, &client.ListOptions{Namespace: hosted.Namespace, Raw: &metav1.ListOptions{LabelSelector: hosted.Selector}}); err != nil {
		return route, remoteerr.New(remoteerr.Etcd, remoteerr.TunnelFailed, fmt.Errorf("listing the management cluster's pods in %s: %w", hosted.Namespace, err))
	}
	dialer, err := portforward.New(m.config)
	if err != nil {
		return route, err
	}
	byAddress := map[string]types.NamespacedName{}
	for i := range pods.Items {
		pod := &pods.Items[i]
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "Job" {
			continue
		}
		address := net.JoinHostPort(podHost(pod), strconv.Itoa(hosted.Port))
		byAddress[address] = client.ObjectKeyFromObject(pod)
		route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Node: pod.Name, Address: address})
	}
	route.Dial = func(ctx context.Context, _, address string) (net.Conn, error) {
		return dialer.Dial(ctx, byAddress[address], hosted.Port)
	}
	return route, nil
}

// podHost returns the pod's host name. Its member's certificate must have that name, unless a rule gives a serverName.
func podHost(pod *corev1.Pod) string {
	if pod.Spec.Hostname == "" || pod.Spec.Subdomain == "" {
		return pod.Name
	}
	return pod.Spec.Hostname + "." + pod.Spec.Subdomain + "." + pod.Namespace + ".svc"
}

const (
	noEtcdDeclared = "--no-etcd or --profiles says so"
	noEtcdObserved = "its API server is healthy, and it has no etcd Secret, etcd pod or control-plane Node"
)

// showsNoEtcd reports whether there is evidence that someone else runs the cluster's etcd, as a cloud provider does. A
// request that is not answered is no evidence, so it makes the result false.
func (f *fleet) showsNoEtcd(ctx context.Context, key types.NamespacedName) bool {
	route, inPods := f.plan(key).profile.Route.(etcdpool.PortForward)
	if !inPods || f.management == nil {
		return false
	}
	layout, usual := f.loader(key).Layout, kubeconfig.ClusterAPILayout(key)
	secrets := []types.NamespacedName{usual.EtcdCA.Secret, usual.EtcdClientCert.Secret}
	for _, item := range []kubeconfig.Item{layout.EtcdCA, layout.EtcdCAKey, layout.EtcdClientCert, layout.EtcdClientKey, layout.EtcdPassword} {
		if item.Secret.Name != "" && !slices.Contains(secrets, item.Secret) {
			return false // The user has named etcd Secrets for this cluster, so an etcd is expected.
		}
	}
	for _, secret := range secrets {
		if _, err := f.credentials.Read(ctx, kubeconfig.Request{Cluster: key, Secret: secret, Live: true}); !errors.Is(err, kubeconfig.ErrNotFound) {
			return false
		}
	}
	clientset, err := f.Clientset(ctx, key)
	if err != nil {
		return false
	}
	if _, err := askReadiness(ctx, clientset); err != nil {
		return false
	}
	for _, selector := range []string{route.Selector, "component=etcd", "app=etcd-proxy"} {
		pods, err := clientset.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil || len(pods.Items) > 0 {
			return false
		}
	}
	for _, role := range []string{"control-plane", "controlplane", "master", "etcd"} {
		nodes, err := clientset.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: "node-role.kubernetes.io/" + role})
		if err != nil || len(nodes.Items) > 0 {
			return false
		}
	}
	return true
}
