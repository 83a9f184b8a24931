//go:build linux

package etcdproc

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// A Member is one etcd process and its data.
type Member struct {
	// Node is its machine's name, and Name its own. They are the same unless the
	// test changes Name before the first start.
	Node, Name string
	// Flags are added to its next start's, and outrank the rig's own.
	Flags []string
	// Relay is the advertised client URL. It refuses connections while no process runs.
	Relay *testutil.Relay
	// Admin is a client of this member alone, as the user root, that bypasses Relay.
	// It ignores the endpoint argument of Status and the like.
	Admin *clientv3.Client

	cluster     *Cluster
	host        *host
	server, dir string
	id          atomic.Uint64
	run         atomic.Pointer[run] // the latest
}

// run lasts from one start to the next exit.
type run struct {
	*testutil.Child
	disk *disk
	// ended is closed once the relay shows the exit.
	ended chan struct{}
}

func newAdmin(t testing.TB, address string, config *tls.Config) *clientv3.Client {
	client, err := testutil.NewAdmin(config, "https://"+address)
	testutil.NoError(t, err)
	client.Maintenance = clientv3.NewMaintenanceFromMaintenanceClient(clientv3.RetryMaintenanceClient(client, client.ActiveConnection()), client)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// ID returns the member's ID, or 0 if it has never been seen to serve.
func (m *Member) ID() uint64 { return m.id.Load() }

// PeerURL returns the URL by which to add the member to the cluster.
func (m *Member) PeerURL() string { return m.host.peerURL }

func (m *Member) dataDir() string { return filepath.Join(m.dir, "data") }

// Running reports whether there is a process, frozen or not.
func (m *Member) Running() bool {
	r := m.run.Load()
	if r == nil {
		return false
	}
	select {
	case <-r.ended:
		return false
	default:
		return true
	}
}

// Join starts a prepared member that has been added. It does not wait until it serves.
func (m *Member) Join(initialCluster string) {
	m.launch("--initial-cluster", initialCluster, "--initial-cluster-state", "existing")
}

// Start starts a member on its data, unless it runs. It does not wait until it
// serves, which takes a quorum.
func (m *Member) Start() {
	if !m.Running() {
		m.Join(initialCluster([]*Member{m})) // Its data outranks the flags.
	}
}

func (m *Member) launch(flags ...string) {
	c := m.cluster
	c.t.Helper()
	election := cmp.Or(c.options.Election, time.Second).Milliseconds()
	r := &run{disk: &disk{}, ended: make(chan struct{})}
	var err error
	r.Child, err = testutil.StartChild(m.server, slices.Concat([]string{
		"--name", m.Name, "--data-dir", m.dataDir(), "--logger", "zap", "--log-level", "warn",
		"--listen-client-urls", "https://" + m.host.clientAddr, "--advertise-client-urls", m.Relay.URL(),
		"--listen-peer-urls", "http://" + m.host.peerAddr, "--initial-advertise-peer-urls", m.PeerURL(),
		"--client-cert-auth", "--trusted-ca-file", filepath.Join(c.dir, "ca.crt"), "--enable-grpc-gateway=false",
		"--cert-file", filepath.Join(c.dir, "server.crt"), "--key-file", filepath.Join(c.dir, "server.key"),
		"--election-timeout", fmt.Sprint(election), "--heartbeat-interval", fmt.Sprint(election / 10),
	}, c.options.Flags, flags, m.Flags), filepath.Join(m.dir, "log"), r.disk.attach)
	testutil.NoError(c.t, err)
	m.run.Store(r)
	m.Relay.SetDown(false)
	go func() {
		defer close(r.ended)
		<-r.Exited()
		r.disk.close()
		m.Relay.SetDown(true)
	}()
}

// AwaitReady waits until the member serves clients.
func (m *Member) AwaitReady() {
	m.cluster.t.Helper()
	testutil.Eventually(m.cluster.t, m.Name+" serves", func() error {
		if !m.Running() {
			m.cluster.t.Fatalf("%s has exited:\n%s", m.Name, m.LogTail())
		}
		return m.Identify()
	})
}

// Identify asks the member once for its ID, which it gives if it serves.
func (m *Member) Identify() error {
	ctx, cancel := context.WithTimeout(m.cluster.t.Context(), time.Second)
	defer cancel()
	status, err := m.Admin.Status(ctx, "")
	if err == nil {
		m.id.Store(status.Header.GetMemberId())
	}
	return err
}

func (m *Member) hasClusterVersion() error {
	client := http.Client{Timeout: attemptLimit, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + m.host.peerAddr + "/version")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	// A cluster has the version 3.0.0 until all members have said theirs.
	if err == nil && (strings.Contains(string(text), "not_decided") || strings.Contains(string(text), `"3.0.0"`)) {
		return errors.New(string(text))
	}
	return err
}

// LogTail returns the end of what the latest process has logged.
func (m *Member) LogTail() []byte { return m.run.Load().LogTail() }

// Kill ends the process at once, if there is one. The host refuses connections.
func (m *Member) Kill() {
	if r := m.run.Load(); r != nil {
		r.Kill()
		<-r.ended
	}
}

// Stop ends the process in good order, as a kubelet does, and waits until it has gone.
func (m *Member) Stop() {
	if r := m.run.Load(); r != nil {
		r.Signal(syscall.SIGTERM)
		<-r.ended
	}
}

// Program returns the path of the etcd program that the member starts with.
func (m *Member) Program() string { return m.server }

// Install makes the member's next start run another etcd program.
func (m *Member) Install(server string) { m.server = server }

// PowerOff is Kill, but the host is silent.
func (m *Member) PowerOff() {
	m.Kill()
	m.Relay.Freeze()
	m.Relay.SetDown(false)
}

// Freeze stops the process, whose sockets stay open.
func (m *Member) Freeze() { m.run.Load().Signal(syscall.SIGSTOP) }

func (m *Member) thaw() { m.run.Load().Signal(syscall.SIGCONT) }

// Heal ends the faults of the member's process, disk and links.
func (m *Member) Heal() {
	m.cluster.network.heal(m.host)
	if m.Running() {
		m.thaw()
		m.run.Load().disk.resume()
	} else {
		m.Relay.SetDown(true)
	}
	m.Relay.Heal()
}
