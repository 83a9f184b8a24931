package testutil

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
)

var discardLog = log.New(io.Discard, "", 0)

// httpServer serves on a reserved port. Its requests' contexts end on close,
// which is how handlers learn to drop the connections that they hijacked.
type httpServer struct {
	port   *port
	server *http.Server
	cancel context.CancelFunc
	wg     sync.WaitGroup
}

// serveHTTP serves plain HTTP if config is nil.
func serveHTTP(handler http.Handler, config *tls.Config) (*httpServer, error) {
	p, err := reservePort()
	if err != nil {
		return nil, err
	}
	l, err := p.listen()
	if err != nil {
		p.release()
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &httpServer{port: p, cancel: cancel, server: &http.Server{
		Handler:           handler,
		TLSConfig:         config,
		ErrorLog:          discardLog,
		ReadHeaderTimeout: patience,
		BaseContext:       func(net.Listener) context.Context { return ctx },
	}}
	s.wg.Go(func() {
		if config == nil {
			_ = s.server.Serve(l)
		} else {
			_ = s.server.ServeTLS(l, "", "")
		}
	})
	return s, nil
}

func (s *httpServer) close() {
	s.cancel()
	_ = s.server.Close()
	s.wg.Wait()
	s.port.release()
}

// splice copies both ways until either side ends or ctx does, and closes server.
// The caller must then close client, which ends the copy that reads from it.
func splice(ctx context.Context, client io.ReadWriter, server net.Conn) {
	stop := context.AfterFunc(ctx, func() { _ = server.Close() })
	defer stop()
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
		_, _ = io.Copy(io.Discard, client) // spdystream cannot close while a frame waits to be read.
	}()
	_, _ = io.Copy(client, server)
	_ = server.Close()
}
