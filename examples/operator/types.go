package main

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
)

// ControlPlane stands for a remote cluster. Its credentials are in the Secrets
// <name>-kubeconfig and <name>-etcd beside it.
type ControlPlane struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec   Spec   `json:"spec,omitzero"`
	Status Status `json:"status,omitzero"`
}

// Spec is what the user asks for.
type Spec struct {
	// Replicas is how many machines there should be. With 0 they are left alone.
	Replicas int `json:"replicas,omitempty"`
	// Version begins the name of each machine, as in "v2-x7f3q". Others are replaced.
	Version string `json:"version,omitempty"`
	// RemoveMembers holds member IDs in hexadecimal. Unlike a name, an ID that
	// is left here cannot come to mean a member's replacement.
	RemoveMembers []string `json:"removeMembers,omitempty"`
}

// Status is what the operator last saw.
type Status struct {
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	Members    []Member           `json:"members,omitempty"`
	// DownSince carries the grace period through restarts of the operator.
	DownSince *metav1.Time `json:"downSince,omitempty"`
	// Unreachable is what is out of reach and why, as "APIServer/Refused".
	Unreachable string `json:"unreachable,omitempty"`
	// Removal says why a member that was asked to go is still there.
	Removal string `json:"removal,omitempty"`
	// Rollout is the latest step, as "promote v2-x7f3q", or why none can be taken.
	// It is empty when the machines are as the spec asks.
	Rollout string `json:"rollout,omitempty"`
}

// Member is a control-plane Node, and the etcd member last seen on it.
type Member struct {
	Node      string           `json:"node"`
	ID        string           `json:"id,omitempty"`
	Condition metav1.Condition `json:"condition"`
}

// ControlPlaneList is a list of ControlPlanes.
type ControlPlaneList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []ControlPlane `json:"items"`
}

// DeepCopy returns a copy that shares nothing with c.
func (c *ControlPlane) DeepCopy() *ControlPlane {
	out := *c
	c.DeepCopyInto(&out.ObjectMeta)
	out.Spec.RemoveMembers = slices.Clone(c.Spec.RemoveMembers)
	out.Status.Conditions = slices.Clone(c.Status.Conditions)
	out.Status.Members = slices.Clone(c.Status.Members)
	out.Status.DownSince = c.Status.DownSince.DeepCopy()
	return &out
}

// DeepCopyObject implements runtime.Object.
func (c *ControlPlane) DeepCopyObject() runtime.Object { return c.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *ControlPlaneList) DeepCopyObject() runtime.Object {
	out := &ControlPlaneList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		out.Items = append(out.Items, *l.Items[i].DeepCopy())
	}
	return out
}

func newScheme() (*runtime.Scheme, error) {
	version := schema.GroupVersion{Group: "etcdpool.example.com", Version: "v1alpha1"}
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(version, &ControlPlane{}, &ControlPlaneList{})
	metav1.AddToGroupVersion(scheme, version)
	return scheme, clientgoscheme.AddToScheme(scheme)
}
