package apiclient

// These tests pin how client-go knows a broken connection, which
// hideFromClientGoRetry relies on. If one fails after an upgrade, change reword.go.

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// brokenConnections are the errors that net and net/http give for one.
var brokenConnections = map[string]error{
	"reset":          &net.OpError{Op: "read", Net: "tcp", Err: os.NewSyscallError("read", syscall.ECONNRESET)},
	"reset, as text": errors.New("read tcp: connection reset by peer"),
	"closed":         &net.OpError{Op: "write", Net: "tcp", Err: net.ErrClosed},
	"lost":           errors.New("http2: client connection lost"),
	"GOAWAY":         errors.New(`http2: server sent GOAWAY and closed the connection; LastStreamID=1, ErrCode=NO_ERROR, debug=""`),
	"EOF":            io.EOF,
	"unexpected EOF": io.ErrUnexpectedEOF,
}

func hidden(cause error) error {
	return hideFromClientGoRetry(remoteerr.New(remoteerr.APIServer, remoteerr.Unreachable, cause))
}

func TestClientGoKnowsABrokenConnectionOnlyByWhatIsReworded(t *testing.T) {
	recognised := func(err error) bool {
		return utilnet.IsConnectionReset(err) || utilnet.IsProbableEOF(err) || utilnet.IsHTTP2ConnectionLost(err)
	}
	for name, cause := range brokenConnections {
		t.Run(name, func(t *testing.T) {
			if !recognised(cause) {
				t.Errorf("client-go no longer recognises %q, so it may not need rewording", cause)
			}
			if err := hidden(cause); recognised(err) {
				t.Errorf("client-go recognises %q", err)
			}
			if err := hidden(errors.New(strings.ReplaceAll(cause.Error(), " ", "  "))); recognised(err) {
				t.Errorf("client-go recognises %q once its spaces are tidied", err)
			}
			if !errors.Is(hidden(cause), cause) {
				t.Errorf("the cause is lost to errors.Is")
			}
		})
	}
}

// failingTransport counts its requests.
type failingTransport struct {
	err      error
	requests int
}

func (f *failingTransport) RoundTrip(*http.Request) (*http.Response, error) {
	f.requests++
	return nil, f.err
}

func TestClientGoNeitherRepeatsNorSwallowsARewordedError(t *testing.T) {
	for name, cause := range brokenConnections {
		t.Run(name, func(t *testing.T) {
			// In a bubble, client-go's ten seconds of retries would take no time.
			synctest.Test(t, func(t *testing.T) {
				transport := &failingTransport{err: hidden(cause)}
				client, err := corev1client.NewForConfigAndClient(&rest.Config{Host: "https://127.0.0.1"}, &http.Client{Transport: transport})
				if err != nil {
					t.Fatal(err)
				}
				_, getErr := client.Nodes().Get(t.Context(), "a", metav1.GetOptions{})
				_, watchErr := client.Nodes().Watch(t.Context(), metav1.ListOptions{})
				if !errors.Is(getErr, remoteerr.ErrConnection) || !errors.Is(watchErr, remoteerr.ErrConnection) || transport.requests != 2 {
					t.Errorf("a get and a watch gave %v and %v after %d requests, want connection errors after 2", getErr, watchErr, transport.requests)
				}
			})
		})
	}
}
