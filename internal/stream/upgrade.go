package stream

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/goetcdpool/go-etcdpool/internal/kubehttp"
	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// attempt is one try at a stream, with one protocol. It is the http.RoundTripper underneath
// the config's wrappers, which may send it the request more than once.
type attempt struct {
	dialer   *Dialer
	to       target
	protocol string
	// once is set if the request itself starts a command, and so must not be repeated.
	once bool
	ctx  context.Context

	stage    atomic.Pointer[string]
	requests atomic.Int32 // how many requests may have reached the server
	// socket is the latest request's socket, or a socket that was opened beforehand.
	socket atomic.Pointer[Socket]
	// conn is nil unless the server has agreed to the latest request.
	conn net.Conn
}

func (d *Dialer) attempt(to target, protocol string) *attempt {
	return &attempt{dialer: d, to: to, protocol: protocol}
}

// enter records the stage that the attempt has reached. If the attempt fails, its error names that stage.
func (a *attempt) enter(stage string) { a.stage.Store(&stage) }

// use gives the attempt a socket, which may be nil, and closes the attempt's previous socket.
func (a *attempt) use(socket *Socket) {
	if before := a.socket.Swap(socket); before != nil {
		_ = before.Close()
	}
}

// try runs open, which makes the attempt's request and sets up its stream. If open fails or ctx ends first, try closes
// the socket and returns an error that names the stage.
func try[S any](ctx context.Context, a *attempt, open func(*attempt) (S, error)) (S, error) {
	authenticating := "getting credentials for the request"
	if a.dialer.Plugin != "" {
		authenticating = fmt.Sprintf("the exec plugin %q did not answer", a.dialer.Plugin)
	}
	a.ctx = ctx
	a.enter(authenticating)

	// One of the config's transport wrappers may ignore the context and block. So open runs on a goroutine that try can
	// abandon when ctx ends.
	var opened, none S
	result := make(chan error, 1)
	go func() {
		err := ctx.Err()
		if err == nil {
			opened, err = open(a)
		}
		result <- err
	}()
	var err error
	select {
	case err = <-result:
		if err == nil {
			return opened, nil
		}
	case <-ctx.Done():
	}

	stage := *a.stage.Load()
	a.use(nil)
	if _, classified := remoteerr.Find(err); ctx.Err() == nil && !classified && a.dialer.Plugin != "" && stage == authenticating {
		return none, remoteerr.New(remoteerr.APIServer, remoteerr.CredentialsInvalid, err)
	}
	return none, fmt.Errorf("%s: %w", stage, cmp.Or(ctx.Err(), err))
}

// upgrade sends a request through the config's wrappers. It returns the stream and the response's
// headers if the server agrees, and otherwise an error, which is a refusal if the server has answered.
func (a *attempt) upgrade(method, query string, header http.Header) (net.Conn, http.Header, error) {
	subresource := a.dialer.server.JoinPath("api/v1/namespaces", a.to.pod.Namespace, "pods", a.to.pod.Name, a.to.subresource)
	subresource.RawQuery = query
	req, err := http.NewRequestWithContext(a.ctx, method, subresource.String(), nil)
	if err != nil {
		return nil, nil, err
	}
	req.Header = header
	req.Header.Set("Accept", "application/json, */*")
	wrapped, err := a.dialer.settings.Wrap(a)
	if err != nil {
		return nil, nil, err
	}
	resp, err := wrapped.RoundTrip(req)
	if err != nil {
		return nil, nil, err
	}
	if resp.Body == nil { // A wrapper may have made the response up.
		resp.Body = http.NoBody
	}
	defer func() { _ = resp.Body.Close() }()
	if a.conn == nil || resp.StatusCode != http.StatusSwitchingProtocols {
		return nil, nil, newRefusal(resp)
	}
	return a.conn, resp.Header, nil
}

// RoundTrip sends the request. If the server upgrades, it stores the stream in a.conn. Otherwise it closes the socket,
// and returns the response with a redacted copy of the body in memory.
func (a *attempt) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := task.Until(req.Context(), a.ctx) // A wrapper may have replaced the context.
	defer cancel()
	socket, err := a.socketFor(ctx, req)
	if err != nil {
		return nil, err
	}
	a.enter(a.protocol + " upgrade")
	if a.requests.Add(1) > 1 && a.once {
		return nil, errors.New("WrapTransport repeated the request, which could run the command twice")
	}
	a.conn = nil
	resp, err := socket.http.RoundTrip(req.WithContext(ctx))
	if err != nil {
		return nil, err
	}
	if upgraded, ok := resp.Body.(io.ReadWriter); ok && strings.EqualFold(resp.Header.Get("Upgrade"), req.Header.Get("Upgrade")) {
		socket.raw.upgraded.Store(true)
		a.conn, resp.Body = upgradedConn{Conn: socket.raw, stream: upgraded}, http.NoBody
		return resp, nil
	}
	var body []byte
	if resp.StatusCode != http.StatusSwitchingProtocols {
		body, _ = io.ReadAll(io.LimitReader(resp.Body, maxText)) // Part of a body is better than none.
	}
	a.use(nil)
	_ = resp.Body.Close()
	redact := kubehttp.Redact
	if len(body) == maxText {
		redact = kubehttp.RedactTruncated
	}
	resp.Body = io.NopCloser(bytes.NewReader(redact(req, body)))
	return resp, nil
}

