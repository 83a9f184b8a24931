package kubeconfig_test

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func ExampleLoader_API() {
	token := "first"
	// In an operator: kubeconfig.Secrets{Reader: mgr.GetAPIReader()}.
	source := kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
		return map[string][]byte{"value": []byte(`
clusters: [{name: prod, cluster: {server: "https://prod.example:6443/"}}]
users:    [{name: admin, user: {token: ` + token + `}}]
contexts: [{name: prod, context: {cluster: prod, user: admin}}]
`)}, nil
	})
	cluster := types.NamespacedName{Namespace: "fleet", Name: "prod"}
	loader := kubeconfig.Loader{Source: source, Cluster: cluster, Layout: kubeconfig.ClusterAPILayout(cluster)}

	api, err := loader.API(context.Background(), nil)
	if err != nil {
		panic(err)
	}
	fmt.Println(api)
	fmt.Println(api.RESTConfig().Host)

	for _, token = range []string{"first", "second"} {
		next, err := loader.API(context.Background(), api)
		if err != nil {
			panic(err)
		}
		fmt.Println("changed:", next != api, "keep connections:", next.SameButToken(api))
	}
	// Output:
	// API credentials from Secret fleet/prod-kubeconfig, key "value"
	// https://prod.example:6443
	// changed: false keep connections: true
	// changed: true keep connections: true
}

func ExampleSigner() {
	ca := issue("etcd-ca", nil, asCA) // Its key could be in an HSM.
	loader := kubeconfig.Loader{
		Layout: kubeconfig.Layout{EtcdCA: kubeconfig.Item{Data: []byte(ca.crt())}},
		Certificate: kubeconfig.CertificateOptions{
			Signer: func(_ context.Context, req kubeconfig.SigningRequest) ([]byte, error) {
				der, err := x509.CreateCertificate(rand.Reader, req.Template, ca.cert, req.Template.PublicKey, ca.signer)
				return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), err
			},
		},
	}
	etcd, err := loader.Etcd(context.Background(), nil)
	if err != nil {
		panic(err)
	}
	leaf := etcd.ClientCertificate().Leaf
	fmt.Println(leaf.Subject, "issued by", leaf.Issuer)
	// Output: CN=etcdpool issued by CN=etcd-ca
}

func ExampleLayout_Secrets() {
	fmt.Println(kubeconfig.ClusterAPILayout(types.NamespacedName{Namespace: "fleet", Name: "prod"}).Secrets())
	// Output: [fleet/prod-kubeconfig fleet/prod-etcd fleet/prod-apiserver-etcd-client]
}

func ExampleErrNotFound() {
	cluster := types.NamespacedName{Namespace: "fleet", Name: "prod"}
	loader := kubeconfig.Loader{
		Layout: kubeconfig.ClusterAPILayout(cluster),
		Source: kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
			return nil, kubeconfig.ErrNotFound
		}),
	}
	_, err := loader.Etcd(context.Background(), nil)
	fmt.Println(errors.Is(err, kubeconfig.ErrNotFound))
	fmt.Println(err)
	// Output:
	// true
	// cannot reach etcd (CredentialsMissing): Secret fleet/prod-etcd, key "tls.crt": the Secret does not exist; create it, or wait until the cluster's provider has
}
