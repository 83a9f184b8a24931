//go:build real

package realworld

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/goetcdpool/go-etcdpool/etcdpool"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

const (
	// quietSpell is longer than the read timeouts of nginx and traefik, which are both 60 s.
	quietSpell = 65 * time.Second
	// watchesInASpell is how many of an informer's watches end in that time.
	watchesInASpell = 3
)

// outlastsAQuietSpell leaves a pool, a command, a tunnel and a watch with nothing to do.
func outlastsAQuietSpell(t *testing.T, o *operator) {
	count := func(verb, resource string) int {
		return o.site.API.Count(testutil.Request{User: o.user, Verb: verb, Resource: resource})
	}
	o.awaitHealthy(t)
	input, feed := io.Pipe()
	defer feed.Close()
	var output strings.Builder
	result := o.background(t.Context(), t, etcdpool.ExecOptions{Command: []string{"cat"}, Stdin: input, Stdout: &output})
	tunnel := o.dialEcho(t)
	accounts, name, event := o.accounts(t), newName(), make(chan error, 1)
	// Only nginx's HTTP proxy may end the watch, at its read timeout.
	mayEnd := slices.Contains([]string{nginxHTTP1.name, nginxUnbuffered.name, nginxHTTP2.name}, o.route)
	go func() { event <- awaitAccount(t.Context(), accounts, name, mayEnd) }()
	lists, tunnels, since := count("list", "serviceaccounts"), count("", "pods/portforward"), o.status().Since

	time.Sleep(quietSpell) // The time that passes is what is tested.

	wantEqual(t, "the start of the pool's state", o.status().Since, since)
	wantEqual(t, "new tunnels", count("", "pods/portforward")-tunnels, 0)
	// An informer lists after each watch that gives no proof. A late watch may give none on any route.
	// Behind a buffer, no quiet watch gives one.
	if relists := count("list", "serviceaccounts") - lists; o.route != nginxHTTP1.name && relists >= watchesInASpell {
		t.Errorf("the informer has listed %d times, so its watches give no proof", relists)
	}
	go func() {
		_, _ = io.WriteString(feed, "still here")
		feed.Close()
	}()
	testutil.NoError(t, result())
	wantEqual(t, "the command's output", output.String(), "still here")
	testutil.NoError(t, errOf(tunnel.Write([]byte{1})))
	testutil.NoError(t, errOf(tunnel.Read(make([]byte, 1))))
	testutil.NoError(t, errOf(o.site.accounts().Create(t.Context(), account(name), metav1.CreateOptions{})))
	testutil.NoError(t, <-event)
}

// dialEcho opens a caller's own tunnel, to a port of the pod that sends back all it gets.
func (o *operator) dialEcho(t *testing.T) net.Conn {
	listener := testutil.Listen(t)
	t.Cleanup(func() { listener.Close() })
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}
	}()
	port := listener.Addr().(*net.TCPAddr).Port
	o.site.Node(0).Kubelet.Route(o.pod().Name, int32(port), listener.Addr().String())
	tunnel, err := o.pool.DialPod(t.Context(), o.site.Key, o.pod(), port)
	testutil.NoError(t, err)
	t.Cleanup(func() { tunnel.Close() })
	return tunnel
}

// awaitAccount uses a caller's own watch to wait for an account. If the watch may end,
// it is opened again with a short life, so that nothing stays in a buffer for long.
func awaitAccount(ctx context.Context, accounts typedcorev1.ServiceAccountInterface, name string, mayEnd bool) error {
	options := metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"}
	for range 10 {
		w, err := accounts.Watch(ctx, options)
		if err != nil {
			return err
		}
		event, open := <-w.ResultChan()
		w.Stop()
		switch {
		case event.Type == watch.Added:
			return nil
		case open:
			return fmt.Errorf("the watch has brought %+v", event)
		case !mayEnd:
			return errors.New("the watch has ended")
		}
		options.TimeoutSeconds = new(int64(5))
	}
	return errors.New("no watch has brought the account")
}
