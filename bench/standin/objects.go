package standin

import (
	_ "embed"
	"errors"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/yaml"
)

var (
	//go:embed node.yaml
	nodeTemplate string
	//go:embed pod.yaml
	podTemplate string
)

func nodeName(member int) string    { return "cp-" + strconv.Itoa(member+1) }
func nodeAddress(member int) string { return "192.0.2." + strconv.Itoa(member+1) }

// objects are the same in all clusters, and never change.
type objects struct {
	nodes []corev1.Node
	pods  []corev1.Pod
}

func newObjects() (o objects, _ error) {
	for m := range Members {
		node, err1 := Node(m)
		pod, err2 := Pod(m)
		if err := errors.Join(err1, err2); err != nil {
			return o, err
		}
		o.nodes, o.pods = append(o.nodes, node), append(o.pods, pod)
	}
	return o, nil
}

// Node returns the Node of a member, counted from 0.
func Node(member int) (corev1.Node, error) { return fill[corev1.Node](nodeTemplate, member) }

// Pod returns the etcd pod of a member.
func Pod(member int) (corev1.Pod, error) { return fill[corev1.Pod](podTemplate, member) }

func fill[T corev1.Node | corev1.Pod](template string, member int) (object T, err error) {
	text := strings.NewReplacer("$NODE", nodeName(member), "$ADDRESS", nodeAddress(member), "$UID", string(uuid.NewUUID())).Replace(template)
	err = yaml.UnmarshalStrict([]byte(text), &object)
	return object, err
}

func coreKind(kind string) metav1.TypeMeta { return metav1.TypeMeta{APIVersion: "v1", Kind: kind} }

// systemNamespace is the one object that differs: its UID is the cluster's identity.
func (c *Cluster) systemNamespace() corev1.Namespace {
	created := metav1.NewTime(c.fleet.began)
	return corev1.Namespace{
		TypeMeta: coreKind("Namespace"),
		ObjectMeta: metav1.ObjectMeta{
			Name: metav1.NamespaceSystem, UID: c.identity, ResourceVersion: "4", CreationTimestamp: created,
			Labels: map[string]string{corev1.LabelMetadataName: metav1.NamespaceSystem},
			ManagedFields: []metav1.ManagedFieldsEntry{{
				Manager: "kube-apiserver", Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: "v1", Time: &created, FieldsType: "FieldsV1",
				FieldsV1: metav1.NewFieldsV1(`{"f:metadata":{"f:labels":{".":{},"f:kubernetes.io/metadata.name":{}}}}`),
			}},
		},
		Spec:   corev1.NamespaceSpec{Finalizers: []corev1.FinalizerName{corev1.FinalizerKubernetes}},
		Status: corev1.NamespaceStatus{Phase: corev1.NamespaceActive},
	}
}
