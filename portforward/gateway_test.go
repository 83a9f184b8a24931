package portforward_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func TestFallsBackFromAGatewayThatCarriesOneProtocol(t *testing.T) {
	for name, decline := range map[string]http.Handler{
		"404":          http.NotFoundHandler(),
		"empty 404":    text(404, ""),
		"406":          text(406, ""),
		"500":          text(500, "Internal Server Error"),
		"502":          text(502, "<html>Bad Gateway</html>"),
		"502 in JSON":  status(502, "cannot upgrade"),
		"503":          text(503, "upstream connect error"),
		"504":          text(504, ""),
		"its own code": text(520, "unknown error"),
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, split(spdy, echo, decline))
			d := newDialer(t, s.config)
			wantEcho(t, mustDial(t, d))
			s.wantAsked(t, webSocket, spdy)
			wantEcho(t, mustDial(t, d))
			s.wantAsked(t, spdy)
		})
	}
}

func TestTheMoreTellingOfTwoRefusalsGivesTheReason(t *testing.T) {
	for name, tc := range map[string]struct {
		webSocket, spdy http.Handler
		reason          remoteerr.Reason
		mentions        string
	}{
		"no upstream":            {text(502, "no upstream"), text(502, "no upstream"), remoteerr.Unreachable, "502 Bad Gateway: no upstream"},
		"no upstream for SPDY":   {text(404, ""), text(503, ""), remoteerr.Unreachable, "503"},
		"and for WebSocket":      {text(503, ""), text(400, "unable to upgrade"), remoteerr.Unreachable, "503"},
		"a long 504":             {text(400, ""), text(504, strings.Repeat("x", 1<<20)), remoteerr.Unreachable, "504"},
		"a dead kubelet behind":  {text(502, ""), status(500, "error dialing backend"), remoteerr.TunnelFailed, "dialing backend"},
		"a kubelet that forbids": {text(502, ""), text(403, "Forbidden (user=apiserver)"), remoteerr.TunnelFailed, "user=apiserver"},
		"a bad token behind":     {text(404, ""), status(401, "token expired"), remoteerr.Unauthorized, "token expired"},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, split(spdy, tc.spdy, tc.webSocket))
			_, err := tryDial(t, newDialer(t, s.config))
			wantFailure(t, err, tc.reason, tc.mentions)
			if len(err.Error()) > 2000 {
				t.Errorf("the message has %d bytes", len(err.Error()))
			}
			s.wantAsked(t, webSocket, spdy)
		})
	}
}

func TestAKubelets401IsToldFromAGateways(t *testing.T) {
	const noUpgrade = ""
	plain401 := text(401, "Unauthorized")
	for name, tc := range map[string]struct {
		withoutUpgrade http.Handler
		reason         remoteerr.Reason
		mentions       string
	}{
		"the API server accepts us":      {status(400, "Upgrade request required"), remoteerr.TunnelFailed, "the kubelet rejects"},
		"and lets us only create":        {status(403, "cannot get pods/portforward"), remoteerr.TunnelFailed, "the kubelet rejects"},
		"a gateway rejects all requests": {plain401, remoteerr.Unauthorized, "401"},
		"or sends them to its login":     {http.RedirectHandler("/login", http.StatusFound), remoteerr.Unauthorized, "401"},
		"or fails":                       {text(503, ""), remoteerr.Unauthorized, "401"},
	} {
		t.Run(name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, protocol string) {
				s := serve(t, split(noUpgrade, tc.withoutUpgrade, only(protocol, plain401)))
				_, err := tryDial(t, newDialer(t, s.config))
				wantFailure(t, err, tc.reason, tc.mentions)
				s.wantAsked(t, map[string][]string{webSocket: {webSocket, noUpgrade}, spdy: {webSocket, spdy, noUpgrade}}[protocol]...)
			})
		})
	}
}
