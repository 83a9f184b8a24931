package kubeconfig_test

import (
	"strings"
	"testing"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// edited returns a good kubeconfig with one replacement.
func edited(from, to string) string { return strings.Replace(config(server, token), from, to, 1) }

func TestAHarmlessRepeatGivesWhatClientGoGives(t *testing.T) {
	good := config(server, token)
	for name, text := range map[string]string{
		"kind":                         good + "kind: Config\n",
		"another kind first":           "kind: Pod\n" + good,
		"preferences":                  "preferences: {colors: true}\n" + good + "preferences: {}\n",
		"empty current-context first":  "current-context: ''\n" + good,
		"null current-context first":   "current-context:\n" + good,
		"the same current-context":     good + "current-context: 'x'\n",
		"kubectl's empty config first": "apiVersion: v1\nclusters: null\ncontexts: []\ncurrent-context: \"\"\nkind: Config\nusers: null\n" + good,
		"unknown key":                  good + "a: {b: 1, b: 2}\na: 3\n",
		"namespace":                    edited("user: u", "user: u, namespace: a, namespace: b"),
		"compression":                  config(server+", disable-compression: true, disable-compression: false", token),
		"the same server":              config(server+", "+server, token),
		"the same through an alias":    config(server, "token: &t a, token: *t"),
		"the same groups":              config(server, token+", as: a, as-groups: [b, c], as-groups: [b, c]"),
		"empty token first":            config(server, "token: '', "+token),
		"empty user first":             edited("user: {", "user: {}, user: {"),
		"extension":                    config(server+", extensions: [{name: e, extension: {a: 1, a: 2}}]", token),
		"install hint":                 config(server, plugin+", interactiveMode: Never, installHint: a, installHint: b}"),
		"unused user":                  good + "- {name: v, user: {token: a, token: b}}\n",
		"unused user named as cluster": good + "- {name: k, user: {token: a, token: b}}\n",
		"unused users run together":    good + "- {name: v, user: {token: a}, name: w, user: {token: b}}\n",
		"unused cluster":               edited("clusters:\n", "clusters:\n- {name: l, cluster: {server: a, server: b}}\n"),
		"unused context":               edited("contexts:\n", "contexts:\n- {name: z, context: {user: a, user: b}}\n"),
		"merged and overridden":        "base: &base {server: a}\n" + config("<<: *base, "+server, token),
		"JSON":                         `{"kind": "Config", "kind": "Config", "clusters": [{"cluster": {"server": "https://localhost"}}], "users": [{"user": {"token": "a"}}]}`,
	} {
		t.Run(name, func(t *testing.T) { wantWhatClientGoGives(t, text) })
	}
}

func TestAnAmbiguousRepeatIsRefused(t *testing.T) {
	good := config(server, token)
	const exec = plugin + ", interactiveMode: Never"
	cases := map[string]struct{ text, line string }{
		"two different files":        {good + config(`server: "https://localhost:1"`, token), "10"},
		"a second list of users":     {good + "users: [{name: u, user: {token: a}}]\n", "10"},
		"an empty list after":        {good + "users: []\n", "10"},
		"joined within a merge":      {"<<: {users: [{name: v}], users: [{name: w}]}\n" + good, "1"},
		"another current-context":    {"current-context: z\n" + good, "4"},
		"empty current-context last": {good + "current-context: ''\n", "10"},
		"the first of three":         {config(server, "token: a, token: b, token: b"), "9"},
		"emptied and set again":      {config(server, "token: a, token: '', token: b"), "9"},
		"quoted once":                {config(server, `"token": a, token: b`), "9"},
		"an alias for the key":       {"k: &k token\n" + config(server, "*k : a, *k : b"), "10"},
		"context's user":             {edited("user: u", "user: v, user: u"), "5"},
		"context's cluster":          {edited("cluster: k", "cluster: k, cluster: l"), "5"},
		"the only context":           {strings.Replace(edited("user: u", "user: v, user: u"), "current-context: x", "", 1), "5"},
		"whole user":                 {edited("user: {", "user: {token: a}, user: {"), "9"},
		"name last":                  {edited("name: u", "name: v, name: u"), "9"},
		"name first":                 {good + "- {name: u, name: v}\n", "10"},
		"no name":                    {"clusters: [{cluster: {server: a, server: b}}]\nusers: [{user: {token: a}}]", "1"},
		"insecure":                   {config(server+", insecure-skip-tls-verify: true, insecure-skip-tls-verify: false", token), "7"},
		"groups":                     {config(server, token+", as: a, as-groups: [b], as-groups: [b, c]"), "9"},
		"extra":                      {config(server, token+", as: a, as-user-extra: {b: [c], b: [d]}"), "9"},
		"plugin's arguments":         {config(server, exec+", args: [a], args: [b]}"), "9"},
		"plugin's environment":       {config(server, exec+", env: [{name: A, value: b, value: c}]}"), "9"},
		"plugin's extension":         {config(server+", extensions: [{name: client.authentication.k8s.io/exec, extension: {a: 1, a: 2}}]", exec+"}"), "7"},
		"in an anchor":               {"base: &base {token: a, token: b}\n" + edited("{"+token+"}", "*base"), "1"},
		"in a merge":                 {"base: &base {token: a, token: b}\n" + config(server, "<<: [{as: a}, *base]"), "1"},
		"named by a merge":           {edited("name: u, user: {", "<<: {name: u}, user: {token: a, "), "9"},
	}
	for _, key := range []string{"server", "proxy-url", "tls-server-name", "certificate-authority", "certificate-authority-data"} {
		cases[key] = struct{ text, line string }{config(key+": YQ==, "+key+": ''", token), "7"}
	}
	for _, key := range []string{"token", "tokenFile", "username", "password", "as", "as-uid", "client-certificate", "client-certificate-data", "client-key", "client-key-data"} {
		cases[key] = struct{ text, line string }{config(server, key+": YQ==, "+key+": Yg=="), "9"}
	}
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			l := apiLoader(tc.text)
			l.Policy.AllowExec = []string{"login"}
			_, err := l.API(t.Context(), nil)
			wantFailure(t, err, remoteerr.APIServer, remoteerr.CredentialsInvalid, false, "line "+tc.line+" repeats")
		})
	}
}
