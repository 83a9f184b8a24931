package podexec

import (
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
	"k8s.io/apimachinery/pkg/util/remotecommand"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// maxMessage is the most that a SPDY frame can hold.
const maxMessage = 16 << 20

type webSocketProtocol struct {
	command  Command
	requests atomic.Int32
}

func (*webSocketProtocol) String() string { return "WebSocket" }

// subprotocol is v4 where that serves, since it runs from end to end. Only v5 can
// end the input. The API server translates that one, and reports success if its own
// stream to the kubelet is cut.
func (p *webSocketProtocol) subprotocol() string {
	if p.command.Stdin != nil {
		return remotecommand.StreamProtocolV5Name
	}
	return remotecommand.StreamProtocolV4Name
}

func (p *webSocketProtocol) Prepare(req *http.Request) {
	req.URL.RawQuery = p.command.query()
	upgrade.AskForWebSocket(req, p.subprotocol())
}

func (p *webSocketProtocol) Upgrade(conn net.Conn, req *http.Request) (*http.Response, wire, error) {
	if p.requests.Add(1) > 1 {
		return nil, nil, errors.New("WrapTransport repeated the request, which could run the command twice")
	}
	w := &webSocketWire{watchedConn: &watchedConn{Conn: conn}}
	resp, ws, err := upgrade.WebSocket(w.watchedConn, req, p.subprotocol(), &w.Answerer)
	if ws == nil {
		return resp, nil, err
	}
	ws.SetReadLimit(maxMessage)
	w.ws = ws
	return resp, w, nil
}

type webSocketWire struct {
	upgrade.Answerer
	*watchedConn
	ws *websocket.Conn
}

func (*webSocketWire) Open() error  { return nil }
func (*webSocketWire) start() error { return nil }

func (w *webSocketWire) receive() (channel, []byte, error) {
	_, message, err := w.ws.ReadMessage()
	if _, closed := errors.AsType[*websocket.CloseError](err); closed {
		err = io.EOF // The far end's own text is left out.
	}
	if err != nil || len(message) == 0 {
		return status, nil, err
	}
	return channel(message[0]), message[1:], nil
}

func (w *webSocketWire) send(p []byte) error { return upgrade.SendOnChannel(w.ws, byte(stdin), p) }

func (w *webSocketWire) closeInput() error {
	return upgrade.SendOnChannel(w.ws, remotecommand.StreamClose, []byte{byte(stdin)})
}

func (w *webSocketWire) ping() error {
	return w.ws.WriteControl(websocket.PingMessage, nil, time.Time{})
}
