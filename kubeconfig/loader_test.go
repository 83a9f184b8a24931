package kubeconfig_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var notFound = apierrors.NewNotFound(corev1.Resource("secrets"), "c")

// reader answers every Get alike.
type reader struct {
	client.Reader
	value string
	err   error
	hangs bool
}

func (r reader) Get(ctx context.Context, _ client.ObjectKey, obj client.Object, _ ...client.GetOption) error {
	if r.hangs {
		<-ctx.Done()
	}
	if r.value != "" {
		obj.(*corev1.Secret).Data = map[string][]byte{"value": []byte(r.value)}
	}
	return errors.Join(ctx.Err(), r.err)
}

func TestSecretsConfirmsWhatTheCacheLacks(t *testing.T) {
	for name, tc := range map[string]struct {
		cached client.Reader
		live   bool
		want   string
	}{
		"no cache":      {nil, false, "live"},
		"hit":           {reader{value: "cached"}, false, "cached"},
		"live read":     {reader{value: "cached"}, true, "live"},
		"miss":          {reader{err: notFound}, false, "live"},
		"cache fails":   {reader{err: errors.New("not started")}, false, "live"},
		"cache hangs":   {reader{hangs: true}, false, "live"},
		"data stripped": {reader{}, false, "live"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				data, err := kubeconfig.Secrets{Reader: reader{value: "live"}, Cached: tc.cached}.Read(t.Context(), kubeconfig.Request{Live: tc.live})
				if string(data["value"]) != tc.want || err != nil {
					t.Errorf("got %q, %v, want %q", data, err, tc.want)
				}
			})
		})
	}
}

func TestOnlyACertainAbsenceIsErrNotFound(t *testing.T) {
	failing := func(err error) kubeconfig.Source {
		return kubeconfig.SourceFunc(func(context.Context, kubeconfig.Request) (map[string][]byte, error) { return nil, err })
	}
	gateway := apierrors.NewGenericServerResponse(http.StatusNotFound, "get", corev1.Resource("secrets"), "c", "", 0, true)
	for name, tc := range map[string]struct {
		source kubeconfig.Source
		absent bool
		want   string
	}{
		"deleted":             {kubeconfig.Secrets{Reader: reader{err: notFound}}, true, "does not exist"},
		"wrapped with status": {failing(fmt.Errorf("%w: %w", kubeconfig.ErrNotFound, notFound)), true, "does not exist"},
		"a source's own 404":  {failing(notFound), false, "cannot be read"},
		"a gateway's 404":     {kubeconfig.Secrets{Reader: reader{err: gateway}}, false, "cannot be read"},
		"miss, then failure":  {kubeconfig.Secrets{Cached: reader{err: notFound}, Reader: reader{err: apierrors.NewUnauthorized("who")}}, false, "who"},
		"missing key":         {store{"c-kubeconfig": {"config": canary}, caSecret: {"config": canary}}, false, `it has ["config"]`},
		"no Reader":           {kubeconfig.Secrets{}, false, "no Reader"},
		"no Source":           {nil, false, "no Source"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := loader(tc.source).API(t.Context(), nil)
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsMissing, tc.absent, `Secret ns/c-kubeconfig, key "value"`, tc.want)
			_, err = loader(tc.source).Etcd(t.Context(), nil)
			wantFailure(t, err, remoteerr.Etcd, remoteerr.CredentialsMissing, tc.absent, `Secret ns/c-etcd, key "tls.crt"`, tc.want)
		})
	}
	t.Run("a source chooses the reason", func(t *testing.T) {
		_, err := loader(failing(remoteerr.New(remoteerr.APIServer, remoteerr.NotReady, context.Canceled))).Etcd(t.Context(), nil)
		wantFailure(t, err, remoteerr.Etcd, remoteerr.NotReady, false, "cannot be read: context canceled")
		if !errors.Is(err, context.Canceled) {
			t.Error("the cause is lost")
		}
	})
}

func TestOnlyAZeroItemIsNotManaged(t *testing.T) {
	l := kubeconfig.Loader{Cluster: cluster}
	_, err := l.API(t.Context(), nil)
	wantFailure(t, err, remoteerr.APIServer, remoteerr.NotManaged, false)
	_, err = l.Etcd(t.Context(), nil)
	wantFailure(t, err, remoteerr.Etcd, remoteerr.NotManaged, false)

	l.Layout.Kubeconfig.Data = []byte{}
	_, err = l.API(t.Context(), nil)
	wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, "empty")
}

func TestCredentialsAreNeverPrinted(t *testing.T) {
	ca := issue("ca", nil, asCA)
	l := kubeconfig.Loader{Layout: kubeconfig.Layout{
		Kubeconfig: kubeconfig.Item{Data: []byte(config(server, token))},
		EtcdCA:     kubeconfig.Item{Data: []byte(ca.crt())},
		EtcdCAKey:  kubeconfig.Item{Data: []byte(canary + "\n" + ca.key())},
	}}
	api, etcd := must(l.API(t.Context(), nil)), must(l.Etcd(t.Context(), nil))
	// fmt calls no method on an unexported field.
	type holder struct {
		api     kubeconfig.API
		etcd    kubeconfig.Etcd
		apiPtr  *kubeconfig.API
		etcdPtr *kubeconfig.Etcd
	}
	printed := []string{string(must(json.Marshal([]any{api, *api, etcd, *etcd, l.Layout})))}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d", "%p"} {
		for _, value := range []any{api, *api, etcd, *etcd, holder{*api, *etcd, api, etcd}, &l, &l.Layout.EtcdCAKey} {
			printed = append(printed, fmt.Sprintf(verb, value))
		}
	}
	key := etcd.ClientCertificate().PrivateKey
	all := strings.Join(printed, "\n")
	for _, secret := range []string{
		canary, b64(canary), fmt.Sprintf("%x", canary), strings.Trim(fmt.Sprintf("%d", []byte(canary)), "[]"),
		"0x73, 0x33, 0x63", "PrivateKey", fmt.Sprint(key),
	} {
		if strings.Contains(all, secret) {
			t.Errorf("%q was printed", secret)
		}
	}
}
