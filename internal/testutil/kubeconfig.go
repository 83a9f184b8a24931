package testutil

import (
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// A Kubeconfig describes a kubeconfig with one context. Take a working one from
// [Cluster.Kubeconfig] and change the field under test.
type Kubeconfig struct {
	Server        string   // URL
	CA            []byte   // PEM
	Client        *KeyPair // may be nil
	Token         string
	ProxyURL      string
	TLSServerName string
}

// Bytes renders the kubeconfig as YAML.
func (k Kubeconfig) Bytes() []byte { return Must(clientcmd.Write(k.config())) }

// RESTConfig returns what client-go makes of the kubeconfig, with no rate limit.
// It panics if client-go rejects it.
func (k Kubeconfig) RESTConfig() *rest.Config {
	config := Must(clientcmd.NewDefaultClientConfig(k.config(), &clientcmd.ConfigOverrides{}).ClientConfig())
	config.QPS = -1
	return config
}

func (k Kubeconfig) config() clientcmdapi.Config {
	user := &clientcmdapi.AuthInfo{Token: k.Token}
	if k.Client != nil {
		user.ClientCertificateData, user.ClientKeyData = k.Client.CertPEM, k.Client.KeyPEM
	}
	return clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"cluster": {
			Server:                   k.Server,
			CertificateAuthorityData: k.CA,
			ProxyURL:                 k.ProxyURL,
			TLSServerName:            k.TLSServerName,
		}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"user": user},
		Contexts:       map[string]*clientcmdapi.Context{"user@cluster": {Cluster: "cluster", AuthInfo: "user"}},
		CurrentContext: "user@cluster",
	}
}
