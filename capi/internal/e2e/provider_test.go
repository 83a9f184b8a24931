//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/util"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// provider is an infrastructure provider. It makes a node for each LocalMachine, and destroys the node with it.
type provider struct {
	client client.Client
	// fail ends the life. A node that does not boot is not tried again.
	fail context.CancelCauseFunc

	mu      sync.Mutex
	made    int
	running map[string]node // by the name of the LocalMachine
}

func newLocalMachine() *unstructured.Unstructured {
	machine := &unstructured.Unstructured{}
	machine.SetAPIVersion("infrastructure.cluster.x-k8s.io/v1beta2")
	machine.SetKind("LocalMachine")
	return machine
}

func startProvider(t *testing.T, m *management, fail context.CancelCauseFunc) *provider {
	p := &provider{client: m, fail: fail, running: map[string]node{}}
	mgr := testutil.Must(manager.New(m.server.AdminConfig(), manager.Options{Metrics: metricsserver.Options{BindAddress: "0"}}))
	testutil.NoError(t, builder.ControllerManagedBy(mgr).For(newLocalMachine()).Complete(p))
	var stopped sync.WaitGroup
	stopped.Go(func() {
		fail(fmt.Errorf("the provider has stopped: %w", cmp.Or(mgr.Start(t.Context()), t.Context().Err())))
	})
	t.Cleanup(stopped.Wait)
	return p
}

func (p *provider) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	machine := newLocalMachine()
	if err := p.client.Get(ctx, req.NamespacedName, machine); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if machine.GetDeletionTimestamp() != nil {
		p.switchOff(ctx, req.Name)
		return reconcile.Result{}, p.client.Patch(ctx, machine, mergePatch(`{"metadata": {"finalizers": null}}`))
	}
	if provisioned, _, _ := unstructured.NestedBool(machine.Object, "status", "initialization", "provisioned"); provisioned {
		return reconcile.Result{}, nil
	}
	owner, err := util.GetOwnerMachine(ctx, p.client, metav1.ObjectMeta{Namespace: req.Namespace, OwnerReferences: machine.GetOwnerReferences()})
	if err != nil {
		return reconcile.Result{}, err
	}
	if owner == nil || owner.Spec.Bootstrap.DataSecretName == nil {
		return reconcile.Result{RequeueAfter: time.Second}, nil
	}
	if err := p.provision(ctx, machine, owner); err != nil {
		p.fail(fmt.Errorf("provisioning %s: %w", req.Name, err))
		return reconcile.Result{}, reconcile.TerminalError(err)
	}
	return reconcile.Result{}, nil
}

func mergePatch(format string, args ...any) client.Patch {
	return client.RawPatch(types.MergePatchType, fmt.Appendf(nil, format, args...))
}

func (p *provider) provision(ctx context.Context, machine *unstructured.Unstructured, owner *clusterv1.Machine) error {
	secret := &corev1.Secret{}
	if err := p.client.Get(ctx, client.ObjectKey{Namespace: owner.Namespace, Name: *owner.Spec.Bootstrap.DataSecretName}, secret); err != nil {
		return err
	}
	n := p.allocate(machine.GetName())
	identity := mergePatch(`{"metadata": {"finalizers": ["e2e.invalid/node"]}, "spec": {"providerID": "e2e://%s"}}`, n.name())
	if err := p.client.Patch(ctx, machine, identity); err != nil {
		return err
	}
	if err := n.do(ctx, "start", strings.TrimPrefix(owner.Spec.Version, "v")); err != nil {
		return err
	}
	if err := cloudInit(ctx, n, secret.Data["value"]); err != nil {
		return err
	}
	return p.client.Status().Patch(ctx, machine, mergePatch(`{"status": {"initialization": {"provisioned": true}}}`))
}

// cloudInit does the part of cloud-init's work that kubeadm's bootstrap data asks for.
func cloudInit(ctx context.Context, n node, data []byte) error {
	var config struct {
		Files    []struct{ Path, Permissions, Content string } `json:"write_files"`
		Commands []string                                      `json:"runcmd"`
	}
	if err := yaml.Unmarshal(data, &config); err != nil {
		return err
	}
	root, err := n.root()
	if err != nil {
		return err
	}
	for _, file := range config.Files {
		mode, err := strconv.ParseUint(cmp.Or(file.Permissions, "0644"), 8, 32)
		if err != nil {
			return err
		}
		if err := os.MkdirAll(root+filepath.Dir(file.Path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(root+file.Path, []byte(file.Content), os.FileMode(mode)); err != nil {
			return err
		}
	}
	return n.do(ctx, "run", "sh", "-c", strings.Join(config.Commands, "\n"))
}

func (p *provider) allocate(machine string) node {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.made++
	p.running[machine] = node(p.made)
	return node(p.made)
}

// switchOff cuts the power of a machine's node, if it still has any.
func (p *provider) switchOff(ctx context.Context, machine string) {
	p.mu.Lock()
	n, on := p.running[machine]
	delete(p.running, machine)
	p.mu.Unlock()
	if !on {
		return
	}
	if err := n.do(ctx, "stop"); err != nil {
		p.fail(err)
	}
}

// nodes returns the nodes that have power, oldest first.
func (p *provider) nodes() []node {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Sorted(maps.Values(p.running))
}

// machineOn returns the name that a node's Machine and LocalMachine share.
func (p *provider) machineOn(n node) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	for machine, its := range p.running {
		if its == n {
			return machine
		}
	}
	return ""
}
