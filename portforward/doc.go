// Package portforward opens a [net.Conn] to a port of a pod, through the
// Kubernetes API server. It needs no local listener and no route to the pod.
//
// Each connection is one tunnel on one socket. An idle tunnel holds one
// goroutine and almost no buffers, so a program can keep thousands of them.
// A quiet tunnel sends a ping every 5 s, so that a load balancer keeps it open. It does not wait for the
// answer: to find a dead peer, use the keepalive of the protocol that you run through the tunnel.
//
// # Protocols
//
// A [Dialer] first asks for the WebSocket protocol v4.channel.k8s.io. It tries
// SPDY only if WebSocket is turned down, either because something on the way does
// not speak it or with a 403: WebSocket needs the verb "get" on pods/portforward,
// and SPDY the verb "create". The protocol that worked last is tried first from
// then on. Any answer from a gateway, except for a 401, a 429 and a redirect, may
// mean that the gateway does not speak the protocol, so the other protocol is
// tried. What the API server or the kubelet says about the pod is final.
//
// # Errors
//
// A failure to connect is a [remoteerr.RemoteClusterConnectionError]. Its reason is
// [remoteerr.TunnelFailed] if the API server answered and the pod, the kubelet or RBAC
// stopped the tunnel; [errors.As] then finds the StatusError of a refused request. The reason
// is also TunnelFailed if a kubelet answers the API server with a 401. A gateway's 401 to the
// Dialer can look the same, so the Dialer makes one more request to tell them apart.
//
// Neither protocol confirms that something listens on the pod's port. If
// nothing does, Dial succeeds, and the first Read fails with an error that
// matches [ErrRefused].
package portforward
