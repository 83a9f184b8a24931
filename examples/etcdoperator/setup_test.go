package main

import (
	"testing"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/pooltest"
)

// setUp returns a cluster with the example's manifests and no member, an administrator's client, and the operator's config.
func setUp(t *testing.T) (*pooltest.Cluster, client.Client, *rest.Config) {
	c := pooltest.New(t, pooltest.Options{Pods: true, PlainHTTP: true, Key: client.ObjectKey{Namespace: "default", Name: "store"}})
	c.Apply("config/*.yaml")
	kube, err := client.New(c.RESTConfig(), client.Options{})
	check(t, err)
	config := c.RESTConfig()
	config.Impersonate.UserName = "system:serviceaccount:default:etcdoperator"
	return c, kube, config
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
