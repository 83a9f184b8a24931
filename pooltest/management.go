package pooltest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// NewManagement starts a kube-apiserver on which to run your own manager, and returns an
// administrator's config for it. Call [Cluster.Publish] for each cluster that the manager
// is to reach. The kube-apiserver program is found as for Options.APIServer, and no
// switch affects this server.
//
// manifests are YAML or JSON files, or patterns such as "config/crd/*.yaml". Their
// objects are created in order, in the namespace "default" unless they name one.
// When NewManagement returns, the kinds of the CRDs among them are served.
//
// Two managers in one test need controller-runtime's SkipNameValidation.
func NewManagement(t testing.TB, manifests ...string) *rest.Config {
	t.Helper()
	objects := mustReadManifests(t, manifests)
	config := testutil.NewTestAPIServer(t, testutil.APIServerOptions{}).AdminConfig()
	createAll(t, config, metav1.NamespaceDefault, objects)
	return config
}

// Apply creates the objects of manifests in the cluster's own API server, as [NewManagement] does in its server. With
// Options.Pods, those that name no namespace go to Key's.
func (c *Cluster) Apply(manifests ...string) {
	c.t.Helper()
	if c.kube == nil {
		c.t.Fatal("pooltest: Apply needs a cluster with an API server")
	}
	namespace := metav1.NamespaceDefault
	if c.options.Pods {
		namespace = c.Key.Namespace
	}
	createAll(c.t, c.RESTConfig(), namespace, mustReadManifests(c.t, manifests))
}

func mustReadManifests(t testing.TB, patterns []string) []*unstructured.Unstructured {
	t.Helper()
	objects, err := readManifests(patterns)
	if err != nil {
		t.Fatalf("pooltest: %v", err)
	}
	return objects
}

func createAll(t testing.TB, config *rest.Config, namespace string, objects []*unstructured.Unstructured) {
	t.Helper()
	admin := connect(t, config)
	ctx, cancel := bounded(context.Background())
	defer cancel()
	for _, object := range objects {
		if object.GetNamespace() == "" {
			object.SetNamespace(namespace) // The server clears it for a kind that has none.
		}
		if err := admin.Create(ctx, object, client.FieldValidation(metav1.FieldValidationStrict)); err != nil {
			t.Fatalf("pooltest: create the %s %q: %v", object.GetKind(), object.GetName(), err)
		}
		if object.GetKind() == "CustomResourceDefinition" {
			awaitKind(ctx, t, admin, object)
		}
	}
}

func awaitKind(ctx context.Context, t testing.TB, admin client.Client, crd *unstructured.Unstructured) {
	t.Helper()
	// The server has accepted the CRD, so these fields are there.
	group, _, _ := unstructured.NestedString(crd.Object, "spec", "group")
	kind, _, _ := unstructured.NestedString(crd.Object, "spec", "names", "kind")
	testutil.Eventually(t, "the kind "+kind+" is served", func() error {
		mapping, err := admin.RESTMapper().RESTMapping(schema.GroupKind{Group: group, Kind: kind})
		if err != nil {
			return err
		}
		list := &metav1.PartialObjectMetadataList{}
		list.SetGroupVersionKind(mapping.GroupVersionKind)
		return admin.List(ctx, list)
	})
}

func readManifests(patterns []string) (objects []*unstructured.Unstructured, err error) {
	for _, pattern := range patterns {
		paths, err := filepath.Glob(pattern)
		if err != nil {
			return nil, fmt.Errorf("the manifest %q: %w", pattern, err)
		}
		if len(paths) == 0 {
			return nil, fmt.Errorf("no file matches the manifest %q", pattern)
		}
		for _, path := range paths {
			more, err := readManifest(path)
			if err != nil {
				return nil, fmt.Errorf("read %s: %w", path, err)
			}
			objects = append(objects, more...)
		}
	}
	return objects, nil
}

func readManifest(path string) (objects []*unstructured.Unstructured, err error) {
	text, err := os.ReadFile(filepath.Clean(path))
	if err != nil {
		return nil, err
	}
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); ; {
		var object *unstructured.Unstructured
		switch err := decoder.Decode(&object); {
		case errors.Is(err, io.EOF):
			return objects, nil
		case err != nil:
			return nil, err
		case object != nil: // A document may hold only comments.
			objects = append(objects, object)
		}
	}
}

// connect returns a client whose sockets close with the test.
func connect(t testing.TB, config *rest.Config) client.Client {
	t.Helper()
	httpClient, err := rest.HTTPClientFor(config)
	testutil.NoError(t, err)
	t.Cleanup(func() { utilnet.CloseIdleConnectionsFor(httpClient.Transport) })
	c, err := client.New(config, client.Options{HTTPClient: httpClient})
	testutil.NoError(t, err)
	return c
}

// Secrets returns copies of the cluster's Secrets as they are now, in Cluster API's layout. To keep the
// Secrets of a pool of your own up to date as switches change them, use [Cluster.Publish] or [Cluster.Credentials].
func (c *Cluster) Secrets() (secrets []corev1.Secret) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.secrets)) {
		secrets = append(secrets, *c.secrets[name].DeepCopy())
	}
	return secrets
}

// Publish writes the cluster's Secrets to a management cluster, such as that of
// [NewManagement] or envtest, and again whenever a switch changes them. It creates
// their namespace if need be. A manager there reaches the cluster as Key, with
// kcpadapter.NewPool and no options. If the cluster has no API server, or has Options.Auth or PlainHTTP, the
// manager's pool needs [Cluster.ProfileFor] too.
//
// Faults affect that manager's pool as they do c.Pool, but switches wait only for c.Pool.
func (c *Cluster) Publish(management *rest.Config) {
	c.t.Helper()
	defer c.beginSwitch()()
	if management == nil {
		c.t.Fatal("pooltest: Publish needs a management cluster's config, as from NewManagement")
	}
	to := connect(c.t, management)
	ctx, cancel := bounded(context.Background())
	defer cancel()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.Key.Namespace}}
	testutil.NoError(c.t, client.IgnoreAlreadyExists(to.Create(ctx, namespace)))
	c.management = append(c.management, to)
	for _, secret := range c.Secrets() {
		c.write(to, &secret)
	}
}

// store gives a new or changed Secret to the pool, and to the management clusters.
func (c *Cluster) store(secret *corev1.Secret) {
	c.t.Helper()
	c.change(func() { c.secrets[secret.Name] = secret })
	c.fleet.secrets.Set(secret)
	for _, to := range c.management {
		c.write(to, secret)
	}
	c.fleet.refresh(c.Key)
}

// write creates or patches a Secret. It leaves alone what others have added to the Secret, such as owners.
func (c *Cluster) write(to client.Client, secret *corev1.Secret) {
	c.t.Helper()
	ctx, cancel := bounded(context.Background())
	defer cancel()
	err := to.Patch(ctx, secret.DeepCopy(), client.Merge)
	if apierrors.IsNotFound(err) {
		err = to.Create(ctx, secret.DeepCopy())
	}
	testutil.NoError(c.t, err)
}
