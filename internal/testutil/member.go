package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// A Member is one embedded etcd server. Like a real one, it stops by itself when
// it is removed from the cluster.
type Member struct {
	// Node is the name of the member's node.
	Node string
	// Name is the member's name in etcd: Node and the suffix, if any.
	Name string
	// Relay is in front of the client port, and is the advertised client URL. It
	// refuses connections while the member is stopped.
	Relay *Relay
	// direct is the way in for the rig's own clients, and has no faults. It stands in for
	// the end of a process: etcd leaves a socket open if it arrives during the shutdown.
	direct *Relay

	etcd         *Etcd
	dir          string
	client, peer *port
	gate         *peerGate // nil without PeerRelays
	admin        *clientv3.Client
	id           atomic.Uint64
	run          atomic.Pointer[memberRun] // the latest

	mu      sync.Mutex
	serving *CA
	trusted []*CA
	volume  string // see SetVolume
	faults  memberFaults
}

// A memberRun lasts from one start to the next stop.
type memberRun struct {
	server *etcdserver.EtcdServer
	stop   context.CancelFunc
	done   chan struct{}
	disk   disk
}

// shrinkWAL saves the 128 MB that each member would otherwise preallocate.
var shrinkWAL = sync.OnceFunc(func() { wal.SegmentSizeBytes = 4 << 20 })

func newMember(e *Etcd, node string) (_ *Member, err error) {
	shrinkWAL()
	m := &Member{Node: node, Name: node + e.opts.NameSuffix, etcd: e, dir: filepath.Join(e.dir, node)}
	defer func() {
		if err != nil {
			m.close()
		}
	}()
	m.SetCAs(e.CA(), e.CA())
	if m.client, err = reservePort(); err != nil {
		return nil, err
	}
	if m.peer, err = reservePort(); err != nil {
		return nil, err
	}
	if m.Relay, err = NewRelay(m.client.addr()); err != nil {
		return nil, err
	}
	if m.direct, err = NewRelay(m.client.addr()); err != nil {
		return nil, err
	}
	if e.opts.PeerRelays {
		if m.gate, err = newPeerGate(m); err != nil {
			return nil, err
		}
	}
	m.Relay.SetDown(true)
	m.direct.SetDown(true)
	return m, os.Mkdir(m.dir, 0o700)
}

// ID returns the member's ID, or zero if it has never started.
func (m *Member) ID() uint64 { return m.id.Load() }

// PeerURL returns the URL by which to add the member to the cluster.
func (m *Member) PeerURL() string { return "https://" + m.peer.addr() }

func (m *Member) directURL() string { return m.etcd.clientURL(m.direct.Addr()) }

func (m *Member) dataDir() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.volume != "" {
		return filepath.Join(m.etcd.dir, "_volumes", url.PathEscape(m.volume))
	}
	return filepath.Join(m.dir, "data")
}

// Admin returns a client of this member alone that bypasses its Relay. The rig
// closes it.
func (m *Member) Admin() *clientv3.Client {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.admin == nil {
		// This dials in the background, and fails only on a malformed configuration.
		m.admin = Must(m.etcd.newAdmin(m.directURL()))
	}
	return m.admin
}

// Running reports whether the member has started and not stopped since.
func (m *Member) Running() bool { return m.server() != nil }

func (m *Member) server() *etcdserver.EtcdServer {
	run := m.run.Load()
	if run == nil {
		return nil
	}
	select {
	case <-run.done:
		return nil
	default:
		return run.server
	}
}

// SetCAs chooses who signs the member's serving certificate and whose clients it
// accepts, from its next start on.
func (m *Member) SetCAs(serving *CA, trusted ...*CA) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.serving, m.trusted = serving, slices.Clone(trusted)
}

// Stop cuts the member's clients and stops it, keeping its data and ports. A
// leader tries briefly to hand over first. Stopping twice does nothing.
func (m *Member) Stop() {
	if run := m.run.Load(); run != nil {
		run.stop()
		<-run.done
	}
}

