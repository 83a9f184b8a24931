package testutil

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// EtcdOptions describes an etcd cluster. The zero value is one member.
type EtcdOptions struct {
	// Members is 1 to 5.
	Members int
	// NodePrefix names the nodes <prefix>-1, <prefix>-2 and so on. Default "cp".
	NodePrefix string
	// NameSuffix is appended to a node's name to give its member's name.
	NameSuffix string
	// ServerNames replaces the names in the serving certificates, which are
	// localhost, 127.0.0.1 and the node's name.
	ServerNames []string
	// CA signs the serving certificates and is trusted for clients. Default: a new one.
	CA *CA
	// QuotaBytes is the database size at which NOSPACE is raised.
	QuotaBytes int64
	// MaxStreams limits the calls and streams that one connection may have open.
	MaxStreams uint32
	// SkipReconfigCheck turns off etcd's own guard on membership changes, and with
	// it the wait until peers have been connected for five seconds.
	SkipReconfigCheck bool
	// Empty starts no member, whatever Members says. See [Member.Run].
	Empty bool
	// Plain serves clients over plain HTTP.
	Plain bool
	// PeerRelays puts relays between the members, for [Etcd.Partition] and [Member.DelayPeers].
	PeerRelays bool
	// RootAdmin has the admin clients act as root once authentication is on, whatever root's password is.
	RootAdmin bool

	// endorsed has the private CA endorse whichever CA signs a serving certificate.
	// API servers that are stored here then need no restart when that CA changes.
	endorsed bool
}

// An Etcd is a cluster of embedded members with mutual TLS. Peers and the admin
// clients use a private CA, so changing the members' CAs never locks them out.
type Etcd struct {
	opts      EtcdOptions
	dir       string
	privateCA *CA
	adminTLS  *tls.Config
	admin     *clientv3.Client
	rootPass  rootPass // empty without RootAdmin

	mu      sync.Mutex
	ca      *CA
	token   string // decides the cluster ID
	members []*Member
	created int
	// partitions counts the calls of Partition since the last HealMembers.
	partitions int
}

// NewEtcd starts a cluster and waits until every member serves.
func NewEtcd(ctx context.Context, opts EtcdOptions) (*Etcd, error) {
	opts.Members, opts.NodePrefix = cmp.Or(opts.Members, 1), cmp.Or(opts.NodePrefix, "cp")
	if opts.Members < 1 || opts.Members > 5 {
		return nil, fmt.Errorf("start etcd with %d members: ask for 1 to 5", opts.Members)
	}
	e := &Etcd{opts: opts, ca: opts.CA, token: rand.Text()}
	if opts.Empty {
		e.opts.Members = 0
	}
	if opts.RootAdmin {
		e.rootPass = rootPass(rand.Text())
	}
	if err := e.create(ctx); err != nil {
		e.Close()
		return nil, fmt.Errorf("start etcd: %w", err)
	}
	return e, nil
}

func (e *Etcd) create(ctx context.Context) (err error) {
	if e.dir, err = os.MkdirTemp(dataParent(), "etcdpool-etcd-"); err != nil {
		return err
	}
	if e.ca == nil {
		if e.ca, err = NewCA(CertOptions{CommonName: "etcd-ca"}); err != nil {
			return err
		}
	}
	if e.privateCA, err = NewCA(CertOptions{}); err != nil {
		return err
	}
	if e.adminTLS, err = e.privateCA.ClientTLS(); err != nil {
		return err
	}
	e.adminTLS.InsecureSkipVerify = true // members serve wrong certificates on purpose
	for range e.opts.Members {
		if _, err := e.Prepare(); err != nil {
			return err
		}
	}
	if err := e.bootstrap(ctx); err != nil {
		return err
	}
	urls := e.directURLs()
	if len(urls) == 0 {
		urls = []string{e.clientURL(loopback + ":0")} // A client needs an endpoint, and nothing can listen at this one.
	}
	e.admin, err = e.newAdmin(urls...)
	return err
}

func (e *Etcd) clientScheme() string {
	if e.opts.Plain {
		return "http"
	}
	return "https"
}

func (e *Etcd) clientURL(addr string) string { return e.clientScheme() + "://" + addr }

// bootstrap starts all members as the founders of one cluster.
func (e *Etcd) bootstrap(ctx context.Context) error {
	for _, m := range e.Members() {
		if err := m.launch(foundersOf(e.Members()), false); err != nil {
			return err
		}
	}
	for _, m := range e.Members() {
		if err := m.AwaitReady(ctx); err != nil {
			return err
		}
	}
	return nil
}

func foundersOf(members []*Member) string {
	var entries []string
	for _, m := range members {
		entries = append(entries, m.Name+"="+m.PeerURL())
	}
	return strings.Join(entries, ",")
}

func (e *Etcd) directURLs() []string { return e.collect((*Member).directURL) }

func (e *Etcd) collect(field func(*Member) string) []string {
	var values []string
	for _, m := range e.Members() {
		values = append(values, field(m))
	}
	return values
}

// NewAdmin returns a plain etcd client that soon finds a member that has restarted.
func NewAdmin(config *tls.Config, endpoints ...string) (*clientv3.Client, error) {
	return clientv3.New(adminConfig(config, endpoints))
}

