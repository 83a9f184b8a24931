package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goetcdpool/go-etcdpool/bench/standin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const (
	serveCommand = "serve"
	// likeStandIns is a flag of that command. It gives clients the RSA keys, the
	// objects and the growing revision that they get from stand-ins.
	likeStandIns = "-like-stand-ins"
	members      = standin.Members
)

// clusterCRD is as much of Cluster API's Cluster as its ClusterCache needs.
const clusterCRD = `{
"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
"metadata": {"name": "clusters.cluster.x-k8s.io"},
"spec": {"group": "cluster.x-k8s.io", "scope": "Namespaced", "names": {"kind": "Cluster", "plural": "clusters"},
  "versions": [{"name": "v1beta2", "served": true, "storage": true,
    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`

// Servers is the child's side of the control API, which is net/rpc over two
// pipes. The parent makes one call at a time. One API server plays both the
// management cluster, reached directly, and the workload clusters, reached
// through relays that are called endpoints here.
type Servers struct {
	cluster   *testutil.Cluster
	endpoints []*testutil.Relay
	// user, if set, replaces the kubeconfigs' client certificate.
	user *testutil.KeyPair
}

// Setup is what a client needs to know about the servers.
type Setup struct {
	Host                    string
	CA, AdminCert, AdminKey []byte
	AdminToken              string
	EtcdCA, EtcdCAKey       []byte
	EtcdCert, EtcdKey       []byte
	Nodes                   []string
}

// Endpoint is one address of the workload API server.
type Endpoint struct {
	Index      int
	URL        string
	Kubeconfig []byte
}

// Fault replaces a relay's faults. Its zero switches heal the relay.
type Fault struct {
	// Index is that of an endpoint or, with Kubelet, of a node.
	Index               int
	Kubelet             bool
	RTT, Setup          time.Duration
	Freeze, Refuse, Cut bool
}

// Sockets counts connections at the endpoints.
type Sockets struct{ Accepted, Open int }

// serve runs the servers until the parent closes its pipes or dies.
func serve(ctx context.Context, flags []string) error {
	imitates := slices.Contains(flags, likeStandIns)
	etcdCA, err := testutil.NewCA(testutil.CertOptions{CommonName: "etcd-ca", RSA: imitates})
	if err != nil {
		return err
	}
	cluster, err := testutil.NewCluster(ctx, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: members, CA: etcdCA}})
	if err != nil {
		return err
	}
	s, stop := &Servers{cluster: cluster}, func() {}
	err = installCRD(ctx, cluster.API)
	if err == nil && imitates {
		err = s.imitateStandIns(ctx)
		stop = background(ctx, s.keepWriting)
	}
	if err == nil {
		err = serveParent(s)
	}
	stop()
	return errors.Join(err, cluster.Close())
}

func installCRD(ctx context.Context, api *testutil.APIServer) error {
	client := api.Client.Discovery().RESTClient()
	if err := client.Post().AbsPath("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").
		SetHeader("Content-Type", "application/json").Body([]byte(clusterCRD)).Do(ctx).Error(); err != nil {
		return fmt.Errorf("creating the Cluster CRD: %w", err)
	}
	return await(ctx, "the Cluster CRD", func() error {
		return client.Get().AbsPath("/apis/cluster.x-k8s.io/v1beta2").Do(ctx).Error()
	})
}

// Setup describes the servers.
func (s *Servers) Setup(_ struct{}, out *Setup) error {
	admin, ca := s.cluster.API.AdminConfig(), s.cluster.Etcd.CA()
	client, err := ca.Client("limit")
	if err != nil {
		return err
	}
	*out = Setup{
		Host: admin.Host, CA: admin.CAData, AdminCert: admin.CertData, AdminKey: admin.KeyData, AdminToken: admin.BearerToken,
		EtcdCA: ca.CertPEM, EtcdCAKey: ca.KeyPEM, EtcdCert: client.CertPEM, EtcdKey: client.KeyPEM,
	}
	for _, node := range s.cluster.Nodes() {
		out.Nodes = append(out.Nodes, node.Name)
	}
	return nil
}

// NewEndpoint adds an endpoint. The older ones go on working.
func (s *Servers) NewEndpoint(_ struct{}, out *Endpoint) error {
	relay, err := s.cluster.MoveEndpoint()
	if err != nil {
		return err
	}
	config := s.cluster.Kubeconfig()
	config.Client = cmp.Or(s.user, config.Client)
	*out = Endpoint{Index: len(s.endpoints), URL: relay.URL(), Kubeconfig: config.Bytes()}
	s.endpoints = append(s.endpoints, relay)
	return nil
}

// Set applies a Fault.
func (s *Servers) Set(f Fault, _ *struct{}) error { //nolint:unparam // net/rpc needs the error.
	var relay *testutil.Relay
	if f.Kubelet {
		relay = s.cluster.Node(f.Index).Kubelet.Relay
	} else {
		relay = s.endpoints[f.Index]
	}
	relay.Heal()
	relay.Delay(f.RTT / 2)
	relay.DelaySetup(f.Setup)
	if f.Freeze {
		relay.Freeze()
	}
	if f.Refuse {
		relay.Refuse()
	}
	if f.Cut {
		relay.Cut()
	}
	return nil
}

// Sockets adds the counts of all endpoints.
func (s *Servers) Sockets(_ struct{}, out *Sockets) error { //nolint:unparam // net/rpc needs the error.
	for _, relay := range s.endpoints {
		out.Accepted += relay.Accepted()
		out.Open += relay.Open()
	}
	return nil
}

// Requests counts the workload clusters' API requests so far, by verb and resource.
func (s *Servers) Requests(_ struct{}, out *map[string]int) error { //nolint:unparam // net/rpc needs the error.
	*out = map[string]int{}
	for _, r := range s.cluster.API.Requests(testutil.Request{User: s.cluster.User}) {
		what := r.Resource
		if what == "" {
			what, _, _ = strings.Cut(r.URI, "?")
		}
		(*out)[r.Verb+" "+what]++
	}
	return nil
}
