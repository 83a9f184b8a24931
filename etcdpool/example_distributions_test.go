package etcdpool_test

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func secretKey(namespace, name, key string) kubeconfig.Item {
	return kubeconfig.Item{Secret: types.NamespacedName{Namespace: namespace, Name: name}, Key: key}
}

// behindService also reaches each member at the URL that it advertises.
func behindService(address string) etcdpool.Direct {
	return etcdpool.Direct{Endpoints: []etcdpool.Endpoint{{Address: address}}, Discover: true}
}

func directTo(addresses ...string) etcdpool.Direct {
	var route etcdpool.Direct
	for _, address := range addresses {
		route.Endpoints = append(route.Endpoints, etcdpool.Endpoint{Address: address})
	}
	return route
}

// kamajiProfile takes the endpoints and the three items from a DataStore's
// spec. An item that the DataStore gives inline is kubeconfig.Item{Data: ...}.
// Tenants that share a DataStore share its members.
func kamajiProfile(endpoints []string, ca, cert, key kubeconfig.Item) etcdpool.Profile {
	return etcdpool.Profile{
		Route: directTo(endpoints...),
		Layout: func(tenant types.NamespacedName) kubeconfig.Layout {
			return kubeconfig.Layout{
				// The key "admin.svc" has the address of the tenant's Service.
				Kubeconfig: secretKey(tenant.Namespace, tenant.Name+"-admin-kubeconfig", "admin.conf"),
				EtcdCA:     ca, EtcdClientCert: cert, EtcdClientKey: key,
			}
		},
	}
}

// k0smotronProfile is for a hosted control plane, whose Secrets have Cluster
// API's names. The Service leads to any member.
func k0smotronProfile(cluster types.NamespacedName) etcdpool.Profile {
	return etcdpool.Profile{Route: behindService(fmt.Sprintf("kmc-%s-etcd.%s.svc:2379", cluster.Name, cluster.Namespace))}
}

// etcdadmProfile takes the machines' addresses. <cluster>-etcd has no key, so
// the pair in <cluster>-apiserver-etcd-client is presented.
func etcdadmProfile(endpoints ...string) etcdpool.Profile {
	return etcdpool.Profile{
		Route: directTo(endpoints...),
		Layout: func(cluster types.NamespacedName) kubeconfig.Layout {
			layout := kubeconfig.ClusterAPILayout(cluster)
			layout.Kubeconfig, layout.EtcdCAKey = kubeconfig.Item{}, kubeconfig.Item{}
			return layout
		},
	}
}

// druidProfile takes the Secrets that an Etcd names in spec.etcd.clientUrlTls.
// caKey is the dataKey of tlsCASecretRef, "ca.crt" by default.
func druidProfile(etcd types.NamespacedName, caSecret, caKey, clientSecret string) etcdpool.Profile {
	return etcdpool.Profile{
		Route: behindService(fmt.Sprintf("%s-client.%s.svc:2379", etcd.Name, etcd.Namespace)),
		Layout: func(types.NamespacedName) kubeconfig.Layout {
			return kubeconfig.Layout{
				EtcdCA:         secretKey(etcd.Namespace, caSecret, caKey),
				EtcdClientCert: secretKey(etcd.Namespace, clientSecret, "tls.crt"),
				EtcdClientKey:  secretKey(etcd.Namespace, clientSecret, "tls.key"),
			}
		},
	}
}

// certManagerProfile takes the secretName of a Certificate with the usage
// "client auth".
func certManagerProfile(secret string, endpoints ...string) etcdpool.Profile {
	return etcdpool.Profile{
		Route: directTo(endpoints...),
		Layout: func(cluster types.NamespacedName) kubeconfig.Layout {
			return kubeconfig.Layout{
				EtcdCA:         secretKey(cluster.Namespace, secret, "ca.crt"),
				EtcdClientCert: secretKey(cluster.Namespace, secret, "tls.crt"),
				EtcdClientKey:  secretKey(cluster.Namespace, secret, "tls.key"),
			}
		},
	}
}

// One pool serves a mixed fleet: ProfileFor says where each cluster keeps its
// credentials and how its etcd is reached.
func Example_distributions() {
	pool, err := etcdpool.New(etcdpool.Options{
		// In an operator: kubeconfig.Secrets{Reader: mgr.GetAPIReader()}. This
		// source is empty, so each error shows where the pool has looked.
		Credentials: kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) {
			return nil, kubeconfig.ErrNotFound
		}),
		// An operator would go by the cluster's own object, not by its name.
		ProfileFor: func(_ context.Context, cluster types.NamespacedName) (etcdpool.Profile, error) {
			switch cluster.Name {
			case "rke2":
				return etcdpool.RKE2(), nil
			case "k3s":
				return etcdpool.K3s(), nil
			case "eks":
				return etcdpool.Profile{NoEtcd: true}, nil
			case "kamaji":
				return kamajiProfile([]string{"etcd-0.etcd.kamaji-system.svc:2379"},
					secretKey("kamaji-system", "etcd-certs", "ca.crt"),
					secretKey("kamaji-system", "root-client-certs", "tls.crt"),
					secretKey("kamaji-system", "root-client-certs", "tls.key")), nil
			case "k0smotron":
				return k0smotronProfile(cluster), nil
			case "etcdadm":
				return etcdadmProfile("https://192.0.2.1:2379"), nil
			case "druid":
				return druidProfile(cluster, "ca-etcd", "bundle.crt", "etcd-client"), nil
			case "cert-manager":
				return certManagerProfile("etcd-client-tls", "etcd.example.com:2379"), nil
			default:
				return etcdpool.Kubeadm(), nil
			}
		},
	})
	if err != nil {
		panic(err)
	}
	defer pool.Close()

	for _, name := range []string{"eks", "kamaji", "k0smotron", "etcdadm", "druid", "cert-manager"} {
		_, err := pool.Etcd(context.Background(), types.NamespacedName{Namespace: "fleet", Name: name})
		if failure, ok := remoteerr.Find(err); ok {
			fmt.Printf("%s: %v\n", name, failure.Err)
		}
	}
	// Output:
	// eks: its profile says that it has no etcd
	// kamaji: Secret kamaji-system/etcd-certs, key "ca.crt": the Secret does not exist; create it, or wait until the cluster's provider has
	// k0smotron: Secret fleet/k0smotron-etcd, key "tls.crt": the Secret does not exist; create it, or wait until the cluster's provider has
	// etcdadm: Secret fleet/etcdadm-etcd, key "tls.crt": the Secret does not exist; create it, or wait until the cluster's provider has
	// druid: Secret fleet/ca-etcd, key "bundle.crt": the Secret does not exist; create it, or wait until the cluster's provider has
	// cert-manager: Secret fleet/etcd-client-tls, key "ca.crt": the Secret does not exist; create it, or wait until the cluster's provider has
}
