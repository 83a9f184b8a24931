package kcpadapter

import (
	"crypto/sha256"
	"encoding/json"
	"maps"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// ownerSpec stands for the parts of an owner that its cluster's profile may depend on: its spec and its labels.
//
// The generation alone does not show a change of spec. Some kinds have no generation. A kind with no status subresource
// gets a new one with each status, and every kind gets one when its deletion begins. The content alone does not show it
// either, because the cache may hold only an owner's metadata, or a transform may have dropped the spec.
type ownerSpec struct {
	generation int64
	deleting   bool
	// content covers the labels, and all fields but the metadata and the status.
	content, status [sha256.Size]byte
}

func specOf(owner client.Object) ownerSpec {
	s := ownerSpec{generation: owner.GetGeneration(), deleting: owner.GetDeletionTimestamp() != nil}
	// An object that has come from the API server can be converted and marshalled.
	shared, _ := runtime.DefaultUnstructuredConverter.ToUnstructured(owner)
	fields := map[string]any{}
	maps.Copy(fields, shared) // An unstructured owner's own map must not be changed.
	status, _ := json.Marshal(fields["status"])
	for _, name := range []string{"apiVersion", "kind", "metadata", "status"} {
		delete(fields, name)
	}
	if labels := owner.GetLabels(); len(labels) > 0 {
		fields["metadata"] = labels
	}
	content, _ := json.Marshal(fields)
	s.content, s.status = sha256.Sum256(content), sha256.Sum256(status)
	return s
}

// changedFrom reports whether the spec or the labels have changed. A new generation counts unless a change of status,
// or the start of a deletion, accounts for it.
func (s ownerSpec) changedFrom(before ownerSpec) bool {
	accountedFor := before.generation
	if s.status != before.status {
		accountedFor++
	}
	if s.deleting != before.deleting {
		accountedFor++
	}
	return s.content != before.content || s.generation > accountedFor
}
