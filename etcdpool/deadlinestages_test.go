package etcdpool_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file has the columns of the table in deadline_test.go: the stages that can hang.

// A hangStart is the state in which calls find the cluster. In each, they are
// made on clients that were obtained while all was well.
type hangStart string

const (
	// The pool holds nothing, as before a first connection.
	afterEviction hangStart = "after an eviction"
	// The sockets to the API server are gone, and with them the tunnel.
	afterCut hangStart = "after a cut"
	// The socket to etcd alone is gone.
	afterEtcdCut hangStart = "after a cut of etcd"
	whileUp      hangStart = "while connected"
)

type hangStage struct {
	name  string
	start hangStart
	// blocks are the calls that wait for the stage. The others must get through.
	blocks callGroup
	// hang makes the stage hang, and returns how to count what has reached it.
	hang func(*hangRig) (reached func() int)
	// each are the calls that reach the stage one by one, and do not share a dial or a list.
	each           callGroup
	plugin, direct bool
}

func (s hangStage) String() string { return s.name + " " + string(s.start) }

func (s hangStage) holds(call methodCall) bool {
	return (s.blocks|clusterWaits|poolWaits)&call.group != 0
}

const (
	apiRequests = objectCalls | clientsetCalls | watchOpenings
	apiUsers    = apiGetters | apiRequests | firstReads | syncedReads | podDials
	etcdUsers   = etcdGetters | etcdCalls | snapshots
	// An eviction leaves no informer to wait for, and a cut leaves the list of members.
	firstDialUsers = apiUsers | etcdUsers | nodeLists
	redialUsers    = apiUsers | etcdUsers | cacheSyncs
)

var hangStages = []hangStage{
	{name: "Secret read", start: afterEviction, blocks: firstDialUsers, hang: func(r *hangRig) func() int { return r.secretRead.hang() }},
	{name: "signer", start: afterEviction, blocks: nodeLists | etcdUsers, hang: func(r *hangRig) func() int { return r.signer.hang() }},

	{name: "plugin", start: afterEviction, blocks: firstDialUsers, hang: hangPlugin, plugin: true},
	{name: "plugin", start: afterCut, blocks: redialUsers, hang: hangPlugin, plugin: true},
	{name: "plugin", start: whileUp, blocks: apiRequests | firstReads | cacheSyncs | podDials, hang: hangPlugin, plugin: true},

	{name: "TCP", start: afterEviction, blocks: firstDialUsers, hang: hangTCP},
	{name: "TCP", start: afterCut, blocks: redialUsers, hang: hangTCP},
	{name: "TLS", start: afterEviction, blocks: firstDialUsers, hang: hangTLS},
	{name: "TLS", start: afterCut, blocks: redialUsers, hang: hangTLS},
	{name: "first answer", start: afterCut, blocks: redialUsers, hang: hangRequests(pathHas("/"), hangs)},

	{name: "discovery", start: whileUp, blocks: objectCalls | firstReads | cacheSyncs, hang: hangRequests(pathIs("/api/v1"), hangs)},
	{name: "headers", start: whileUp, blocks: apiRequests | firstReads | cacheSyncs, each: apiRequests, hang: hangRequests(isCallers, hangs)},
	{
		name: "body", start: whileUp, blocks: objectCalls | clientsetCalls | firstReads | cacheSyncs, each: apiRequests,
		hang: hangRequests(isCallers, hangsInBody),
	},

	{name: "list of pods", start: afterEviction, blocks: nodeLists | etcdUsers, hang: hangRequests(pathIs(probePath+"/pods"), hangs)},
	{name: "upgrade", start: afterEviction, blocks: podDials | etcdUsers, hang: hangRequests(pathHas("/portforward", "/exec"), hangs)},
	{name: "upgrade", start: afterEtcdCut, blocks: podDials | etcdUsers, hang: hangRequests(pathHas("/portforward", "/exec"), hangs)},

	{name: "direct TCP to etcd", start: afterEviction, blocks: etcdUsers, hang: hangEtcdTCP, direct: true},
	{name: "direct TCP to etcd", start: afterEtcdCut, blocks: etcdUsers, hang: hangEtcdTCP, direct: true},
	{name: "direct TLS to etcd", start: afterEtcdCut, blocks: etcdUsers, hang: hangEtcdTLS, direct: true},
	{name: "tunnelled TLS to etcd", start: afterEtcdCut, blocks: etcdUsers, hang: hangEtcdTLS},
	{name: "etcd's answer", start: whileUp, blocks: etcdCalls | snapshots, hang: hangEtcdAnswers},
	{name: "a snapshot's body", start: whileUp, blocks: snapshots, each: snapshots, hang: func(r *hangRig) func() int { return r.laterChunks.hang() }},
}

