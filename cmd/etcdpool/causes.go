package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"strings"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/etcdconn"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file chooses the remedy for a member that cannot be reached. It names a cause only where the error proves it.

const muteAdvice = "etcd accepts connections and does not answer, as it does when it has stalled, or has started with no quorum. Read its logs."

// isMute reports whether a member's socket or tunnel opened, and nothing came.
func isMute(err error) bool {
	return failedWith(err, remoteerr.Timeout) && (errors.Is(err, etcdconn.ErrHandshake) || errors.Is(err, etcdconn.ErrFirstRead))
}

// reachedEtcd reports whether a member's error came after its socket or tunnel had opened.
func reachedEtcd(err error) bool {
	return failedWith(err, remoteerr.Untrusted, remoteerr.Unauthorized) || isMute(err)
}

// memberRemedy is for the member on a node, or at an address. listed is set if etcd's member list has a member there, so that
// the address cannot be mistyped.
func memberRemedy(cause error, c console, node string, listed bool) remedy {
	if port, ok := errors.AsType[wrongPort](cause); ok {
		return port.remedy(c)
	}
	if r := accessRemedy(cause, c); r != nil {
		return r
	}
	lookup, isDNS := errors.AsType[*net.DNSError](cause)
	switch {
	case !errors.Is(cause, remoteerr.ErrConnection):
		return advise("Read the member's logs. Replace a member that stays behind.", c.logs(node))
	case failedWith(cause, remoteerr.Untrusted):
		return untrustedRemedy(cause, c, node)
	case failedWith(cause, remoteerr.Unauthorized):
		return refusedCertificateRemedy(cause, c, node)
	case isMute(cause):
		return advise(muteAdvice, c.logs(node))
	case failedWith(cause, remoteerr.Refused) && !c.byAddress():
		return advise("The tunnel reaches the pod, and etcd is not running there: read the pod's logs.", c.logs(node))
	case failedWith(cause, remoteerr.Refused) && (listed || c.node.listensAt(node)):
		return advise("Nothing accepts connections at the member's address. See on its machine whether etcd runs, and read its logs.", cmp.Or(c.logs(node), knock(node)))
	case failedWith(cause, remoteerr.Refused):
		return advise("Nothing accepts connections at "+node+". Check the address and the port. If they are right, see on that machine whether etcd runs."+usualPort(node), knock(node))
	case isDNS && c.byAddress():
		return advise("The name "+lookup.Name+" does not resolve here. Check its spelling, and this machine's DNS.", sh("getent hosts -- %s", lookup.Name))
	case c.byAddress():
		return advise("No etcd answers at "+node+". Check the address, that its machine is up, and the routes and firewalls on the way."+usualPort(node), knock(node))
	case c.hosted != nil:
		return advise("No tunnel opens to the pod. Check it, and that you may forward its port.", c.managementKubectl(c.hosted.Namespace)+sh(" describe pod %s", node))
	default:
		return advise("No tunnel opens to the pod. Check that node's kubelet and container runtime, and the API server's way to its port 10250.", c.kubectl()+sh(" describe node %s", node))
	}
}

// isOutOfDate reports whether a server's certificate has expired, or is not valid yet.
func isOutOfDate(err error) bool {
	invalid, ok := errors.AsType[x509.CertificateInvalidError](err)
	return ok && invalid.Reason == x509.Expired
}

func (c console) outOfDate(whose, look string) remedy {
	return append(advise("By this machine's clock, "+whose+" serving certificate or its CA is out of date. Check the clock.", "date -u", look), c.renewal()...)
}

func untrustedRemedy(cause error, c console, node string) remedy {
	var look, whose string
	if c.byAddress() {
		look = showCertificate(node)
	}
	if shown, ok := errors.AsType[*tls.CertificateVerificationError](cause); ok && len(shown.UnverifiedCertificates) > 0 {
		whose = " It is for " + shown.UnverifiedCertificates[0].Subject.String() + ", from " + shown.UnverifiedCertificates[0].Issuer.String() + "."
	}
	if isOutOfDate(cause) {
		return c.outOfDate("the member's", look)
	}
	if errors.As(cause, new(x509.HostnameError)) { // Go checks the name before the CA, so this says nothing about the CA.
		return advise("The serving certificate lacks this address."+whose+" If that is your etcd, reach the member by a name that the certificate has. "+
			"If not, check the address."+usualPort(node), look)
	}
	return advise("The serving certificate is not from the CA that was given."+whose+" Check that the address and the CA belong to one etcd."+usualPort(node), look)
}

// refusedCertificateRemedy goes by the TLS alert, which has no type. "bad certificate" is etcd's answer to a certificate
// that its own checks reject. Built with Go 1.20 or older, it gives that answer for any fault.
func refusedCertificateRemedy(cause error, c console, node string) remedy {
	switch {
	case says(cause, "tls: unknown certificate authority"):
		return advise("etcd does not trust the client certificate's CA. Use a certificate from a CA in its --trusted-ca-file."+usualPort(node), c.logs(node))
	case says(cause, "tls: expired certificate"):
		return advise("By the member's clock, the client certificate is out of date. Compare the clocks.", "date -u")
	default:
		return advise("etcd refuses the client certificate, and only its log says why. It does so if the certificate lacks a name from --client-cert-allowed-hostname, "+
			"or is revoked. Older releases do so too if it is from no CA in --trusted-ca-file. Try the API server's certificate for etcd.", c.logs(node))
	}
}

// usualPort returns a sentence, with a space before it, if an address has a port that etcd usually keeps for something else.
func usualPort(address string) string {
	_, port, _ := net.SplitHostPort(address)
	if use := map[string]string{"2380": "etcd's peer port", "2381": "etcd's metrics port", "6443": "the API server's port"}[port]; use != "" {
		return " " + port + " is usually " + use + ", and 2379 the one for etcd's clients."
	}
	return ""
}

// knock returns a command that tries a TCP connection.
func knock(address string) string {
	host, port, _ := net.SplitHostPort(address)
	return sh("nc -vz -w 5 -- %s %s", host, port)
}

func showCertificate(address string) string {
	return sh("openssl s_client -connect %s </dev/null 2>/dev/null | openssl x509 -noout -subject -issuer -dates -ext subjectAltName", address)
}

// wrongPort is a failure to connect, where the address has shown itself to be another of a member's ports.
type wrongPort struct {
	address string
	// peer is set for the peer port, which gives the members' client URLs. Otherwise it is the metrics port.
	peer       bool
	clientURLs []string
}

func (w wrongPort) Error() string {
	if w.peer {
		return w.address + " is a member's peer port, which serves no clients"
	}
	return w.address + " is a member's metrics port, which serves no clients"
}

func (w wrongPort) remedy(c console) remedy {
	endpoints := splitEndpoints(strings.Join(w.clientURLs, ","))
	if len(endpoints) == 0 {
		host, _, _ := net.SplitHostPort(w.address)
		endpoints = []string{c.urlOf(etcdadmin.Member{Node: withPort(host)})}
	}
	return advise("Give the client port, which is usually 2379.", c.at(endpoints...).etcdpool("doctor"))
}
