package main

import (
	"fmt"
	"net/http"
)

// abandoning ends a request with its context, even while client-go waits for an
// exec plugin. It is for the user's own kubeconfig, whose plugin may need the
// terminal and so is left to client-go. Nothing can stop that plugin, so its
// goroutine may last until the command exits.
type abandoning struct{ next http.RoundTripper }

func (a abandoning) RoundTrip(req *http.Request) (*http.Response, error) {
	type result struct {
		resp *http.Response
		err  error
	}
	ctx, done := req.Context(), make(chan result)
	go func() {
		resp, err := a.next.RoundTrip(req)
		select {
		case done <- result{resp, err}:
		case <-ctx.Done():
			if err == nil {
				_ = resp.Body.Close()
			}
		}
	}()
	select {
	case r := <-done:
		return r.resp, r.err
	case <-ctx.Done():
		return nil, fmt.Errorf("no answer from the server, or from the kubeconfig's exec plugin: %w", ctx.Err())
	}
}
