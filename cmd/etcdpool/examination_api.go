package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/execplugin"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// orBypass adds to a remedy how to reach etcd without the API server, if the route to etcd goes through that server.
func (e *examination) orBypass(r remedy) remedy {
	switch p := e.plan(e.key); {
	case p.direct() || p.profile.NoEtcd:
		return r
	case e.management == nil:
		return r.then("With any member's address, --endpoints reaches etcd with no API server.")
	default:
		return r.then("On a control-plane node, --standalone reaches etcd with no API server.", "sudo etcdpool doctor --standalone")
	}
}

func (e *examination) apiSteps() []step {
	return []step{{"TCP", e.tcp}, {"TLS", e.tls}, {"authentication", e.authentication}, {"storage", e.storage}, {"readiness", e.readiness}}
}

func (e *examination) tcp(ctx context.Context) []finding {
	const advice = "Check the kubeconfig's server and proxy-url, DNS, firewalls and the load balancer, and that the API server runs."
	config := e.api.RESTConfig()
	hop, err := url.Parse(config.Host)
	if err != nil {
		return blocked(err, e.orBypass(advise(advice)))
	}
	proxy, what := config.Proxy, ""
	if proxy == nil {
		proxy = http.ProxyFromEnvironment
	}
	if via, _ := proxy(&http.Request{URL: hop}); via != nil { // The next step reports a bad proxy setting.
		hop, what = via, "the proxy "
	}
	address := net.JoinHostPort(hop.Hostname(), cmp.Or(hop.Port(), map[string]string{"http": "80", "https": "443"}[hop.Scheme], "1080"))
	conn, err := (&net.Dialer{Timeout: e.dialTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return blocked(err, e.orBypass(advise(advice, knock(address))))
	}
	_ = conn.Close()
	return fine(what + address + " accepts connections")
}

func (e *examination) tls(ctx context.Context) []finding {
	e.clientset, e.apiErr = e.Clientset(ctx, e.key)
	ask := e.console.kubectl() + " get --raw=/version"
	switch {
	case errors.As(e.apiErr, new(execplugin.Error)):
		return blocked(e.apiErr, advise("No handshake was tried. Run the kubeconfig's exec command by hand. If it is only slow, raise --dial-timeout.", ask))
	case isOutOfDate(e.apiErr):
		return blocked(e.apiErr, e.orBypass(e.console.outOfDate("the API server's", "")))
	case failedWith(e.apiErr, remoteerr.Untrusted):
		return blocked(e.apiErr, advise("Put the API server's current CA in the kubeconfig, or set tls-server-name to a name in its certificate.", ask))
	case e.apiErr != nil && !failedWith(e.apiErr, remoteerr.Unauthorized, remoteerr.StorageUnavailable):
		return blocked(e.apiErr, e.orBypass(advise("Something listens, and no API server answers: check the load balancer's backends and the kubeconfig's server.", ask)))
	}
	if certificate := e.apiCertificate(ctx); certificate != nil {
		e.serving = append(e.serving, expiry{"API server's serving certificate", certificate.NotAfter})
	}
	return fine("the API server's certificate is trusted")
}

// apiCertificate returns the certificate that the API server shows, or nil.
func (e *examination) apiCertificate(ctx context.Context) *x509.Certificate {
	config, err := e.RESTConfig(ctx, e.key)
	if err != nil {
		return nil
	}
	transport, err := rest.TransportFor(config)
	if err != nil {
		return nil
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, config.Host+"/version", nil)
	if err != nil {
		return nil
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil
	}
	_ = response.Body.Close()
	if response.TLS == nil {
		return nil
	}
	return response.TLS.PeerCertificates[0]
}

func (e *examination) authentication(context.Context) []finding {
	switch {
	case failedWith(e.apiErr, remoteerr.StorageUnavailable):
		return skipped("the server cannot tell without its storage")
	case e.apiErr != nil:
		return blocked(e.apiErr, advise("Give the kubeconfig a token or a client certificate that this cluster has issued.", e.console.kubectl()+" auth whoami"))
	}
	return fine("the credentials are accepted")
}

func (e *examination) storage(ctx context.Context) []finding {
	err := e.apiErr
	if err == nil {
		_, err = e.clientset.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	}
	switch {
	case declined(err):
		return skipped("the server would not show the namespace kube-system")
	case err != nil:
		return blocked(err, e.orBypass(advise("The API server needs its etcd for everything else, tunnels too. Check the etcd members and their quorum.", e.showReadiness())))
	}
	e.storageWorks = true
	return fine("the API server reads from its etcd")
}

func (e *examination) showReadiness() string {
	return e.console.kubectl() + " get --raw='/readyz?verbose'"
}

// declined reports whether an error is an answer that says nothing of the server's health.
func declined(err error) bool {
	return !errors.Is(err, remoteerr.ErrConnection) && (apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsTooManyRequests(err))
}

// failedCheck matches a line of /readyz such as "[-]shutdown failed: reason withheld".
var failedCheck = regexp.MustCompile(`(?m)^\[-\](\S{1,100}) failed`)

// askReadiness reads /readyz, and returns the names of the failing checks if the server lists them.
func askReadiness(ctx context.Context, clientset kubernetes.Interface) (failed []string, _ error) {
	body, err := clientset.Discovery().RESTClient().Get().AbsPath("/readyz").DoRaw(ctx)
	for _, match := range failedCheck.FindAllSubmatch(body, 20) {
		failed = append(failed, string(match[1]))
	}
	return failed, err
}

func (e *examination) readiness(ctx context.Context) []finding {
	r := advise("Read the API server's logs. One that is starting or stopping is not ready for a moment.", e.showReadiness())
	switch failed, err := askReadiness(ctx, e.clientset); {
	case err == nil:
		e.storageWorks = true // One of the checks is a linearizable read.
		return fine("the API server is ready")
	case declined(err):
		return skipped("the server would not show /readyz")
	case len(failed) > 0:
		return unhealthy("the API server fails these checks: "+strings.Join(failed, ", "), r)
	default:
		return unhealthy(causeText(err), r)
	}
}

func (e *examination) rbac(ctx context.Context) []finding {
	r := advise("Let the kubeconfig's user list and watch pods, and get and create pods/portforward, in kube-system.",
		e.console.kubectl()+" --namespace=kube-system auth can-i --list")
	allowed := map[string]bool{}
	for verb, subresource := range map[string]string{"list": "", "watch": "", "get": "portforward", "create": "portforward"} {
		// Creating a review changes nothing in the cluster: the server answers it and does not store it.
		review, err := e.clientset.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
			Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
				Namespace: metav1.NamespaceSystem, Verb: verb, Resource: "pods", Subresource: subresource,
			}},
		}, metav1.CreateOptions{})
		if err != nil {
			return skipped("the server would not say; the next steps will show")
		}
		allowed[verb] = review.Status.Allowed
	}
	switch {
	case !allowed["list"] || !allowed["watch"]:
		return blocked(errors.New("the user may not list and watch the pods in kube-system"), r)
	case !allowed["get"] && !allowed["create"]:
		return blocked(errors.New("the user may not use pods/portforward in kube-system"), r)
	case !allowed["create"]:
		const lacking = "the user may get pods/portforward in kube-system, and may not create it"
		if e.tunnelIsForbidden(ctx) {
			return blocked(errors.New(lacking+", which this API server demands"), r)
		}
		return warn(lacking+", which Kubernetes demands from 1.35 on", r)
	}
	return fine("the user may find pods and forward their ports")
}

// tunnelIsForbidden tries one tunnel. The server's version would not tell, since a feature gate decides.
func (e *examination) tunnelIsForbidden(ctx context.Context) bool {
	nodes, _ := e.EtcdNodes(ctx, e.key) // The next step reports this error.
	if len(nodes) == 0 {
		return false
	}
	_, err := e.EtcdMember(ctx, e.key, nodes[0])
	return failedWith(err, remoteerr.TunnelFailed) && says(err, `cannot create resource "pods/portforward"`)
}
