package testutil

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// KubeconfigSecret returns Cluster API's Secret <cluster>-kubeconfig.
func KubeconfigSecret(cluster types.NamespacedName, k Kubeconfig) *corev1.Secret {
	return clusterSecret(cluster, "kubeconfig", map[string][]byte{"value": k.Bytes()})
}

// TLSSecret returns Cluster API's Secret <cluster>-<purpose> with tls.crt and,
// unless keyPEM is nil, tls.key. Purposes are "etcd" and "apiserver-etcd-client".
func TLSSecret(cluster types.NamespacedName, purpose string, certPEM, keyPEM []byte) *corev1.Secret {
	data := map[string][]byte{corev1.TLSCertKey: bytes.Clone(certPEM)}
	if keyPEM != nil {
		data[corev1.TLSPrivateKeyKey] = bytes.Clone(keyPEM)
	}
	return clusterSecret(cluster, purpose, data)
}

func clusterSecret(cluster types.NamespacedName, purpose string, data map[string][]byte) *corev1.Secret {
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: cluster.Namespace,
			Name:      cluster.Name + "-" + purpose,
			Labels:    map[string]string{"cluster.x-k8s.io/cluster-name": cluster.Name},
		},
		Type: "cluster.x-k8s.io/secret",
		Data: data,
	}
}

// A SecretStore stands in for a management cluster: a client.Reader of Secrets,
// in memory. It copies Secrets on the way in and out.
type SecretStore struct {
	mu      sync.Mutex
	secrets map[types.NamespacedName]*corev1.Secret
	reads   map[types.NamespacedName]int
	version int
	err     error
}

var _ client.Reader = (*SecretStore)(nil)

// NewSecretStore returns a store that holds secrets.
func NewSecretStore(secrets ...*corev1.Secret) *SecretStore {
	s := &SecretStore{secrets: map[types.NamespacedName]*corev1.Secret{}, reads: map[types.NamespacedName]int{}}
	s.Set(secrets...)
	return s
}

// Set creates or replaces Secrets in one step, each with a new resource version.
func (s *SecretStore) Set(secrets ...*corev1.Secret) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, secret := range secrets {
		s.version++
		stored := secret.DeepCopy()
		stored.ResourceVersion = strconv.Itoa(s.version)
		s.secrets[client.ObjectKeyFromObject(stored)] = stored
	}
}

// Delete removes the Secrets with these namespaces and names.
func (s *SecretStore) Delete(secrets ...*corev1.Secret) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, secret := range secrets {
		delete(s.secrets, client.ObjectKeyFromObject(secret))
	}
}

// Fail makes every read return err, until it is called with nil.
func (s *SecretStore) Fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
}

// Reads returns how often Get was called, whatever the outcome, for Secrets with
// these names or, with no names, for any.
func (s *SecretStore) Reads(names ...string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	total := 0
	for key, n := range s.reads {
		if len(names) == 0 || slices.Contains(names, key.Name) {
			total += n
		}
	}
	return total
}

// Get reads into a *corev1.Secret, or returns Kubernetes' NotFound error.
func (s *SecretStore) Get(ctx context.Context, key client.ObjectKey, obj client.Object, _ ...client.GetOption) error {
	into, ok := obj.(*corev1.Secret)
	if !ok {
		return fmt.Errorf("get %T: the store holds only Secrets", obj)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reads[key]++
	if err := cmp.Or(ctx.Err(), s.err); err != nil {
		return err
	}
	secret, ok := s.secrets[key]
	if !ok {
		return apierrors.NewNotFound(corev1.Resource("secrets"), key.Name)
	}
	secret.DeepCopyInto(into)
	return nil
}

// List reads into a *corev1.SecretList, by namespace and labels.
func (s *SecretStore) List(ctx context.Context, list client.ObjectList, opts ...client.ListOption) error {
	into, ok := list.(*corev1.SecretList)
	if !ok {
		return fmt.Errorf("list %T: the store holds only Secrets", list)
	}
	o := new(client.ListOptions).ApplyOptions(opts)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := cmp.Or(ctx.Err(), s.err); err != nil {
		return err
	}
	into.Items = nil
	for key, secret := range s.secrets {
		if (o.Namespace == "" || o.Namespace == key.Namespace) &&
			(o.LabelSelector == nil || o.LabelSelector.Matches(labels.Set(secret.Labels))) {
			into.Items = append(into.Items, *secret.DeepCopy())
		}
	}
	slices.SortFunc(into.Items, func(a, b corev1.Secret) int {
		return cmp.Or(strings.Compare(a.Namespace, b.Namespace), strings.Compare(a.Name, b.Name))
	})
	return nil
}
