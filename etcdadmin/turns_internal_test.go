package etcdadmin

import (
	"errors"
	"testing"
	"testing/synctest"

	"k8s.io/apimachinery/pkg/types"
)

func TestOnlyTheSameTurnOfTheSameClusterIsBusy(t *testing.T) {
	a, b := types.NamespacedName{Namespace: "ns", Name: "a"}, types.NamespacedName{Namespace: "ns", Name: "b"}
	keys := []turnKey{{a, changeTurn}, {a, databaseTurn}, {b, changeTurn}}
	causes := map[turnKind]error{changeTurn: errChangeBusy, databaseTurn: errDatabaseBusy}
	synctest.Test(t, func(t *testing.T) {
		var all turns
		for _, key := range keys {
			release, err := all.take(t.Context(), key, "act")
			if err != nil {
				t.Fatalf("%v is free, and got %v", key, err)
			}
			defer release()
		}
		for _, key := range keys {
			_, err := all.take(t.Context(), key, "act")
			if busy, ok := errors.AsType[*NotYetError](err); !ok || busy.Name != key.cluster.String() || !errors.Is(err, causes[key.kind]) {
				t.Errorf("%v is taken, and got %v", key, err)
			}
		}
	})
}
