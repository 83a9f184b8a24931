package kcpadapter

import (
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

var clusterAPICluster = schema.GroupKind{Group: "cluster.x-k8s.io", Kind: "Cluster"}

// InfrastructureProvisioned reports whether a Cluster API Cluster, typed or
// unstructured, has status.initialization.infrastructureProvisioned set, or
// status.infrastructureReady as v1beta1 calls it. It is the default of
// [Options.Ready] for that kind.
//
// It does not wait for the control plane to be initialized, since a control
// plane provider learns that through the connection.
func InfrastructureProvisioned(cluster client.Object) bool {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(cluster)
	if err != nil {
		return false
	}
	// A field that is missing, or is no bool, reads as false.
	provisioned, _, _ := unstructured.NestedBool(fields, "status", "initialization", "infrastructureProvisioned")
	ready, _, _ := unstructured.NestedBool(fields, "status", "infrastructureReady")
	return provisioned || ready
}
