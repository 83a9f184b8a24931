package cluster

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/internal/state"
)

// memberDial is a dial to an etcd member.
type memberDial struct {
	cluster     *Cluster
	credentials state.EtcdCredentials
	previous    *etcdconn.Conn // may be nil
	progress    func()
}

// open dials with run, which gives a search its time. The API server's own dial may
// be queueing, so a wait for that is made between two searches, and not in one.
func (d memberDial) open(life context.Context, run func(searcher[opened]) (opened, error)) (opened, error) {
	o, err := run(d.search(d.cluster.apiIfAtHand))
	if !errors.Is(err, errAPIAway) {
		return o, err
	}
	d.cluster.awaitAPIsOutcome(life)
	return run(d.search(d.cluster.API))
}

// search takes the way to get the API server's link, for a tunnel.
func (d memberDial) search(api linkSource) searcher[opened] {
	c := d.cluster
	if d.credentials.Endpoint.Fallback.Address != "" {
		api = c.API // The fallback does not wait for it.
	}
	return searcher[opened]{slots: c.Slots, discard: opened.close, try: func(ctx context.Context, attempt int) (opened, error) {
		credentials, byFallback := d.credentials, attempt > 0 && d.credentials.Endpoint.Tunnelled()
		credentials.Endpoint = credentials.Endpoint.ForAttempt(attempt)
		socket, err := d.reach(ctx, credentials.Endpoint, api)
		if err != nil {
			return opened{}, etcdconn.AttributeToMember(err, credentials.Endpoint)
		}
		conn, status, err := etcdconn.Open(ctx, socket, credentials, c.EtcdDialOptions, d.previous, d.progress)
		return opened{conn: &Connection{Etcd: conn, wire: conn}, result: state.Dialled{Member: status, ByFallback: byFallback}}, err
	}}
}

func (d memberDial) reach(ctx context.Context, to state.Endpoint, api linkSource) (net.Conn, error) {
	switch dial := d.cluster.latestProfile().DirectDial; {
	case to.Tunnelled():
		return d.cluster.tunnel(ctx, podPort{to.Pod, to.Port}, api, d.progress)
	case dial != nil:
		return dial(ctx, "tcp", to.Address)
	default:
		return new(net.Dialer).DialContext(ctx, "tcp", to.Address)
	}
}

var errAPIAway = errors.New("the API server is not connected")

// apiIfAtHand is a linkSource that does not wait.
func (c *Cluster) apiIfAtHand(context.Context) (*Link, error) {
	if l := c.Snapshot().APILink(); l != nil {
		return l, nil
	}
	return nil, errAPIAway
}

// awaitAPIsOutcome waits until the API server either takes calls or refuses them.
func (c *Cluster) awaitAPIsOutcome(ctx context.Context) {
	c.WaitUntil(ctx, func(s *Snapshot) bool {
		c.endPause(&s.API)
		return s.APILink() != nil || s.Refusal(&s.API, time.Now()) != nil
	})
}
