package kubeconfig_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

var loginSecret = types.NamespacedName{Namespace: "ns", Name: "login"}

func loginLoader(user, password string) kubeconfig.Loader {
	ca := issue("ca", nil, asCA)
	l := loader(store{caSecret: pair(ca.crt(), ca.key()), loginSecret.Name: {"user": user, "password": password}})
	l.Layout.EtcdUser, l.Layout.EtcdPassword = kubeconfig.Item{Secret: loginSecret, Key: "user"}, kubeconfig.Item{Secret: loginSecret, Key: "password"}
	return l
}

func TestAPasswordAsPeopleSaveItIsTheSamePassword(t *testing.T) {
	const password = " pä:ss wörd "
	l := loginLoader("root", password)
	clean := must(l.Etcd(t.Context(), nil))
	if user, got := clean.Login(); user != "root" || got != password || !slices.Contains(l.Layout.Secrets(), loginSecret) {
		t.Errorf("got %q and %q, from %v", user, got, l.Layout.Secrets())
	}
	if shown := fmt.Sprintf("%v %+v %#v", clean, *clean, struct{ hidden kubeconfig.Etcd }{*clean}); strings.Contains(shown, "wörd") {
		t.Errorf("the password is in %s", shown)
	}
	for saved, same := range map[string]bool{
		password + "\n": true, password + "\r\n": true, "\ufeff" + password: true, asUTF16(binary.LittleEndian, "\ufeff"+password+"\r\n"): true,
		strings.TrimSpace(password): false,
	} {
		l.Source.(store)[loginSecret.Name]["password"] = saved
		if got := must(l.Etcd(t.Context(), clean)); (got == clean) != same {
			t.Errorf("%q: the same is %v", saved, !same)
		}
	}
}

func TestABadLoginIsRefusedAndNotQuoted(t *testing.T) {
	for _, tc := range []struct{ user, password, want string }{
		{"root", "\n", "empty"},
		{"", "hunter2", "empty"},
		{"root", "hunter2\nroot", "one line"},
		{"root", "hunter2\xff", "one line"},
	} {
		_, err := loginLoader(tc.user, tc.password).Etcd(t.Context(), nil)
		wantFailure(t, err, remoteerr.Etcd, remoteerr.CredentialsInvalid, false, tc.want, "ns/login")
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the password is in %v", err)
		}
	}
	l := loginLoader("root", "hunter2")
	l.Layout.EtcdUser = kubeconfig.Item{}
	_, err := l.Etcd(t.Context(), nil)
	wantFailure(t, err, remoteerr.Etcd, remoteerr.CredentialsInvalid, false, "give both")
}
