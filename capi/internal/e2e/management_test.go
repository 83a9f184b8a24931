//go:build e2e

package e2e

import (
	"embed"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

//go:embed testdata
var testdata embed.FS

// management is the management cluster: an API server, the garbage collector and Cluster API's programs.
type management struct {
	client.Client
	server   *testutil.APIServer
	programs []*program
}

func startManagement(t *testing.T) *management {
	scheme := runtime.NewScheme()
	kinds := runtime.NewSchemeBuilder(clientgoscheme.AddToScheme, apiextensionsv1.AddToScheme, clusterv1.AddToScheme, controlplanev1.AddToScheme)
	testutil.NoError(t, kinds.AddToScheme(scheme))
	m := &management{server: testutil.NewTestAPIServer(t, testutil.APIServerOptions{})}
	m.Client = testutil.Must(client.New(m.server.AdminConfig(), client.Options{Scheme: scheme}))

	names := []string{"core", "bootstrap", "controlplane"}
	m.installKinds(t, testdata, "testdata/provider.yaml")
	for _, name := range names {
		m.installKinds(t, manifestsOf(name), "crd/bases/*.yaml")
	}
	startChild(t, "kube-controller-manager", "--kubeconfig", m.kubeconfigFor(t, "collector", testutil.MastersGroup),
		"--controllers", "garbage-collector-controller", "--leader-elect=false", "--secure-port", "0")
	for i, name := range names {
		m.grantRole(t, name)
		p := startProgram(t, name, i, m.kubeconfigFor(t, name), m.server.CA)
		m.installWebhooks(t, p)
		m.programs = append(m.programs, p)
	}
	for _, p := range m.programs {
		p.awaitControllers(t)
	}
	return m
}

func manifestsOf(program string) fs.FS { return os.DirFS(inSandbox("manifests", program)) }

// read returns the objects in the files that match a pattern.
func read(t *testing.T, files fs.FS, pattern string) (objects []unstructured.Unstructured) {
	for _, name := range testutil.Must(fs.Glob(files, pattern)) {
		objects = append(objects, testutil.Must(yaml.ToUnstructured(testutil.Must(fs.ReadFile(files, name))))...)
	}
	if len(objects) == 0 {
		t.Fatalf("no file that matches %s has an object", pattern)
	}
	return objects
}

func as[T any](object unstructured.Unstructured) *T {
	typed := new(T)
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed); err != nil {
		panic(err)
	}
	return typed
}

// create makes the objects in a file of testdata.
func (m *management) create(t *testing.T, name string) {
	for _, object := range read(t, testdata, "testdata/"+name) {
		testutil.NoError(t, m.Create(t.Context(), &object, client.FieldValidation(metav1.FieldValidationStrict)))
	}
}

func (m *management) installKinds(t *testing.T, files fs.FS, pattern string) {
	for _, object := range read(t, files, pattern) {
		crd := as[apiextensionsv1.CustomResourceDefinition](object)
		// kustomize adds this label, which says which version of the kind meets Cluster API's contract.
		crd.Labels = map[string]string{clusterv1.GroupVersion.String(): clusterv1.GroupVersion.Version}
		testutil.NoError(t, m.Create(t.Context(), crd))
		testutil.Eventually(t, crd.Name+" is served", func() error {
			list := &unstructured.UnstructuredList{}
			list.SetAPIVersion(crd.Spec.Group + "/" + crd.Status.StoredVersions[0])
			list.SetKind(crd.Spec.Names.ListKind)
			return m.List(t.Context(), list)
		})
	}
}

// grantRole gives a program the role that Cluster API ships for it, and no more.
func (m *management) grantRole(t *testing.T, program string) {
	role := as[rbacv1.ClusterRole](read(t, manifestsOf(program), "rbac/role.yaml")[0])
	role.Name = program
	testutil.NoError(t, m.Create(t.Context(), role))
	testutil.NoError(t, m.Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: program},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: program},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: program}},
	}))
}

// installWebhooks points a program's webhooks at its port, since there are no Services.
func (m *management) installWebhooks(t *testing.T, p *program) {
	redirect := func(config *admissionv1.WebhookClientConfig) {
		*config = admissionv1.WebhookClientConfig{URL: new("https://" + p.webhooks + *config.Service.Path), CABundle: m.server.CA.CertPEM}
	}
	for _, object := range read(t, manifestsOf(p.name), "webhook/manifests.yaml") {
		object.SetName(p.name) // All three programs use the same names.
		if object.GetKind() == "MutatingWebhookConfiguration" {
			config := as[admissionv1.MutatingWebhookConfiguration](object)
			for i := range config.Webhooks {
				redirect(&config.Webhooks[i].ClientConfig)
			}
			testutil.NoError(t, m.Create(t.Context(), config))
		} else {
			config := as[admissionv1.ValidatingWebhookConfiguration](object)
			for i := range config.Webhooks {
				redirect(&config.Webhooks[i].ClientConfig)
			}
			testutil.NoError(t, m.Create(t.Context(), config))
		}
	}
}

// kubeconfigFor writes a user's kubeconfig, and returns its path.
func (m *management) kubeconfigFor(t *testing.T, user string, groups ...string) string {
	config := testutil.Kubeconfig{Server: m.server.URL(), CA: m.server.CA.CertPEM, Client: testutil.Must(m.server.CA.Client(user, groups...))}
	path := inSandbox("state", user+".kubeconfig")
	testutil.NoError(t, os.WriteFile(path, config.Bytes(), 0o600))
	return path
}

// inSandbox returns a path in the folder that hack/e2e has made.
func inSandbox(parts ...string) string {
	return filepath.Join(os.Getenv("E2E_DIR"), filepath.Join(parts...))
}

// startChild runs a program until the test ends.
func startChild(t *testing.T, name string, args ...string) {
	child, err := testutil.StartChild(name, args, inSandbox("state", name+".log"), nil)
	testutil.NoError(t, err)
	t.Cleanup(func() {
		select {
		case <-child.Exited():
			t.Errorf("%s has exited:\n%s", name, child.LogTail())
		default:
			child.Kill()
		}
	})
}
