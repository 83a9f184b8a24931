package main

import "os"

// machine is what the command learns from where it runs.
type machine struct {
	getenv func(string) string
	// pkiDirs are where control-plane nodes keep their certificates.
	pkiDirs []string
	// etcd is where such a node's own member listens.
	etcd string
}

func thisMachine() machine {
	return machine{
		getenv:  os.Getenv,
		pkiDirs: []string{"/etc/kubernetes/pki", "/var/lib/rancher/rke2/server/tls", "/var/lib/rancher/k3s/server/tls"},
		etcd:    "127.0.0.1:2379",
	}
}
