//go:build linux

package etcdproc

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// serversVariable lists the paths of etcd programs, as PATH lists folders. The
// founders of a cluster take them in turn, so two make a mixed cluster. Newcomers run
// the last, as in an upgrade: once all members run a release, no older one can join.
const serversVariable = "TEST_ETCD_SERVERS"

// Options describes a cluster.
type Options struct {
	// Members defaults to 3. Their nodes are cp-1, cp-2 and so on.
	Members int
	// Servers takes the place of the variable TEST_ETCD_SERVERS.
	Servers string
	// Election is the election timeout. The default is etcd's, 1 s.
	Election time.Duration
	// Flags are added to each member's.
	Flags []string
	// Configure, if set, may change each founder before it starts.
	Configure func(*Member)
}

// A Cluster is the members that a test has made, whether or not etcd lists them.
type Cluster struct {
	// CA signs the serving certificates, and is trusted for clients.
	CA *testutil.CA

	t        testing.TB
	options  Options
	dir      string
	servers  []string
	adminTLS *tls.Config
	network  network
	members  []*Member
	prepared int
}

// New starts a cluster that ends with the test, and waits until all members serve.
func New(t testing.TB, options Options) *Cluster {
	t.Helper()
	c := &Cluster{
		CA: testutil.Must(testutil.NewCA(testutil.CertOptions{CommonName: "etcd-ca"})),
		t:  t, options: options, dir: t.TempDir(), servers: filepath.SplitList(cmp.Or(options.Servers, os.Getenv(serversVariable))),
	}
	if len(c.servers) == 0 {
		t.Fatal(serversVariable + " names no etcd program: hack/etcd.sh prints the path of one")
	}
	pair, root := testutil.Must(c.CA.Server()), testutil.Must(c.CA.Client("root"))
	c.adminTLS = &tls.Config{RootCAs: c.CA.Pool(), Certificates: []tls.Certificate{root.TLS()}}
	for name, data := range map[string][]byte{"ca.crt": c.CA.CertPEM, "server.crt": pair.CertPEM, "server.key": pair.KeyPEM} {
		testutil.NoError(t, os.WriteFile(filepath.Join(c.dir, name), data, 0o600))
	}
	for i := range cmp.Or(options.Members, 3) {
		m := c.Prepare("")
		m.server = c.servers[i%len(c.servers)]
		if options.Configure != nil {
			options.Configure(m)
		}
	}
	c.found(c.members, rand.Text())
	return c
}

// found starts members as the founders of a cluster. The token decides its ID.
func (c *Cluster) found(founders []*Member, token string) {
	c.t.Helper()
	for _, m := range founders {
		m.launch("--initial-cluster", initialCluster(founders), "--initial-cluster-token", token)
	}
	for _, m := range founders {
		m.AwaitReady()
	}
	// A member joins only a cluster whose version has been decided. Until then the
	// log is not at rest either.
	testutil.Eventually(c.t, "the cluster has a version", founders[0].hasClusterVersion)
}

func initialCluster(members []*Member) string {
	var entries []string
	for _, m := range members {
		entries = append(entries, m.Name+"="+m.PeerURL())
	}
	return strings.Join(entries, ",")
}

// Secrets returns a store with a cluster's credentials for etcd, as a user of etcd's.
func (c *Cluster) Secrets(key types.NamespacedName, user string) *testutil.SecretStore {
	pair := testutil.Must(c.CA.Client(user))
	return testutil.NewSecretStore(testutil.TLSSecret(key, "etcd", c.CA.CertPEM, nil), testutil.TLSSecret(key, "apiserver-etcd-client", pair.CertPEM, pair.KeyPEM))
}

// Members returns those that have not been discarded, oldest first.
func (c *Cluster) Members() []*Member { return slices.Clone(c.members) }

// Member returns Members()[i].
func (c *Cluster) Member(i int) *Member { return c.members[i] }

// Prepare returns a stopped member, at a new address, of which etcd knows nothing.
// node may be that of an earlier member. If it is empty, it is a new one.
func (c *Cluster) Prepare(node string) *Member { return c.prepareAt(node, c.network.newHost(c.t)) }

// Inherit discards a member, and is Prepare at the address that it had.
func (c *Cluster) Inherit(node string, old *Member) *Member {
	c.Discard(old)
	old.Heal()
	return c.prepareAt(node, old.host)
}

func (c *Cluster) prepareAt(node string, h *host) *Member {
	c.prepared++
	node = cmp.Or(node, fmt.Sprint("cp-", c.prepared))
	m := &Member{
		Node: node, Name: node, Relay: h.relay, cluster: c, host: h,
		server: c.servers[len(c.servers)-1], dir: filepath.Join(c.dir, fmt.Sprint(c.prepared)),
		Admin: newAdmin(c.t, h.clientAddr, c.adminTLS),
	}
	testutil.NoError(c.t, os.Mkdir(m.dir, 0o700))
	c.t.Cleanup(m.Kill)
	c.members = append(c.members, m)
	return m
}

// Discard kills a member, and takes it out of Members. etcd's own list stays as it is.
func (c *Cluster) Discard(m *Member) {
	m.Kill()
	c.members = slices.DeleteFunc(c.members, func(other *Member) bool { return other == m })
	testutil.NoError(c.t, os.RemoveAll(m.dataDir()))
}

// AddLearner adds a prepared member through a voter, starts it, and waits until it serves.
func (c *Cluster) AddLearner(m, via *Member) {
	c.t.Helper()
	var added *clientv3.MemberAddResponse
	c.retry("etcd adds a learner", func(ctx context.Context) (err error) {
		added, err = via.Admin.MemberAddAsLearner(ctx, []string{m.PeerURL()})
		return err
	})
	entries := []string{m.Name + "=" + m.PeerURL()}
	for _, other := range added.Members {
		if other.GetID() != added.Member.GetID() {
			entries = append(entries, fmt.Sprintf("%x=%s", other.GetID(), other.GetPeerURLs()[0]))
		}
	}
	testutil.Eventually(c.t, m.Name+" has joined", func() error {
		if !m.Running() { // It gives up if the member that it asks has yet to list it.
			m.Join(strings.Join(entries, ","))
		}
		// One that has been sent a snapshot of a long log serves only after a further entry.
		ctx, cancel := context.WithTimeout(c.t.Context(), attemptLimit)
		defer cancel()
		_, _ = via.Admin.AlarmList(ctx)
		if err := m.Identify(); err != nil {
			return fmt.Errorf("%w; its log ends:\n%s", err, m.LogTail())
		}
		return nil
	})
}

// MoveLeader makes a voter the leader.
func (c *Cluster) MoveLeader(to *Member) {
	c.t.Helper()
	c.retry(to.Name+" leads", func(ctx context.Context) error {
		status, err := to.Admin.Status(ctx, "")
		if err != nil || status.Leader == to.ID() {
			return err
		}
		for _, m := range c.members {
			if m.ID() == status.Leader {
				_, err = m.Admin.MoveLeader(ctx, to.ID())
			}
		}
		return cmp.Or(err, errors.New("it does not know that yet"))
	})
}

// Heal ends the faults of every member. It starts none, and mends no data.
func (c *Cluster) Heal() {
	for _, m := range c.members {
		m.Heal()
	}
}

// attemptLimit bounds one request of the rig's own.
const attemptLimit = 3 * time.Second

func (c *Cluster) retry(what string, try func(context.Context) error) {
	c.t.Helper()
	testutil.Eventually(c.t, what, func() error {
		ctx, cancel := context.WithTimeout(c.t.Context(), attemptLimit)
		defer cancel()
		return try(ctx)
	})
}
