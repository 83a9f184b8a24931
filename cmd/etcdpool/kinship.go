package main

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"path/filepath"
	"slices"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// This file makes sure that --cluster-kubeconfig and etcd's certificates are of one cluster. etcd does not know which
// Kubernetes it serves, so the evidence is Kubernetes' own CA, which every distribution keeps beside etcd's folder.

// doubtKinship returns why the etcd that has this CA may not be the kubeconfig's, or nil. named is set if the user has
// chosen that etcd on this command line, which settles the matter unless the evidence is against it.
func doubtKinship(ctx context.Context, config kubeconfig.Item, etcdCA string, named bool) error {
	file, own := kubernetesCA(ctx, etcdCA)
	trusted := trustedBy(config)
	switch {
	case own != nil && slices.ContainsFunc(trusted, func(ca *x509.Certificate) bool {
		return bytes.Equal(ca.RawSubjectPublicKeyInfo, own.RawSubjectPublicKeyInfo) // A renewed CA keeps its key.
	}):
		return nil
	case own != nil && len(trusted) > 0:
		return fmt.Errorf("%s does not trust %s, so it seems to be another cluster's than etcd's certificates", config.Origin, file)
	case !named:
		return fmt.Errorf("nothing shows that %s is for the etcd of this machine or of ETCDCTL_*", config.Origin)
	default:
		return nil
	}
}

// kubernetesCA returns the CA of the API server that belongs with an etcd CA's file, or nil. It is the first certificate
// in its file: any further ones are its issuers, which other clusters may share.
func kubernetesCA(ctx context.Context, etcdCA string) (file string, _ *x509.Certificate) {
	dir, err := filepath.Abs(filepath.Dir(etcdCA))
	if etcdCA == "" || err != nil || filepath.Base(dir) != "etcd" {
		return "", nil
	}
	for _, layout := range pkiLayouts {
		file := filepath.Join(filepath.Dir(dir), layout.ca+".crt")
		if chain := readCertificates(ctx, file); len(chain) > 0 {
			return file, chain[0]
		}
	}
	return "", nil
}

// readCertificates returns nil if the file holds none, or cannot be read.
func readCertificates(ctx context.Context, file string) []*x509.Certificate {
	data, _ := readFile(ctx, file)
	certificates, _ := cert.ParseCertsPEM(data)
	return certificates
}

// trustedBy returns the CAs of a kubeconfig's context in use. It does without a Loader, which refuses a kubeconfig
// whose client certificate has expired.
func trustedBy(item kubeconfig.Item) []*x509.Certificate {
	config, err := clientcmd.Load(item.Data)
	if err != nil {
		return nil
	}
	cluster := config.Clusters[contextInUse(config).Cluster]
	if cluster == nil {
		return nil
	}
	certificates, _ := cert.ParseCertsPEM(cluster.CertificateAuthorityData)
	return certificates
}
