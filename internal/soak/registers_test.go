//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file is the clients whose calls make the history.

const (
	registerPrefix = "register/"
	registerCount  = 3
)

// anyVoter stands for a node in a client that leaves the choice to the pool.
const anyVoter = -1

// clients are by number. Each member has one that only reads, and so goes on
// asking it while the others wait for a write.
var clients = []struct {
	node  int
	verbs []verb
}{
	{anyVoter, allVerbs}, {anyVoter, allVerbs},
	{0, allVerbs}, {1, allVerbs}, {2, allVerbs},
	{0, []verb{read}}, {1, []verb{read}}, {2, []verb{read}},
}

func (w *world) startRegisterClients(ctx context.Context, seed uint64) {
	for i := range registerCount {
		testutil.Must(w.Etcd.Admin().Put(ctx, registerPrefix+strconv.Itoa(i), "initial"))
	}
	w.history.split(w.readRegisters())

	for id, c := range clients {
		random, seen := rand.New(rand.NewPCG(seed, uint64(id+1))), map[string]string{}
		w.start("client "+strconv.Itoa(id), remoteerr.Etcd, 80*time.Millisecond, w.recorded(func(n int) error {
			op := operation{client: id, verb: c.verbs[random.IntN(len(c.verbs))], key: registerPrefix + strconv.Itoa(random.IntN(registerCount))}
			if op.verb != read {
				op.value, op.expect = fmt.Sprintf("%d.%d", id, n), seen[op.key]
			}
			op.began = w.now()
			op.found, op.err = w.perform(ctx, op)
			op.ended = w.now()
			w.history.record(op)
			if op.err == nil && op.changes() {
				seen[op.key] = op.value
			} else if op.err == nil {
				seen[op.key] = op.found
			}
			return op.err
		}))
	}
}

func (w *world) etcdFor(ctx context.Context, client int) (*etcdpool.EtcdClient, error) {
	if node := clients[client].node; node != anyVoter {
		return w.getters.EtcdMember(ctx, w.Key, w.Node(node).Name)
	}
	return w.getters.Etcd(ctx, w.Key)
}

// perform returns what a read or a swap has found.
func (w *world) perform(ctx context.Context, op operation) (found string, err error) {
	c, err := w.etcdFor(ctx, op.client)
	if err != nil {
		return "", err
	}
	defer w.clock.start("a "+string(op.verb), callBound)()
	switch op.verb {
	case read:
		response, err := c.Get(ctx, op.key)
		if err != nil {
			return "", err
		}
		return valueOf(response.Kvs), nil
	case swap:
		response, err := c.Txn(ctx).If(clientv3.Compare(clientv3.Value(op.key), "=", op.expect)).
			Then(clientv3.OpGet(op.key), clientv3.OpPut(op.key, op.value)).Else(clientv3.OpGet(op.key)).Commit()
		if err != nil {
			return "", err
		}
		return valueOf(response.Responses[0].GetResponseRange().GetKvs()), nil
	default:
		_, err := c.Put(ctx, op.key, op.value)
		return "", err
	}
}

func valueOf(kvs []*mvccpb.KeyValue) string {
	if len(kvs) == 0 {
		return ""
	}
	return string(kvs[0].Value)
}

// readRegisters returns the values by key.
func (w *world) readRegisters() map[string]string {
	values := map[string]string{}
	for _, kv := range testutil.Must(w.stored(w.Etcd, registerPrefix)) {
		values[string(kv.Key)] = string(kv.Value)
	}
	return values
}
