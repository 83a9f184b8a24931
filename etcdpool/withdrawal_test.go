package etcdpool_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestAKubeconfigThatIsDeletedDuringADialStaysWithdrawn(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		successor string // a token that the server rejects
		reason    remoteerr.Reason
	}{
		"with no successor":           {reason: remoteerr.CredentialsMissing},
		"with a successor that fails": {successor: "rejected", reason: remoteerr.Unauthorized},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t)
				b.handle("withdrawn", clusterWithUID("one"))
				b.publish(b.secret("withdrawn"))
				dial := b.stallAnswer(probePath)
				testutil.NoError(t, b.pool.Connect(b.Key))
				dial.await("the dial")

				b.unpublish(b.secret("withdrawn"))
				synctest.Wait()
				wantReason(t, b.call(), remoteerr.CredentialsMissing)
				if tc.successor != "" {
					b.publish(b.secret(tc.successor))
					synctest.Wait()
				}
				events, before := b.pool.Subscribe(t.Context()), b.requestsWith("withdrawn")
				dial.release()
				b.settle()

				err := b.call()
				wantEqual(t, "requests with the withdrawn token", b.requestsWith("withdrawn")-before, 0)
				wantReason(t, err, tc.reason)
				wantEqual(t, "Connected was announced", slices.Contains(pendingEvents(events), etcdpool.EventConnected), false)
			})
		})
	}
}

// pendingEvents returns the types of the events so far. It needs a synctest bubble.
func pendingEvents(events <-chan etcdpool.Event) (pending []etcdpool.EventType) {
	for {
		synctest.Wait()
		select {
		case event := <-events:
			pending = append(pending, event.Type)
		default:
			return pending
		}
	}
}

func TestEtcdCredentialsThatAreDeletedDuringADialReachNoLaterMember(t *testing.T) {
	t.Parallel()
	dial := newStall(t)
	// With noTrials the missing Secret is not read again, which would withdraw it again.
	f := newFixture(t, members(2), noTrials, func(o *etcdpool.Options) {
		o.EtcdDialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
				err := invoke(ctx, method, request, reply, conn, options...)
				if err == nil {
					dial.enter()
				}
				return err
			})}
	})
	first, later := f.Node(0), f.Node(1)
	reach := func(n *testutil.Node) error { return errOf(f.pool.EtcdMember(t.Context(), f.Key, n.Name)) }
	testutil.NoError(t, later.DeletePod(t.Context(), later.Pod))
	// The pool's first list comes from the API server's memory, which may lag.
	testutil.EventuallyEqual(t, "pods", func() int {
		options := metav1.ListOptions{LabelSelector: f.Selector(), ResourceVersion: "0"}
		return len(testutil.Must(f.API.Client.CoreV1().Pods(metav1.NamespaceSystem).List(t.Context(), options)).Items)
	}, 1)
	waiter := inBackground(t, func() error { return reach(first) })
	dial.await("the dial")

	f.unpublish(f.EtcdSecret())
	wantReason(t, waiter(), remoteerr.CredentialsMissing)
	dial.release()
	testutil.EventuallyEqual(t, "connections", first.Member.Relay.Open, 0)

	stranger := newCA()
	f.publish(testutil.TLSSecret(f.Key, "etcd", stranger.CertPEM, stranger.KeyPEM))
	testutil.Eventually(t, "the new credentials fail", func() error { return hasReason(reach(first), remoteerr.Untrusted) })
	testutil.NoError(t, later.CreatePod(t.Context(), later.Pod, map[string]string{"component": "etcd"}))
	f.awaitNodes()
	err := reach(later)
	if err == nil {
		t.Fatal("the later member was reached, which only the withdrawn credentials can do")
	}
	wantReason(t, err, remoteerr.Untrusted)
}

func TestADeletedSecretIsWithdrawnWhileProfileForFails(t *testing.T) {
	t.Parallel()
	var failing atomic.Bool
	f := newFixture(t, members(0), func(o *etcdpool.Options) {
		o.ProfileFor = func(context.Context, types.NamespacedName) (etcdpool.Profile, error) {
			if failing.Load() {
				return etcdpool.Profile{}, errors.New("the object that describes the cluster is gone")
			}
			return etcdpool.Profile{NoEtcd: true}, nil
		}
	})
	live := f.live()
	failing.Store(true)
	f.pool.Refresh(f.Key)
	testutil.Eventually(t, "the failure is reported", func() error { return hasReason(f.status().RefreshErr, remoteerr.CredentialsMissing, "ProfileFor") })
	testutil.NoError(t, readAPI(t.Context(), live))

	f.secrets.Delete(f.KubeconfigSecret())
	testutil.Eventually(t, "calls are refused", func() error { return hasReason(readAPI(t.Context(), live), remoteerr.CredentialsMissing) })
	testutil.EventuallyEqual(t, "sockets", f.Relay().Open, 0)
}
