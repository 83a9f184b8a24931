package testutil_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func listNodes(t *testing.T, k testutil.Kubeconfig) error {
	_, err := kubernetes.NewForConfigOrDie(k.RESTConfig()).CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	return err
}

func forwardPath(n *testutil.Node) string {
	return "/api/v1/namespaces/kube-system/pods/" + n.Pod + "/portforward"
}

func TestClientGoForwardsToEtcd(t *testing.T) {
	t.Parallel()
	for name, front := range map[string]bool{"direct": false, "through a front": true} {
		t.Run(name, func(t *testing.T) {
			c := testutil.NewTestCluster(t, testutil.ClusterOptions{Front: front})
			var secret corev1.Secret
			testutil.NoError(t, testutil.NewSecretStore(c.Secrets()...).Get(t.Context(), client.ObjectKeyFromObject(c.KubeconfigSecret()), &secret))
			config := testutil.Must(clientcmd.RESTConfigFromKubeConfig(secret.Data["value"]))
			transport, upgrader, err := spdy.RoundTripperFor(config)
			testutil.NoError(t, err)
			target := testutil.Must(url.Parse(config.Host + forwardPath(c.Node(0))))
			stop, ready, done := make(chan struct{}), make(chan struct{}), make(chan error, 1)
			dialer := spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, target)
			forwarder := testutil.Must(portforward.NewOnAddresses(dialer, []string{"127.0.0.1"}, []string{":2379"}, stop, ready, io.Discard, io.Discard))
			go func() { done <- forwarder.ForwardPorts() }()
			select {
			case <-ready:
			case err := <-done:
				t.Fatal(err)
			}
			conn, err := tls.Dial("tcp", fmt.Sprint("127.0.0.1:", testutil.Must(forwarder.GetPorts())[0].Local), testutil.Must(c.Etcd.CA().ClientTLS()))
			testutil.NoError(t, err)
			if got := conn.ConnectionState().PeerCertificates[0].Subject.CommonName; got != c.Node(0).Name {
				t.Errorf("reached %s, want %s", got, c.Node(0).Name)
			}
			_ = conn.Close()
			close(stop)
			<-done
			testutil.EventuallyEqual(t, "the tunnel has closed", c.Node(0).Kubelet.Tunnels, testutil.Tunnels{SPDY: 1})
			testutil.EventuallyEqual(t, "etcd's connection has closed", c.Node(0).Member.Relay.Open, 0)
			if got := c.API.Count(testutil.Request{User: c.User, Resource: "pods/portforward"}); got != 1 {
				t.Errorf("counted %d port-forwards, want 1", got)
			}
		})
	}
}

func TestKubeletReportsAStoppedMemberAndRefusesWebSocket(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{})
	n := c.Node(0)
	dial := func() (*websocket.Conn, error) {
		dialer := websocket.Dialer{
			TLSClientConfig: testutil.Must(rest.TLSConfigFor(c.Kubeconfig().RESTConfig())),
			Subprotocols:    []string{"v4.channel.k8s.io"},
		}
		conn, resp, err := dialer.DialContext(t.Context(), "wss://"+c.Relay().Addr()+forwardPath(n)+"?ports=2379", nil)
		if resp != nil {
			_ = resp.Body.Close()
		}
		return conn, err
	}
	n.Member.Stop()
	conn, err := dial()
	testutil.NoError(t, err)
	for message := []byte(nil); !strings.Contains(string(message), "connection refused"); {
		_, message, err = conn.ReadMessage()
		testutil.NoError(t, err)
	}
	_ = conn.Close()

	n.Kubelet.RefuseWebSocket(true)
	if _, err := dial(); !errors.Is(err, websocket.ErrBadHandshake) {
		t.Errorf("dial: %v, want a refused upgrade", err)
	}
	testutil.EventuallyEqual(t, "both are counted", n.Kubelet.Tunnels, testutil.Tunnels{WebSocket: 1, Refused: 1})
}

func TestRevokedTokenIsRejected(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true, Front: true})
	fronted := c.TokenKubeconfig()
	direct := fronted
	direct.Server = c.API.URL()
	testutil.NoError(t, listNodes(t, fronted))
	testutil.NoError(t, listNodes(t, direct))

	c.API.RevokeToken(fronted.Token)
	if err := listNodes(t, fronted); !apierrors.IsUnauthorized(err) {
		t.Errorf("through the front: %v, want 401", err)
	}
	testutil.NoError(t, c.API.AwaitRevoked(t.Context(), direct.Token))
	if err := listNodes(t, direct); !apierrors.IsUnauthorized(err) {
		t.Errorf("direct: %v, want 401", err)
	}
	if got := c.API.Count(testutil.Request{User: c.User, Verb: "list", Resource: "nodes"}); got != 2 {
		t.Errorf("counted %d lists, want 2", got)
	}
}

