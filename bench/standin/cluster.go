package standin

import (
	"crypto/tls"
	"io"
	"log"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
)

// quiet drops the servers' complaints about connections that were cut or refused.
var quiet = log.New(io.Discard, "", 0)

// Cluster is one API server and the etcd members behind it. It is safe for
// concurrent use.
type Cluster struct {
	Credentials Credentials

	fleet     *Fleet
	identity  types.UID
	etcdID    uint64
	memberIDs [Members]uint64
	pki       *pki
	server    *http.Server
	serving   sync.WaitGroup

	tls                  atomic.Pointer[tlsConfigs]
	silent               atomic.Bool
	sockets, nodeWatches atomic.Int64

	mu    sync.Mutex
	links map[*link]struct{}
}

// Use counts what a cluster's clients have opened so far.
type Use struct{ Sockets, NodeWatches int64 }

// loopback returns a cluster's address. Only Linux has more than one by default.
func loopback(number int) netip.Addr {
	if runtime.GOOS != "linux" {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.AddrFrom4([4]byte{127, byte(100 + number/250/250), byte(number / 250 % 250), byte(1 + number%250)})
}

func startCluster(f *Fleet, number int, primes Primes) (*Cluster, error) {
	address := loopback(number)
	pki, err := newPKI(primes, number, address)
	if err != nil {
		return nil, err
	}
	socket, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(address, 0)))
	if err != nil {
		return nil, err
	}
	c := &Cluster{fleet: f, identity: uuid.NewUUID(), etcdID: randomID(), pki: pki, links: map[*link]struct{}{}}
	if c.Credentials, err = pki.credentials(socket.Addr().String()); err != nil {
		_ = socket.Close()
		return nil, err
	}
	for i := range c.memberIDs {
		c.memberIDs[i] = randomID()
	}
	c.tls.Store(pki.tlsConfigs())
	c.server = &http.Server{
		Handler: c.authenticated(c.serveAPI), ConnContext: c.withVerdict, ErrorLog: quiet,
		Protocols: new(http.Protocols),
		// These are kube-apiserver's.
		ReadHeaderTimeout: 32 * time.Second,
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: 100, MaxReadFrameSize: 256 << 10, MaxReceiveBufferPerStream: 256 << 10},
	}
	c.server.Protocols.SetHTTP1(true)
	c.server.Protocols.SetHTTP2(true)
	c.serving.Go(func() { _ = c.server.Serve(listener{socket, c}) }) // It fails only when it is closed.
	return c, nil
}

func randomID() uint64 { return rand.Uint64() | 1 } //nolint:gosec // An ID needs no secrecy.

// listener puts each of a cluster's connections behind a link and TLS.
type listener struct {
	net.Listener
	cluster *Cluster
}

func (l listener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := l.cluster
	link := newLink(socket, c)
	c.sockets.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.links[link] = struct{}{}
	return tls.Server(link, c.tls.Load().api), nil
}

// drop closes a link's socket at once.
func (c *Cluster) drop(l *link) {
	_ = l.Conn.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.links, l)
}

// Use returns the counts so far.
func (c *Cluster) Use() Use { return Use{c.sockets.Load(), c.nodeWatches.Load()} }

// Cut closes all connections, and loses what was on its way.
func (c *Cluster) Cut() {
	c.mu.Lock()
	links := slices.Collect(maps.Keys(c.links))
	c.mu.Unlock()
	for _, l := range links {
		c.drop(l)
	}
}

// Restart is a Cut after which no earlier TLS session can be resumed.
func (c *Cluster) Restart() {
	c.tls.Store(c.pki.tlsConfigs())
	c.Cut()
}

// Silence loses all data on all connections, new ones included, until Recover.
func (c *Cluster) Silence() { c.silent.Store(true) }

// Recover ends a silence. It cuts the connections, since they have lost data.
func (c *Cluster) Recover() {
	c.silent.Store(false)
	c.Cut()
}

func (c *Cluster) close() {
	c.Cut()
	_ = c.server.Close()
	c.serving.Wait()
	c.Cut() // The server does not close a connection that has become a tunnel.
}
