package quickstart

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/pooltest"
)

func TestAnOutageIsARequeue(t *testing.T) {
	c := pooltest.New(t, pooltest.Options{Members: 3})
	c.Cut()

	r := reconciler[*metav1.PartialObjectMetadata]{etcdadmin.New(c.Pool)}
	cluster := &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: c.Key.Namespace, Name: c.Key.Name}}
	if result, err := r.Reconcile(t.Context(), cluster); err != nil || result.RequeueAfter == 0 {
		t.Errorf("got %+v, %v", result, err)
	}
}

func TestAClusterThatIsNotOursIsLetGo(t *testing.T) {
	c := pooltest.New(t, pooltest.Options{Members: 1})
	c.Pool.Close()

	r := reconciler[*metav1.PartialObjectMetadata]{etcdadmin.New(c.Pool)}
	cluster := &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: c.Key.Namespace, Name: c.Key.Name}}
	if result, err := r.Reconcile(t.Context(), cluster); err != nil || !result.IsZero() {
		t.Errorf("got %+v, %v", result, err)
	}
}