// socketFor returns the socket that was opened beforehand, unless it has been used or a
// wrapper sends the request elsewhere. Otherwise it opens one.
func (a *attempt) socketFor(ctx context.Context, req *http.Request) (socket *Socket, err error) {
	socket = a.socket.Load()
	if socket == nil || a.requests.Load() > 0 || socket.server.Scheme != req.URL.Scheme || socket.server.Host != req.URL.Host {
		socket, err = a.dialer.connect(ctx, req, a.enter)
		a.use(socket)
	}
	if a.ctx.Err() != nil { // try may have returned already, and then nobody else would close the socket.
		a.use(nil)
		return nil, a.ctx.Err()
	}
	return socket, err
}

// upgradedConn reads and writes through TLS. Its deadlines and its Close act on the socket underneath.
type upgradedConn struct {
	net.Conn
	stream io.ReadWriter
}

func (c upgradedConn) Read(p []byte) (int, error)  { return c.stream.Read(p) }
func (c upgradedConn) Write(p []byte) (int, error) { return c.stream.Write(p) }

// spdy asks for SPDY, and for a protocol within it. It also returns the protocol that the server has chosen.
func (a *attempt) spdy(query, protocol string) (_ net.Conn, chosen string, _ error) {
	const versionHeader = "X-Stream-Protocol-Version"
	conn, header, err := a.upgrade(http.MethodPost, query, http.Header{"Connection": {"Upgrade"}, "Upgrade": {"SPDY/3.1"}, versionHeader: {protocol}})
	if err == nil {
		a.enter("SPDY stream creation")
	}
	return conn, header.Get(versionHeader), err
}

var frameBuffers sync.Pool

// webSocket asks for a WebSocket with a subprotocol. The WebSocket runs on the connection that wrap returns for the
// upgraded stream. pongs sends the replies to the far end's pings.
func (a *attempt) webSocket(query, subprotocol string, pongs *pingAnswerer, wrap func(net.Conn) net.Conn) (*websocket.Conn, error) {
	relay := &handshakeRelay{send: func(header http.Header) (net.Conn, http.Header, error) {
		conn, header, err := a.upgrade(http.MethodGet, query, header)
		return wrap(conn), header, err
	}}
	dialer := websocket.Dialer{
		NetDial: func(string, string) (net.Conn, error) { return relay, nil }, Subprotocols: []string{subprotocol},
		// The write buffer holds a channel's number and a whole chunk, so that no message is split into frames. The
		// container runtimes' WebSocket server would mistake each frame for a message of its own.
		ReadBufferSize: readBufferSize, WriteBufferSize: 1 + chunkSize, WriteBufferPool: &frameBuffers,
	}
	ws, _, err := dialer.Dial("ws://relay", nil) //nolint:bodyclose // The body is in memory.
	switch {
	case errors.Is(err, websocket.ErrBadHandshake), err == nil && ws.Subprotocol() != subprotocol:
		return nil, errWrongProtocol()
	case err != nil:
		return nil, cmp.Or(relay.err, err)
	}
	// Do not answer a close frame, as the default handler would. That write could block the reader.
	ws.SetCloseHandler(func(int, string) error { return nil })
	ws.SetPingHandler(func(data string) error {
		// Set no deadline: a timeout in the middle of a frame would ruin the stream.
		pongs.answer(func() { _ = ws.WriteControl(websocket.PongMessage, []byte(data), time.Time{}) })
		return nil
	})
	return ws, nil
}

// handshakeRelay is the connection that gorilla/websocket gets. That library cannot take over a stream that net/http
// has upgraded, and insists on writing its own request. So the relay acts as a proxy would: it forwards the request's
// headers, passes the response back, and from then on carries the upgraded stream.
type handshakeRelay struct {
	net.Conn // nil until the server has agreed
	send     func(http.Header) (net.Conn, http.Header, error)
	err      error
	// buffer holds first the request, and then what is unread of the response.
	buffer bytes.Buffer
}

func (r *handshakeRelay) Write(p []byte) (int, error) {
	if r.Conn == nil {
		return r.buffer.Write(p)
	}
	return r.Conn.Write(p)
}

func (r *handshakeRelay) Read(p []byte) (int, error) {
	if r.Conn == nil && r.err == nil {
		r.err = r.exchange()
	}
	switch {
	case r.err != nil:
		return 0, r.err
	case r.buffer.Len() > 0:
		return r.buffer.Read(p)
	default:
		return r.Conn.Read(p)
	}
}

func (r *handshakeRelay) exchange() error {
	req, err := http.ReadRequest(bufio.NewReader(&r.buffer))
	if err != nil {
		return err
	}
	req.Header.Del("User-Agent") // The config has its own.
	conn, header, err := r.send(req.Header)
	if err != nil {
		return err
	}
	r.Conn, r.send = conn, nil
	return (&http.Response{StatusCode: http.StatusSwitchingProtocols, ProtoMajor: 1, ProtoMinor: 1, Header: header}).Write(&r.buffer)
}

// SetDeadline and Close do nothing, because the attempt bounds the handshake and closes the socket on failure.
func (*handshakeRelay) SetDeadline(time.Time) error { return nil }
func (*handshakeRelay) Close() error                { return nil }