// Crash is Stop with no handover.
func (m *Member) Crash() {
	if server := m.server(); server != nil {
		m.run.Load().disk.detach()
		server.HardStop()
	}
	m.Stop()
}

// Restart is Stop and then Start.
func (m *Member) Restart(ctx context.Context) error {
	m.Stop()
	return m.Start(ctx)
}

// Start starts a stopped member. A prepared one joins, so its PeerURL must have
// been added. Start waits until the member serves, unless too few members run to
// form a quorum: then connections to it hang until others have started.
func (m *Member) Start(ctx context.Context) error {
	if m.Running() {
		return nil
	}
	peers := m.Name + "=" + m.PeerURL() // ignored once the member has data
	if m.ID() == 0 {
		if err := poll(ctx, func(context.Context) (err error) {
			peers, err = m.peersToJoin()
			return err
		}); err != nil {
			return fmt.Errorf("join %s: %w", m.Name, err)
		}
	}
	if err := m.launch(peers, true); err != nil {
		return err
	}
	if server := m.server(); server != nil && (m.Impaired() || !m.etcd.quorumWorks(server)) {
		return nil
	}
	return m.AwaitReady(ctx)
}

// Launch starts a prepared member with the caller's --initial-cluster, and does
// not wait until it serves. Its PeerURL must have been added.
func (m *Member) Launch(ctx context.Context, initialCluster string) error {
	if !m.listed() {
		return fmt.Errorf("no running member lists %s: add the member first", m.PeerURL())
	}
	if err := poll(ctx, func(context.Context) error {
		_, err := m.peersToJoin()
		return err
	}); err != nil {
		return err
	}
	return m.launch(initialCluster, true)
}