func (e *Etcd) newAdmin(endpoints ...string) (*clientv3.Client, error) {
	config := adminConfig(e.adminTLS, endpoints)
	if e.opts.Plain {
		config.TLS = nil
	}
	if e.rootPass != "" {
		config.DialOptions = append(config.DialOptions, grpc.WithPerRPCCredentials(e.rootPass))
	}
	return clientv3.New(config)
}

func adminConfig(config *tls.Config, endpoints []string) clientv3.Config {
	return clientv3.Config{
		Endpoints: endpoints,
		TLS:       config.Clone(),
		Logger:    zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: 250 * time.Millisecond},
			MinConnectTimeout: 20 * time.Second,
		})},
	}
}

// CA returns the authority that members start with.
func (e *Etcd) CA() *CA {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.ca
}

// SetCA replaces the authority, for members that are prepared from now on.
func (e *Etcd) SetCA(ca *CA) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.ca = ca
}

// Members returns the members, running or not, oldest first.
func (e *Etcd) Members() []*Member {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.members)
}

// Member returns Members()[i].
func (e *Etcd) Member(i int) *Member { return e.Members()[i] }

// Endpoints returns the URLs of the members' relays.
func (e *Etcd) Endpoints() []string {
	return e.collect(func(m *Member) string { return e.clientURL(m.Relay.Addr()) })
}

// Admin returns a client of all members that bypasses their relays. The rig
// closes it.
func (e *Etcd) Admin() *clientv3.Client { return e.admin }

// AdminUser is who the admin clients are to etcd's own authentication.
func (e *Etcd) AdminUser() string { return e.adminTLS.Certificates[0].Leaf.Subject.CommonName }

// Leader waits until the running members agree on a running leader. It does not ask those that are impaired.
func (e *Etcd) Leader(ctx context.Context) (*Member, error) {
	var leader *Member
	err := poll(ctx, func(context.Context) error {
		leader = nil
		views := map[uint64]bool{}
		for _, m := range e.Members() {
			if server := m.server(); server != nil && !m.Impaired() {
				views[server.Lead()] = true
			}
		}
		for _, m := range e.Members() {
			if server := m.server(); server != nil && views[m.ID()] && server.Lead() == m.ID() && !m.inMinority() {
				leader = m
			}
		}
		if leader == nil || len(views) != 1 {
			return errors.New("etcd's running members agree on no leader")
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return leader, nil
}

// MoveLeader hands leadership to a running voter and waits until all know.
func (e *Etcd) MoveLeader(ctx context.Context, to *Member) error {
	return poll(ctx, func(ctx context.Context) error {
		leader, err := e.Leader(ctx)
		if err != nil || leader == to {
			return err
		}
		attempt, cancel := context.WithTimeout(ctx, 3*time.Second)
		defer cancel()
		if _, err := leader.Admin().MoveLeader(attempt, to.ID()); err != nil {
			return fmt.Errorf("move leadership to %s: %w", to.Name, err)
		}
		return fmt.Errorf("%s is not yet known as the leader", to.Name)
	})
}

// Prepare returns a new, stopped member of which etcd knows nothing. Add its
// PeerURL to the cluster and then Start it, or leave both to [Etcd.Join].
func (e *Etcd) Prepare() (*Member, error) {
	e.mu.Lock()
	e.created++
	node := fmt.Sprintf("%s-%d", e.opts.NodePrefix, e.created)
	e.mu.Unlock()
	return e.PrepareOn(node)
}

// PrepareOn is Prepare with a name for the node.
func (e *Etcd) PrepareOn(node string) (*Member, error) {
	m, err := newMember(e, node)
	if err != nil {
		return nil, fmt.Errorf("prepare etcd member %s: %w", node, err)
	}
	e.setMembers(append(e.Members(), m))
	return m, nil
}

// Join adds a prepared member as a learner, starts it and promotes it. It waits
// out etcd's five-second guard; see [EtcdOptions.SkipReconfigCheck].
func (e *Etcd) Join(ctx context.Context, m *Member) error {
	if err := poll(ctx, func(ctx context.Context) error {
		_, err := e.admin.MemberAddAsLearner(ctx, []string{m.PeerURL()})
		return err
	}); err != nil {
		return fmt.Errorf("add %s as a learner: %w", m.Name, err)
	}
	if err := m.Start(ctx); err != nil {
		return err
	}
	if err := poll(ctx, func(ctx context.Context) error {
		_, err := e.admin.MemberPromote(ctx, m.ID())
		return err
	}); err != nil {
		return fmt.Errorf("promote %s: %w", m.Name, err)
	}
	return nil
}

// Discard stops a member and takes it out of the rig. It leaves etcd's own
// member list alone.
func (e *Etcd) Discard(m *Member) {
	e.setMembers(slices.DeleteFunc(e.Members(), func(other *Member) bool { return other == m }))
	m.close()
}

func (e *Etcd) setMembers(members []*Member) {
	e.mu.Lock()
	e.members = members
	e.mu.Unlock()
	if e.admin != nil && len(members) > 0 {
		e.admin.SetEndpoints(e.directURLs()...)
	}
}

// Close stops all members and deletes their data. It may be called again.
func (e *Etcd) Close() {
	if e.admin != nil {
		_ = e.admin.Close()
	}
	e.each((*Member).close)
	_ = os.RemoveAll(e.dir)
}

// each runs do on all members at once and waits.
func (e *Etcd) each(do func(*Member)) {
	var wg sync.WaitGroup
	for _, m := range e.Members() {
		wg.Go(func() { do(m) })
	}
	wg.Wait()
}