func hangTCP(r *hangRig) func() int     { return r.apiDial.hang() }
func hangEtcdTCP(r *hangRig) func() int { return r.etcdDial.hang() }
func hangTLS(r *hangRig) func() int     { return silence(r.Relay()) }
func hangEtcdTLS(r *hangRig) func() int { return silence(r.etcdRelay) }

// silence has a relay accept new sockets, and pass nothing on.
func silence(relay *testutil.Relay) func() int {
	before := relay.Accepted()
	relay.Freeze()
	return func() int { return relay.Accepted() - before }
}

func hangEtcdAnswers(r *hangRig) func() int {
	before := r.tap.count("Put")
	r.etcdRelay.Freeze()
	return func() int { return r.tap.count("Put") - before }
}

func hangPlugin(r *hangRig) func() int {
	r.plugin.hang()
	return func() int { return len(r.plugin.processes("hung")) }
}

func hangRequests(matches func(*http.Request) bool, hook testutil.Hook) func(*hangRig) func() int {
	return func(r *hangRig) func() int {
		var n atomic.Int32
		r.Front.Intercept(only(matches, counted(&n, hook)))
		return func() int { return int(n.Load()) }
	}
}

func pathIs(want string) func(*http.Request) bool {
	return func(r *http.Request) bool { return r.URL.Path == want }
}

// isCallers matches what the table's calls ask for, and nothing that the pool needs for itself.
func isCallers(r *http.Request) bool {
	return pathHas("/limitranges", "/absent/")(r) || pathIs("/api/v1/namespaces")(r)
}

func hangsInBody(w http.ResponseWriter, r *http.Request, _ http.Handler) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprint(w, `{"kind": `)
	_ = http.NewResponseController(w).Flush() // It fails if the client has left.
	<-r.Context().Done()
}

// A hookHang makes one of the user's hooks wait for its context, once hang has been called.
type hookHang struct {
	hanging atomic.Bool
	reached atomic.Int32
}

func (h *hookHang) hang() (reached func() int) {
	h.hanging.Store(true)
	return func() int { return int(h.reached.Load()) }
}

func (h *hookHang) pass(ctx context.Context) error {
	if !h.hanging.Load() {
		return nil
	}
	h.reached.Add(1)
	<-ctx.Done()
	return ctx.Err()
}

// dial stands in for a host that drops packets, which loopback cannot be.
func (h *hookHang) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if err := h.pass(ctx); err != nil {
		return nil, err
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}

// intercept passes on the first chunk of each snapshot, and hangs before the next.
func (h *hookHang) intercept(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil || path.Base(method) != "Snapshot" {
		return stream, err
	}
	return &hangingStream{ClientStream: stream, ctx: ctx, hook: h}, nil
}

type hangingStream struct {
	grpc.ClientStream
	ctx   context.Context
	hook  *hookHang
	begun bool
}

func (s *hangingStream) RecvMsg(message any) error {
	if s.begun {
		if err := s.hook.pass(s.ctx); err != nil {
			return status.FromContextError(err).Err()
		}
	}
	s.begun = true
	return s.ClientStream.RecvMsg(message)
}

// A hangRig is a pool with clients, in which one stage hangs. Rigs share an API
// server and an etcd member, and each has its own paths to them.
type hangRig struct {
	*fixture
	stage     hangStage
	node      *testutil.Node
	etcdRelay *testutil.Relay
	plugin    *execPlugin // nil unless the stage has one
	tap       etcdTap
	reached   func() int

	secretRead, signer, apiDial, etcdDial, laterChunks hookHang
	// deleted keeps a getter that comes after Forget from starting the cluster afresh.
	deleted atomic.Bool

	liveClient, cachedClient client.Client
	cache                    cache.Cache
	clientset                kubernetes.Interface
	anyVoter, oneMember      *etcdpool.EtcdClient
}

func newHangRig(t *testing.T, shared *testutil.Cluster, stage hangStage, timeouts option) *hangRig {
	t.Helper()
	r := &hangRig{stage: stage, node: shared.Node(0)}
	r.etcdRelay = testutil.NewTestRelay(t, r.node.Member.Relay.Addr())
	r.fixture = newFixture(t, behindGateway(0), timeouts, r.tap.install, func(o *etcdpool.Options) { r.configure(o, shared) })
	r.secrets.Set(testutil.TLSSecret(r.Key, "etcd", shared.Etcd.CA().CertPEM, nil))
	if stage.plugin {
		r.plugin = r.newPlugin()
		r.plugin.answerExpired()
		r.secrets.Set(r.plugin.secret())
	}

	// A watch keeps the cluster from being evicted too soon.
	hold := testutil.Must(r.pool.Watch(r.Key, "hold", &corev1.Node{}, toolscache.ResourceEventHandlerFuncs{}))
	testutil.Eventually(t, "all clients work", r.obtainClients)
	hold.Stop()
	r.beginHang()
	return r
}

