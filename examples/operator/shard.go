package main

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// shardLabel on a ControlPlane names the shard that looks after it.
const shardLabel = "etcdpool.example.com/shard"

// A shard is a share of the ControlPlanes. The one with no name has them all.
type shard string

// parseShard accepts what can be both a label's value and part of a Lease's name.
func parseShard(name string) (shard, error) {
	if faults := validation.IsDNS1123Label(name); len(faults) > 0 {
		return "", fmt.Errorf("that is no shard's name: %s", strings.Join(faults, "; "))
	}
	return shard(name), nil
}

func (s shard) selector() labels.Selector {
	if s == "" {
		return labels.Everything()
	}
	return labels.SelectorFromSet(labels.Set{shardLabel: string(s)})
}

func (s shard) has(cp client.Object) bool { return s.selector().Matches(labels.Set(cp.GetLabels())) }

// stillHas asks the server, since a cache learns of a move later.
func (s shard) stillHas(ctx context.Context, live client.Reader, key types.NamespacedName) (bool, error) {
	if s == "" {
		return true, nil
	}
	cp := &ControlPlane{}
	if err := live.Get(ctx, key, cp); err != nil {
		return false, client.IgnoreNotFound(err)
	}
	return s.has(cp), nil
}

// election names the Lease by which the shard's replicas choose their leader.
func (s shard) election() string { return strings.TrimSuffix("operator-"+string(s), "-") }
