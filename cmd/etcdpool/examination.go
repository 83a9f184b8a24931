package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// examination is the doctor's steps for one cluster, and what each leaves for
// the next. The pool does several steps in one go, so its error waits until
// the step that it belongs to.
type examination struct {
	*fleet
	key types.NamespacedName

	api       *kubeconfig.API
	etcd      *kubeconfig.Etcd
	loadErr   error
	clientset kubernetes.Interface
	apiErr    error
	nodes     []string
	memberErr []error // by node
}

func (e *examination) steps() []step {
	return []step{
		{"Secret", e.secrets}, {"parsing", e.parsing}, {"expiry", e.expiry},
		{"TCP", e.tcp}, {"TLS", e.tls}, {"authentication", e.authentication}, {"RBAC", e.rbac},
		{"pods", e.pods}, {"tunnel", e.tunnels}, {"etcd TLS", e.etcdTLS}, {"quorum", e.quorum},
	}
}

// failedWith reports whether err is a connection error with one of reasons.
func failedWith(err error, reasons ...remoteerr.Reason) bool {
	failure, ok := remoteerr.Find(err)
	return ok && slices.Contains(reasons, failure.Reason)
}

func (e *examination) secrets(ctx context.Context) (string, *finding) {
	profile := e.options.Profile
	loader := kubeconfig.Loader{Source: e.options.Credentials, Cluster: e.key, Layout: kubeconfig.ClusterAPILayout(e.key), Policy: profile.Policy}
	if profile.Layout != nil {
		loader.Layout = profile.Layout(e.key)
	}
	var apiErr, etcdErr error
	e.api, apiErr = loader.API(ctx, nil)
	e.etcd, etcdErr = loader.Etcd(ctx, nil)
	for _, err := range []error{apiErr, etcdErr} {
		if failedWith(err, remoteerr.CredentialsMissing) {
			return "", broken(err, "Check the cluster's name, --namespace and --distribution, and that you may get Secrets there.")
		}
	}
	e.loadErr = cmp.Or(apiErr, etcdErr)
	return loader.Layout.Kubeconfig.Secret.String() + " and " + loader.Layout.EtcdCA.Secret.String(), nil
}

func (e *examination) parsing(context.Context) (string, *finding) {
	if e.loadErr != nil && !strings.Contains(e.loadErr.Error(), " expired at ") {
		return "", broken(e.loadErr, "Correct the Secret as the message says. To let a kubeconfig run a program, pass --allow-exec.")
	}
	return "well-formed", nil
}

func (e *examination) expiry(context.Context) (string, *finding) {
	const remedy = "Renew it and update the Secret. Check this machine's clock too."
	if e.loadErr != nil {
		return "", broken(e.loadErr, remedy)
	}
	expiries := append(e.api.Expiries(), e.etcd.Expiries()...)
	if !e.etcd.RenewAt().IsZero() { // minted just now
		expiries = slices.DeleteFunc(expiries, func(x kubeconfig.Expiry) bool { return x.Credential == "etcd-client-certificate" })
	}
	first := slices.MinFunc(expiries, func(a, b kubeconfig.Expiry) int { return a.NotAfter.Compare(b.NotAfter) })
	when := first.NotAfter.UTC().Format(time.RFC3339)
	if first.NotAfter.Before(time.Now()) {
		return "", broken(fmt.Errorf("the %s expired at %s", first.Credential, when), remedy)
	}
	return "the first to expire is the " + first.Credential + ", at " + when, nil
}

