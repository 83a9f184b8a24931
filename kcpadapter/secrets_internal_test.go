package kcpadapter

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Nothing public shows what the watch holds.
func TestWatchKeepsOnlyASecretsIdentity(t *testing.T) {
	want := &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "c", UID: "u", ResourceVersion: "7"}}
	secret := want.DeepCopy()
	secret.Annotations = map[string]string{"kubectl.kubernetes.io/last-applied-configuration": "data"}
	secret.Labels = map[string]string{"a": "b"}
	secret.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "kubectl"}}
	got, err := keepIdentity(secret)
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("error %v, difference:\n%s", err, diff)
	}
}
