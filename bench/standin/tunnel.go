package standin

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/gorilla/websocket"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// In the channel protocol each message starts with its channel's number, and
// the server's first on each channel repeats the port.
const (
	channelProtocol = "v4.channel.k8s.io"
	dataChannel     = 0
	errorChannel    = 1
	etcdPort        = 2379
)

var upgrader = websocket.Upgrader{Subprotocols: []string{channelProtocol}}

// tunnelTarget returns the member to which a path is the port-forward.
func tunnelTarget(path string) (member int, ok bool) {
	rest, isEtcdPod := strings.CutPrefix(path, podsPath+"/etcd-")
	if !isEtcdPod {
		return 0, false
	}
	for m := range Members {
		if rest == nodeName(m)+"/portforward" {
			return m, true
		}
	}
	return 0, false
}

// serveTunnel returns when the tunnel has ended.
func (c *Cluster) serveTunnel(w http.ResponseWriter, r *http.Request, member int) {
	if r.URL.Query().Get("ports") != strconv.Itoa(etcdPort) || !slices.Contains(websocket.Subprotocols(r), channelProtocol) {
		c.refuse(w, r, http.StatusBadRequest, metav1.StatusReasonBadRequest)
		return
	}
	ws, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return // Upgrade has answered.
	}
	defer func() { _ = ws.Close() }()
	t := &tunnel{Conn: ws.NetConn(), ws: ws}
	port := binary.LittleEndian.AppendUint16(nil, etcdPort)
	if t.send(dataChannel, port) == nil && t.send(errorChannel, port) == nil {
		c.serveEtcd(r.Context(), t, member)
	}
}

// tunnel is the data channel as a connection.
type tunnel struct {
	net.Conn
	ws *websocket.Conn
	// message is what is left of the latest that has arrived, or nil.
	message io.Reader
	// writing is held for each message, since ws takes one writer at a time.
	writing sync.Mutex
}

func (t *tunnel) Read(p []byte) (int, error) {
	for {
		if t.message == nil {
			if err := t.nextMessage(); err != nil {
				return 0, err
			}
		}
		n, err := t.message.Read(p)
		if errors.Is(err, io.EOF) {
			t.message, err = nil, nil
		}
		if n > 0 || err != nil || len(p) == 0 {
			return n, err
		}
	}
}

func (t *tunnel) nextMessage() error {
	_, message, err := t.ws.NextReader()
	if err != nil {
		return err
	}
	var channel [1]byte
	if _, err := io.ReadFull(message, channel[:]); err != nil {
		return err
	}
	if channel[0] != dataChannel {
		return errors.New("the client has written to the error channel")
	}
	t.message = message
	return nil
}

func (t *tunnel) Write(p []byte) (int, error) {
	if err := t.send(dataChannel, p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (t *tunnel) send(channel byte, p []byte) error {
	t.writing.Lock()
	defer t.writing.Unlock()
	return t.ws.WriteMessage(websocket.BinaryMessage, append([]byte{channel}, p...))
}