func (e *examination) tcp(ctx context.Context) (string, *finding) {
	const remedy = "Check the kubeconfig's server and proxy-url, DNS, firewalls and the load balancer, and that the API server runs."
	config := e.api.RESTConfig()
	hop, err := url.Parse(config.Host)
	if err != nil {
		return "", broken(err, remedy)
	}
	proxy, what := config.Proxy, ""
	if proxy == nil {
		proxy = http.ProxyFromEnvironment
	}
	if via, _ := proxy(&http.Request{URL: hop}); via != nil { // The next step reports a bad proxy setting.
		hop, what = via, "the proxy "
	}
	address := net.JoinHostPort(hop.Hostname(), cmp.Or(hop.Port(), map[string]string{"http": "80", "https": "443"}[hop.Scheme], "1080"))
	conn, err := (&net.Dialer{Timeout: e.options.DialTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return "", broken(err, remedy)
	}
	_ = conn.Close()
	return what + address + " accepts connections", nil
}

func (e *examination) tls(ctx context.Context) (string, *finding) {
	e.clientset, e.apiErr = e.Clientset(ctx, e.key)
	switch {
	case e.apiErr != nil && strings.Contains(e.apiErr.Error(), "the exec plugin "):
		return "", broken(e.apiErr, "No handshake was tried. Run the kubeconfig's exec command by hand. If it is only slow, raise --dial-timeout.")
	case failedWith(e.apiErr, remoteerr.Untrusted):
		return "", broken(e.apiErr, "Put the API server's current CA in the kubeconfig, or set tls-server-name to a name in its certificate.")
	case e.apiErr != nil && !failedWith(e.apiErr, remoteerr.Unauthorized, remoteerr.StorageUnavailable):
		return "", broken(e.apiErr, "Something listens, and no API server answers: check the load balancer's backends and the kubeconfig's server.")
	}
	return "the API server's certificate is trusted", nil
}

func (e *examination) authentication(context.Context) (string, *finding) {
	if failedWith(e.apiErr, remoteerr.StorageUnavailable) {
		return "", broken(e.apiErr, "The API server needs its etcd for everything else, tunnels too. Check the etcd members on their nodes.")
	}
	if e.apiErr != nil {
		return "", broken(e.apiErr, "Give the kubeconfig a token or a client certificate that this cluster has issued.")
	}
	return "the credentials are accepted", nil
}

func (e *examination) rbac(ctx context.Context) (string, *finding) {
	const remedy = "Let the kubeconfig's user list and watch pods, and get and create pods/portforward, in kube-system."
	allowed := map[string]bool{}
	for verb, subresource := range map[string]string{"list": "", "watch": "", "get": "portforward", "create": "portforward"} {
		// A review is a question, and is not stored.
		review, err := e.clientset.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
			Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
				Namespace: metav1.NamespaceSystem, Verb: verb, Resource: "pods", Subresource: subresource,
			}},
		}, metav1.CreateOptions{})
		if err != nil {
			return "the server would not say; the next steps will show", nil
		}
		allowed[verb] = review.Status.Allowed
	}
	switch {
	case !allowed["list"] || !allowed["watch"]:
		return "", broken(errors.New("the user may not list and watch the pods in kube-system"), remedy)
	case !allowed["get"] && !allowed["create"]:
		return "", broken(errors.New("the user may not use pods/portforward in kube-system"), remedy)
	}
	return "the user may find pods and forward their ports", nil
}

func (e *examination) pods(ctx context.Context) (string, *finding) {
	var err error
	e.nodes, err = e.EtcdNodes(ctx, e.key)
	if err == nil && len(e.nodes) == 0 {
		err = errors.New("no pod in kube-system matches the selector")
	}
	if err != nil {
		return "", broken(err, "Check --distribution and --etcd-selector. An external or hosted etcd has no pods there.")
	}
	return "on " + strings.Join(e.nodes, ", "), nil
}

func (e *examination) tunnels(ctx context.Context) (string, *finding) {
	e.memberErr = make([]error, len(e.nodes))
	var wg sync.WaitGroup
	for i, node := range e.nodes {
		wg.Go(func() { _, e.memberErr[i] = e.EtcdMember(ctx, e.key, node) })
	}
	wg.Wait()
	for _, err := range e.memberErr {
		switch {
		case err == nil, failedWith(err, remoteerr.Untrusted, remoteerr.Unauthorized), strings.Contains(err.Error(), "TLS handshake with etcd") && failedWith(err, remoteerr.Timeout):
		case failedWith(err, remoteerr.Refused):
			return "", e.brokenMember(err, "The tunnel reaches the pod, and etcd is not running there: read the pod's logs.")
		default:
			return "", e.brokenMember(err, "Check that node's kubelet and container runtime, and the API server's way to its port 10250.")
		}
	}
	return "to every member", nil
}

func (e *examination) etcdTLS(context.Context) (string, *finding) {
	switch err := cmp.Or(e.memberErr...); {
	case err == nil:
		return "every member is trusted, and accepts the client certificate", nil
	case failedWith(err, remoteerr.Untrusted):
		return "", e.brokenMember(err, "Put the CA that signed etcd's serving certificates in the Secret.")
	case failedWith(err, remoteerr.Unauthorized):
		return "", e.brokenMember(err, "The client certificate must come from a CA in etcd's --trusted-ca-file. Compare the clocks too.")
	default:
		return "", e.brokenMember(err, "etcd listens and does not answer, as it does while it waits for a quorum: read its pod's logs.")
	}
}

// brokenMember makes the cluster unhealthy, or unreachable if no member works.
func (e *examination) brokenMember(err error, remedy string) *finding {
	if slices.Contains(e.memberErr, nil) {
		return &finding{err, remedy, exitUnhealthy}
	}
	return broken(err, remedy)
}

func (e *examination) quorum(ctx context.Context) (string, *finding) {
	report, err := etcdadmin.New(e).Inspect(ctx, e.key)
	s := summarise(e.key, report, err)
	if s.code != exitHealthy {
		return "", &finding{errors.New(strings.Join(s.Problems, "; ")),
			"The status command shows each member. Bring back or remove those that are missing, and cure and disarm any alarm.", s.code}
	}
	return fmt.Sprintf("all members are healthy; voters that can fail: %d", s.FaultTolerance), nil
}
