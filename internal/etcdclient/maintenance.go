package etcdclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// routedMaintenance sends the calls that concern one member to that member.
type routedMaintenance struct {
	clientv3.Maintenance
	voters *Stubs
}

func (r routedMaintenance) Status(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error) {
	ctx = r.voters.options.Budget.Begin(ctx)
	member, err := r.at(ctx, endpoint)
	if err != nil {
		return nil, err
	}
	return member.Status(ctx, endpoint)
}

func (r routedMaintenance) Defragment(ctx context.Context, endpoint string) (*clientv3.DefragmentResponse, error) {
	ctx = r.voters.options.Budget.Begin(ctx)
	member, err := r.at(ctx, endpoint)
	if err != nil {
		return nil, err
	}
	return member.Defragment(ctx, endpoint)
}

func (r routedMaintenance) HashKV(ctx context.Context, endpoint string, revision int64) (*clientv3.HashKVResponse, error) {
	ctx = r.voters.options.Budget.Begin(ctx)
	member, err := r.at(ctx, endpoint)
	if err != nil {
		return nil, err
	}
	return member.HashKV(ctx, endpoint, revision)
}

// MoveLeader sends the request to the leader. If the leader has just changed, it finds the new leader and tries again.
func (r routedMaintenance) MoveLeader(ctx context.Context, transferee uint64) (*clientv3.MoveLeaderResponse, error) {
	ctx = r.voters.options.Budget.Begin(ctx)
	for n := 1; ; n++ {
		status, err := r.Maintenance.Status(ctx, "")
		if err != nil {
			return nil, err
		}
		if status.Leader == 0 {
			return nil, rpctypes.ErrNoLeader
		}
		leader, err := r.withID(ctx, status.Leader)
		if err != nil {
			return nil, err
		}
		resp, err := leader.MoveLeader(ctx, transferee)
		if !errors.Is(err, rpctypes.ErrNotLeader) || n == 3 {
			return resp, err
		}
	}
}

// at returns the client for the member that endpoint names. endpoint is a node's name or a client URL, and must match
// exactly one member.
func (r routedMaintenance) at(ctx context.Context, endpoint string) (clientv3.Maintenance, error) {
	c, err := r.voters.resolve()
	if err != nil {
		return nil, err
	}
	now, err := c.cluster.Members(ctx)
	if err != nil {
		return nil, err
	}
	address := hostPort(endpoint)
	for _, m := range now.Members {
		if m.Scope.Node == endpoint || address != "" && m.Endpoint.Address == address {
			return r.on(ctx, c, m.Scope.Node)
		}
	}

	list, err := r.voters.Cluster.MemberList(ctx, clientv3.WithSerializable())
	if err != nil {
		return nil, err
	}
	var ids []uint64
	for _, m := range list.Members {
		if slices.ContainsFunc(m.GetClientURLs(), func(url string) bool { return hostPort(url) == address }) {
			ids = append(ids, m.GetID())
		}
	}
	if len(ids) != 1 {
		return nil, fmt.Errorf("cluster %s: the endpoint %q stands for %d etcd members, not one: give a node's name or a member's own client URL",
			c.Scope.Cluster, endpoint, len(ids))
	}
	return r.withID(ctx, ids[0])
}

func hostPort(url string) string {
	return strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(url, "https://"), "http://"), "/")
}

// withID finds the member that has reported an ID. It waits for members that are still being dialled.
func (r routedMaintenance) withID(ctx context.Context, id uint64) (clientv3.Maintenance, error) {
	c, err := r.voters.resolve()
	if err != nil {
		return nil, err
	}
	member, err := c.cluster.MemberWithID(ctx, id)
	if err != nil {
		return nil, err
	}
	return r.on(ctx, c, member.Scope.Node)
}

func (r routedMaintenance) on(ctx context.Context, c *Client, node string) (clientv3.Maintenance, error) {
	stubs, err := c.Stubs(ctx, r.voters.resolve, node)
	if err != nil {
		return nil, err
	}
	return stubs.Maintenance, nil
}
