package etcdpool_test

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestMoreKeepAlivesThanTheServerHasStreams(t *testing.T) {
	t.Parallel()
	const streams = 8
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{MaxStreams: streams})
	for name, tc := range map[string]struct{ oneClient, oneLease bool }{
		"one client":                 {oneClient: true},
		"a client for each lease":    {},
		"many clients for one lease": {oneLease: true},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHostedEtcd(t, e, e.Endpoints(), func(o *etcdpool.Options) { o.EtcdTimeout = 5 * time.Second })
			etcd, lease := h.anyVoter(), clientv3.NoLease
			for range 4 * streams {
				if !tc.oneClient {
					etcd = h.anyVoter()
				}
				if !tc.oneLease || lease == clientv3.NoLease {
					granted, err := etcd.Grant(t.Context(), 3600) // The first renewal must not wait for the second.
					testutil.NoError(t, err)
					lease = granted.ID
				}
				wantEqual(t, "a renewal came", delivers(t, testutil.Must(etcd.KeepAlive(t.Context(), lease))), true)
			}
			testutil.NoError(t, readEtcd(t.Context(), etcd))
		})
	}
}

func TestKeepAlivesOnOneStreamEndSeparately(t *testing.T) {
	t.Parallel()
	e := testutil.NewTestEtcd(t, testutil.EtcdOptions{})
	h := newHostedEtcd(t, e, e.Endpoints())
	type ending struct {
		client *etcdpool.EtcdClient
		lease  clientv3.LeaseID
		cancel context.CancelFunc
	}
	for name, tc := range map[string]struct {
		sameLease bool
		end       func(ending)
	}{
		"closed":                {false, func(k ending) { _ = k.client.Lease.Close() }},
		"closed, same lease":    {true, func(k ending) { _ = k.client.Lease.Close() }},
		"cancelled":             {false, func(k ending) { k.cancel() }},
		"cancelled, same lease": {true, func(k ending) { k.cancel() }},
		"revoked":               {false, func(k ending) { testutil.Must(k.client.Revoke(t.Context(), k.lease)) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const ttl = 6 // seconds; renewed every two
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			first, bystander := h.anyVoter(), h.anyVoter()
			lease := testutil.Must(first.Grant(ctx, ttl)).ID
			other := lease
			if !tc.sameLease {
				other = testutil.Must(bystander.Grant(ctx, ttl)).ID
			}
			ended, lasting := testutil.Must(first.KeepAlive(ctx, lease)), testutil.Must(bystander.KeepAlive(t.Context(), other))
			wantEqual(t, "the first renewal came", delivers(t, ended), true)

			tc.end(ending{first, lease, cancel})
			testutil.EventuallyEqual(t, "the keep-alive goes on", func() bool { return delivers(t, ended) }, false)
			for len(lasting) > 0 {
				<-lasting
			}
			wantEqual(t, "the other goes on", delivers(t, lasting), true)
		})
	}
}
