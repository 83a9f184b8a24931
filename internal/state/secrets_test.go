package state_test

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
	"github.com/goetcdpool/go-etcdpool/internal/state"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// What a Secret may hold in place of credentials.
const (
	deleted   = "deleted"
	damaged   = "damaged"
	unmanaged = "unmanaged"
)

// secrets are the management cluster's side of a test: the profile, and two
// Secrets that hold credentials by name. The kubeconfigs "A" and "A+2" differ
// only in their token.
type secrets struct {
	profile    state.Profile
	profileErr error
	kubeconfig string
	etcd       string

	apiNames  map[*kubeconfig.API]string
	etcdNames map[*kubeconfig.Etcd]string
}

var podRoute = state.PodRoute{Namespace: "kube-system", Selector: "component=etcd", Port: 2379}

func newSecrets(api, etcd string) *secrets {
	return &secrets{
		profile: state.Profile{Route: podRoute}, kubeconfig: api, etcd: etcd,
		apiNames: map[*kubeconfig.API]string{}, etcdNames: map[*kubeconfig.Etcd]string{},
	}
}

// read returns what a job would read now, or nil if it is not a read.
func (s *secrets) read(job state.Action) state.Event {
	switch j := job.(type) {
	case state.ReadProfile:
		return state.ProfileRead{ID: j.ID, Profile: s.profile, Err: s.profileErr}
	case state.LoadKubeconfig:
		return state.KubeconfigLoaded{Loaded: load(j.Load, s.kubeconfig, s.apiNames, parseKubeconfig)}
	case state.LoadEtcd:
		return state.EtcdLoaded{Loaded: load(j.Load, s.etcd, s.etcdNames, func(string) *kubeconfig.Etcd { return &kubeconfig.Etcd{} })}
	default:
		return nil
	}
}

// load does as a kubeconfig.Loader: the same content gives the previous pointer.
func load[T kubeconfig.API | kubeconfig.Etcd](job state.Load[T], content string, names map[*T]string, parse func(string) *T) state.Loaded[T] {
	result := state.Loaded[T]{ID: job.ID}
	switch content {
	case deleted:
		result.Err = remoteerr.New("", remoteerr.CredentialsMissing, kubeconfig.ErrNotFound)
	case damaged:
		result.Err = failure(remoteerr.CredentialsInvalid)
	case unmanaged:
		result.Err = failure(remoteerr.NotManaged)
	case names[job.Previous]:
		result.Credentials = job.Previous
	default:
		result.Credentials = parse(content)
		names[result.Credentials] = content
	}
	return result
}

// parsed saves the property test from parsing one text thousands of times.
var parsed = map[string]kubeconfig.API{}

func parseKubeconfig(name string) *kubeconfig.API {
	if api, ok := parsed[name]; ok {
		return &api
	}
	server, _, _ := strings.Cut(name, "+")
	text := fmt.Sprintf(`{"clusters": [{"name": "c", "cluster": {"server": "https://%s.test"}}],
		"users": [{"name": "u", "user": {"token": %q}}],
		"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}]}`, server, name)
	api, err := kubeconfig.Loader{Layout: kubeconfig.Layout{Kubeconfig: kubeconfig.Item{Data: []byte(text)}}}.API(context.Background(), nil)
	if err != nil {
		panic(err)
	}
	parsed[name] = *api
	return api
}

// name returns the content of the Secret that credentials came from.
func (s *secrets) name(credentials state.Credentials) string {
	if api, ok := credentials.(state.APICredentials); ok {
		return s.apiNames[api.Kubeconfig]
	}
	return s.etcdNames[credentials.(state.EtcdCredentials).TLS]
}

// failure returns a connection error whose target is that of whoever wraps it.
func failure(reason remoteerr.Reason) *rules.Error {
	return remoteerr.New("", reason, errors.New("a fault"))
}

func pods(nodes ...string) (endpoints []state.Endpoint) {
	for _, node := range nodes {
		endpoints = append(endpoints, state.Endpoint{Node: node, Pod: types.NamespacedName{Namespace: "kube-system", Name: "etcd-" + node}, Port: 2379})
	}
	return endpoints
}

// addresses takes nodes such as "a", or "a:1234" for another port.
func addresses(nodes ...string) (route state.DirectRoute) {
	for _, address := range nodes {
		node, _, _ := strings.Cut(address, ":")
		route = append(route, state.Endpoint{Node: node, Address: address})
	}
	return route
}
