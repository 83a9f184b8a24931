package etcdadmin

import (
	"errors"
	"testing"
	"testing/synctest"

	"k8s.io/apimachinery/pkg/types"
)

func TestOnlyTheSameTurnOfTheSameClusterIsBusy(t *testing.T) {
	a, b := types.NamespacedName{Namespace: "ns", Name: "a"}, types.NamespacedName{Namespace: "ns", Name: "b"}
	keys := []turnKey{{cluster: a}, {cluster: a, kind: databaseTurn}, {cluster: b}, {etcd: "shared"}}
	causes := map[turnKind]error{changeTurn: errChangeBusy, databaseTurn: errDatabaseBusy}
	free := turnKey{etcd: "free"}
	synctest.Test(t, func(t *testing.T) {
		var all turns
		for _, key := range keys {
			release, err := all.take(t.Context(), []turnKey{key}, turnWait)
			if err != nil {
				t.Fatalf("%v is free, and got %v", key, err)
			}
			defer release()
		}
		for _, key := range keys {
			if _, err := all.take(t.Context(), []turnKey{free, key}, turnWait); !errors.Is(err, causes[key.kind]) {
				t.Errorf("%v is taken, and got %v", key, err)
			}
		}
		if _, err := all.take(t.Context(), []turnKey{free}, turnWait); err != nil {
			t.Errorf("those who waited have kept a turn: %v", err)
		}
	})
}
