package portforward

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/internal/execplugin"
	"github.com/goetcdpool/go-etcdpool/internal/stream"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// ErrRefused matches, in [errors.Is], an error from a tunnel that works and
// whose far end reports that nothing listens on the pod's port.
var ErrRefused = stream.ErrRefused

// Dialer opens tunnels to the pods of one cluster. It is safe for concurrent
// use, and holds nothing that needs closing.
type Dialer struct {
	streams *stream.Dialer
	// plugin is nil unless the Dialer runs an exec plugin. config is then the rest of the configuration.
	plugin *execplugin.Plugin
	config *rest.Config
}

// pluginTimeout bounds a run of an exec plugin for dials that have no deadline.
const pluginTimeout = 10 * time.Minute

// New returns a Dialer for the API server that config describes. It honours
// the config's Dial, Proxy, TLS settings, path prefix, credentials, user agent,
// impersonation and WrapTransport. Timeout and rate limits do not apply.
//
// An exec plugin is killed when no dial waits for it any more. The exceptions are a plugin that may
// prompt at the terminal and a plugin that has a PluginPolicy, which are left to client-go to run.
//
// New does not change config and makes no connection. It reads only the
// certificate and token files that config names.
func New(config *rest.Config) (*Dialer, error) {
	d := &Dialer{}
	var err error
	if config != nil && runsUnattended(config.ExecProvider) {
		config = new(*config)
		d.config = config
		d.plugin, err = new(execplugin.Cache[string]).Take(config.Host, config, pluginTimeout, new(sync.WaitGroup))
	}
	if err == nil {
		d.streams, err = stream.New(config)
	}
	if err != nil {
		return nil, fmt.Errorf("portforward: %w", err)
	}
	return d, nil
}

func runsUnattended(plugin *clientcmdapi.ExecConfig) bool {
	return plugin != nil && plugin.PluginPolicy.PolicyType == "" && plugin.InteractiveMode != clientcmdapi.AlwaysExecInteractiveMode &&
		(plugin.InteractiveMode == clientcmdapi.NeverExecInteractiveMode || plugin.StdinUnavailable || !term.IsTerminal(int(os.Stdin.Fd())))
}

// Dial opens a tunnel to a TCP port of a pod. The caller must close it.
//
// ctx bounds the dial, and has no effect on the connection once Dial has
// returned. If ctx is cancelled the error is ctx.Err(). If its deadline passes,
// the error has the reason Timeout and names the stage that stalled.
//
// The connection stays usable after a read or write deadline has passed. When the far end reports an error, Read and
// Write return it.
func (d *Dialer) Dial(ctx context.Context, pod types.NamespacedName, port int) (net.Conn, error) {
	streams := d.streams
	if d.plugin != nil {
		config := new(*d.config)
		session, err := d.plugin.Open(ctx, config, func() {})
		if _, failed := err.(execplugin.Error); failed { //nolint:errorlint // A wrapped plugin error already has a Reason.
			err = remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, err)
		}
		if err != nil {
			return nil, err
		}
		defer session.Close()
		if streams, err = streams.With(config); err != nil {
			return nil, fmt.Errorf("portforward: %w", err)
		}
	}
	conn, err := streams.Tunnel(ctx, pod, port, nil)
	if err != nil {
		return nil, err
	}
	return conn.Timed(), nil
}