func TestClientCertificatesAreJudgedAlikeByServerAndFront(t *testing.T) {
	t.Parallel()
	for _, front := range []bool{false, true} {
		c := testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true, Front: front})
		stranger := testutil.Must(testutil.NewCA(testutil.CertOptions{}))
		for _, tc := range []struct {
			name   string
			client *testutil.KeyPair
			want   func(error) bool
		}{
			{"second CA", testutil.Must(c.API.SecondCA.Client("a", testutil.MastersGroup)), func(err error) bool { return err == nil }},
			{"no role", testutil.Must(c.API.CA.Client("b")), apierrors.IsForbidden},
			{"anonymous", nil, apierrors.IsForbidden},
			{"unknown CA", testutil.Must(stranger.Client("c", testutil.MastersGroup)), apierrors.IsUnauthorized},
		} {
			k := c.Kubeconfig()
			k.Client = tc.client
			if err := listNodes(t, k); !tc.want(err) {
				t.Errorf("%s, front=%v: unexpected result %v", tc.name, front, err)
			}
		}
	}
}

func TestFrontServesUnderAnotherCA(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true, Front: true})
	testutil.NoError(t, c.Front.SetCAs(c.API.SecondCA, c.API.CA))
	k := c.Kubeconfig()
	if _, ok := errors.AsType[*tls.CertificateVerificationError](listNodes(t, k)); !ok {
		t.Error("the old CA still verifies the server")
	}
	k.CA = c.API.SecondCA.CertPEM
	testutil.NoError(t, listNodes(t, k))
}

func TestProxyRoutesToAMovedEndpoint(t *testing.T) {
	t.Parallel()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{NoEtcd: true})
	proxy, closed := testutil.NewTestProxy(t), testutil.ClosedAddr(t)
	proxy.Route(closed, testutil.Must(c.MoveEndpoint()).Addr())
	k := c.Kubeconfig()
	k.Server, k.ProxyURL = "https://"+closed, proxy.URL()
	testutil.NoError(t, listNodes(t, k))
	if proxy.Connects() != 1 || c.Relay().Accepted() != 1 {
		t.Errorf("%d tunnels and %d connections, want 1 of each", proxy.Connects(), c.Relay().Accepted())
	}
}

func TestMembersComeAndGoWithTheirPods(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	c := testutil.NewTestCluster(t, testutil.ClusterOptions{Etcd: testutil.EtcdOptions{Members: 2, SkipReconfigCheck: true}})
	pods := func() int {
		opts := metav1.ListOptions{LabelSelector: c.Selector(), FieldSelector: "status.phase=Running"}
		return len(testutil.Must(c.API.Client.CoreV1().Pods("kube-system").List(ctx, opts)).Items)
	}
	expectSize := func(want int) {
		t.Helper()
		testutil.EventuallyEqual(t, "etcd lists the members", func() int {
			list, err := c.Etcd.Admin().MemberList(ctx)
			if err != nil {
				return 0
			}
			return len(list.Members)
		}, want)
		if got := pods(); got != want {
			t.Errorf("%d pods, want %d", got, want)
		}
	}
	_, err := c.AddMember(ctx)
	testutil.NoError(t, err)
	expectSize(3)
	testutil.NoError(t, c.RemoveMember(ctx, c.Node(0)))
	expectSize(2)
	testutil.NoError(t, c.Close())
	if got := pods(); got != 0 {
		t.Errorf("%d pods outlived the cluster", got)
	}
}

func TestAPIServerRestartsAndCompacts(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	s := testutil.NewTestAPIServer(t, testutil.APIServerOptions{DisableWatchCache: true})
	nodes := s.Client.CoreV1().Nodes()
	node := testutil.Must(nodes.Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "kept"}}, metav1.CreateOptions{}))
	testutil.NoError(t, s.Restart(ctx))
	_, err := nodes.Get(ctx, node.Name, metav1.GetOptions{})
	testutil.NoError(t, err)

	testutil.NoError(t, s.Compact(ctx))
	watch := testutil.Must(nodes.Watch(ctx, metav1.ListOptions{ResourceVersion: node.ResourceVersion, TimeoutSeconds: new(int64(30))}))
	defer watch.Stop()
	if event := <-watch.ResultChan(); !apierrors.IsResourceExpired(apierrors.FromObject(event.Object)) {
		t.Errorf("got %v, want an expired watch", event)
	}
}
