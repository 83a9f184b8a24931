package apiconn

import (
	"crypto/tls"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
)

// shareSessions returns the settings for a Conn's tunnels. Their sockets resume the TLS
// sessions of that Conn alone, which spares each end a signature. Sockets made with
// settings itself never do: they prove the credentials, and must present them.
func shareSessions(settings *kubehttp.Settings) *kubehttp.Settings {
	if settings.TLS == nil {
		return settings
	}
	sessions := tls.NewLRUClientSessionCache(2) // The Conn's own sockets add a proxy's too.
	tunnels := *settings
	tunnels.TLS = settings.TLS.Clone()
	tunnels.TLS.ClientSessionCache, settings.TLS.ClientSessionCache = sessions, giveOnly{sessions}
	return &tunnels
}

// giveOnly adds sessions to a cache, and takes none.
type giveOnly struct{ tls.ClientSessionCache }

func (giveOnly) Get(string) (*tls.ClientSessionState, bool) { return nil, false }