// AwaitReady waits until a started member serves clients.
func (m *Member) AwaitReady(ctx context.Context) error {
	run := m.run.Load()
	if run == nil {
		return fmt.Errorf("wait for etcd member %s: it was never started", m.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select {
	case <-run.server.ReadyNotify():
		return nil
	case <-run.done:
		return fmt.Errorf("etcd member %s stopped before it served", m.Name)
	case <-ctx.Done():
		return fmt.Errorf("wait for etcd member %s to find a quorum: %w", m.Name, ctx.Err())
	}
}

// peersToJoin returns the initial cluster once every running member lists m,
// since a joining member checks its list against any one of them.
func (m *Member) peersToJoin() (string, error) {
	var peers []string
	self := m.Name + "=" + m.PeerURL()
	for _, other := range m.etcd.Members() {
		server := other.server()
		if server == nil {
			continue
		}
		peers = nil
		for _, listed := range server.Cluster().Members() {
			if listed.PeerURLs[0] == m.PeerURL() {
				peers = append(peers, self)
			} else {
				peers = append(peers, listed.ID.String()+"="+listed.PeerURLs[0])
			}
		}
		if !slices.Contains(peers, self) {
			return "", fmt.Errorf("%s does not list %s: add the member first", other.Name, m.PeerURL())
		}
	}
	if peers == nil {
		return "", errors.New("no member is running")
	}
	return strings.Join(peers, ","), nil
}

func (m *Member) launch(peers string, existing bool) error {
	return m.launchWith(Flags{InitialCluster: peers, Existing: existing})
}

func (m *Member) launchWith(flags Flags) error {
	cfg, err := m.config()
	if err != nil {
		return fmt.Errorf("configure etcd member %s: %w", m.Name, err)
	}
	cfg.Name, cfg.InitialClusterToken = cmp.Or(flags.Name, cfg.Name), cmp.Or(flags.Token, cfg.InitialClusterToken)
	cfg.InitialCluster = flags.InitialCluster
	if flags.Existing {
		cfg.ClusterState = embed.ClusterStateFlagExisting
	}
	embedded, err := embed.StartEtcd(cfg)
	if err != nil {
		return fmt.Errorf("start etcd member %s: %w", m.Name, err)
	}
	ctx, stop := context.WithCancel(context.Background())
	run := &memberRun{server: embedded.Server, stop: stop, done: make(chan struct{})}
	m.id.Store(uint64(run.server.MemberID()))
	m.run.Store(run)
	m.Relay.SetDown(false)
	m.direct.SetDown(false)
	go func() {
		defer close(run.done)
		select {
		case <-ctx.Done():
		case <-run.server.StoppingNotify():
		}
		m.Relay.SetDown(true)
		run.disk.detach()
		// Close waits for ever on a member that has found no quorum, and for
		// seconds on a leader whose successor is gone.
		impatience := time.AfterFunc(500*time.Millisecond, run.server.HardStop)
		defer impatience.Stop()
		embedded.Close()
		m.direct.SetDown(true)
	}()
	if m.currentFaults().stalled {
		return run.disk.stall(run.server)
	}
	return nil
}

func (m *Member) config() (*embed.Config, error) {
	e := m.etcd
	m.mu.Lock()
	serving, trusted := m.serving, m.trusted
	m.mu.Unlock()
	f := files{dir: m.dir}
	if e.opts.endorsed {
		var err error
		if serving, err = e.privateCA.endorse(serving); err != nil {
			return nil, err
		}
	}
	tlsInfo := func(name string, issuer *CA, names []string, trusted []byte) transport.TLSInfo {
		cert, key := f.issue(name, issuer, CertOptions{CommonName: m.Node, Names: names, Usage: PeerUsage})
		return transport.TLSInfo{CertFile: cert, KeyFile: key, TrustedCAFile: f.write(name+"-ca.crt", trusted), ClientCertAuth: true}
	}
	urls := func(scheme, addr string) []url.URL { return []url.URL{{Scheme: scheme, Host: addr}} }

	cfg := embed.NewConfig()
	names := []string{"localhost", loopback, m.Node}
	cfg.PeerTLSInfo = tlsInfo("peer", e.privateCA, names, e.privateCA.CertPEM)
	if e.opts.ServerNames != nil {
		names = e.opts.ServerNames
	}
	if !e.opts.Plain {
		cfg.ClientTLSInfo = tlsInfo("server", serving, names, append(Bundle(trusted...), e.privateCA.CertPEM...))
	}
	cfg.Name, cfg.Dir, cfg.InitialClusterToken = m.Name, m.dataDir(), e.clusterToken()
	cfg.ListenClientUrls, cfg.AdvertiseClientUrls = urls(e.clientScheme(), m.client.addr()), urls(e.clientScheme(), m.Relay.Addr())
	cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = urls("https", m.peer.addr()), urls("https", m.peer.addr())
	if m.gate != nil {
		cfg.ListenPeerUrls = urls("http", m.gate.behind.addr())
	}
	// Shorter election timeouts cause spurious elections under the race detector.
	cfg.TickMs, cfg.ElectionMs = 50, 1000
	cfg.UnsafeNoFsync = true
	cfg.EnableGRPCGateway = false
	cfg.GRPCAdditionalServerOptions = append(cfg.GRPCAdditionalServerOptions, containRemovalPanic())
	if e.rootPass != "" {
		cfg.GRPCAdditionalServerOptions = append(cfg.GRPCAdditionalServerOptions, e.rootPass.honouredBy(m)...)
	}
	cfg.BcryptCost = 4 // This is the lowest. At the default, a login takes a second under the race detector.
	cfg.QuotaBackendBytes = e.opts.QuotaBytes
	cfg.MaxConcurrentStreams = cmp.Or(e.opts.MaxStreams, cfg.MaxConcurrentStreams)
	cfg.StrictReconfigCheck = !e.opts.SkipReconfigCheck
	// Only what ends the process is worth printing.
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(zapcore.NewCore(
		zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), os.Stderr, zap.PanicLevel)))
	return cfg, f.err
}

func (m *Member) close() {
	m.mu.Lock()
	admin := m.admin
	m.mu.Unlock()
	if admin != nil {
		_ = admin.Close()
	}
	m.Stop()
	for _, relay := range []*Relay{m.Relay, m.direct} {
		if relay != nil {
			relay.Close()
		}
	}
	if m.gate != nil {
		m.gate.close()
	}
	m.client.release()
	m.peer.release()
	_ = os.RemoveAll(m.dir)
}
