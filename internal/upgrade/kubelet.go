package upgrade

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// blameKubelet returns a failed dial's error, with the reason TunnelFailed if it
// is a kubelet's 401 to the API server. The API server passes that on as it is,
// and a gateway's own can look the same. So it repeats the request without the
// upgrade, which never reaches a kubelet: if our credentials are at fault, that
// gets a 401 too.
func (d *Dialer) blameKubelet(ctx context.Context, to Target, err error) error {
	if r, ok := errors.AsType[*refusal](err); !ok || r.code != http.StatusUnauthorized || r.text != kubeletUnauthorized {
		return err
	}
	_, _, second := Try(ctx, d, noUpgrade{}, to)
	if r, ok := errors.AsType[*refusal](second); !ok || r.code == http.StatusUnauthorized || r.code/100 != 4 {
		return err
	}
	return remoteerr.New(remoteerr.APIServer, remoteerr.TunnelFailed, fmt.Errorf("%s: the kubelet rejects the API server: "+
		"check the API server's kubelet client certificate and the kubelet's client CA: %w", to.What, err))
}

// kubeletUnauthorized is the whole body of a kubelet's 401.
const kubeletUnauthorized = "Unauthorized"

// noUpgrade is a request that is always refused.
type noUpgrade struct{}

func (noUpgrade) String() string { return "HTTP" }

func (noUpgrade) Prepare(*http.Request) {}

func (noUpgrade) Upgrade(conn net.Conn, req *http.Request) (*http.Response, Stream, error) {
	resp, _, err := exchange(conn, req)
	return resp, nil, err
}