func (r *hangRig) configure(o *etcdpool.Options, shared *testutil.Cluster) {
	secrets, signer := o.Credentials, &vault{ca: shared.Etcd.CA()}
	o.Credentials = kubeconfig.SourceFunc(func(ctx context.Context, req kubeconfig.Request) (map[string][]byte, error) {
		if err := r.secretRead.pass(ctx); err != nil {
			return nil, err
		}
		return secrets.Read(ctx, req)
	})

	o.EtcdDialOptions = append(o.EtcdDialOptions, grpc.WithChainStreamInterceptor(r.laterChunks.intercept))

	port := netip.MustParseAddrPort(r.etcdRelay.Addr()).Port()
	r.node.Kubelet.Route(r.node.Pod, int32(port), r.etcdRelay.Addr())
	profile := etcdpool.Profile{Dial: r.apiDial.dial, Route: etcdpool.PortForward{Selector: shared.Selector(), Port: int(port)}}
	if r.stage.direct {
		profile.Route = etcdpool.Direct{Dial: r.etcdDial.dial, Endpoints: []etcdpool.Endpoint{{Address: r.etcdRelay.Addr(), Node: r.node.Name}}}
	}
	profile.Policy.AllowExec = []string{"/bin/sh"}
	profile.Certificate.Signer = func(ctx context.Context, req kubeconfig.SigningRequest) ([]byte, error) {
		if err := r.signer.pass(ctx); err != nil {
			return nil, err
		}
		return signer.sign(ctx, req)
	}
	o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
		if r.deleted.Load() {
			return profile, remoteerr.New(remoteerr.APIServer, remoteerr.Closed, errors.New("the cluster was deleted"))
		}
		return profile, nil
	}
	if r.stage.start == afterEviction {
		o.IdleTimeout = 100 * time.Millisecond
	}
}

func (r *hangRig) obtainClients() error {
	ctx := r.t.Context()
	var errs [6]error
	r.liveClient, errs[0] = r.pool.LiveClient(ctx, r.Key)
	r.cachedClient, errs[1] = r.pool.Client(ctx, r.Key)
	r.cache, errs[2] = r.pool.Cache(ctx, r.Key)
	r.clientset, errs[3] = r.pool.Clientset(ctx, r.Key)
	r.anyVoter, errs[4] = r.pool.Etcd(ctx, r.Key)
	r.oneMember, errs[5] = r.pool.EtcdMember(ctx, r.Key, r.node.Name)
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	// RequestProgress does nothing on a client that has never watched.
	return errors.Join(readNode(ctx, r), openEtcdWatch(ctx, r.anyVoter), openEtcdWatch(ctx, r.oneMember))
}

func (r *hangRig) beginHang() {
	r.t.Helper()
	if r.stage.start == afterEviction {
		r.awaitState(etcdpool.StateIdle)
		r.awaitNoSockets()
	}
	r.reached = r.stage.hang(r)
	testutil.NoError(r.t, r.pool.Connect(r.Key))

	// A call that is sent before the pool has noticed a cut fails at once, and rightly.
	etcdIsGone := func() error { return errOf(r.pool.Etcd(expired(), r.Key)) }
	switch r.stage.start {
	case afterCut:
		r.Relay().Cut()
		r.awaitFailures(etcdIsGone, func() error { return errOf(r.pool.LiveClient(expired(), r.Key)) }, func() error { return readNode(expired(), r) })
	case afterEtcdCut:
		r.etcdRelay.Cut()
		r.awaitFailures(etcdIsGone)
	}
}

func (r *hangRig) awaitFailures(calls ...func() error) {
	r.t.Helper()
	works := func(call func() error) bool { return call() == nil }
	testutil.EventuallyEqual(r.t, "whether a cut connection still serves", func() bool { return slices.ContainsFunc(calls, works) }, false)
}

func (r *hangRig) awaitNoSockets() {
	r.t.Helper()
	testutil.EventuallyEqual(r.t, "sockets", func() int { return r.Relay().Open() + r.etcdRelay.Open() }, 0)
}

// keptFromEtcd has a call refused on its connection if the stage does not stop
// it, since it might harm the member that all rigs share.
func (r *hangRig) keptFromEtcd(ctx context.Context) context.Context {
	if r.stage.blocks&etcdCalls != 0 {
		return ctx
	}
	return answeredBy(ctx, func() error { return rpctypes.ErrGRPCPermissionDenied })
}

// expired returns a context with which a call takes what is there, and waits for nothing.
func expired() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 0)
	cancel()
	return ctx
}
