package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestAUserIsSplitAsEtcdctlDoes(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ user, password, userVariable, passwordVariable, want string }{
		"nothing":                  {want: `"" "" from none`},
		"at the first colon":       {user: "a:b:c", want: `"a" "b:c" from --user`},
		"not with a password":      {user: "a:b", password: "c", want: `"a:b" "c" from --password`},
		"nor with its variable":    {user: "a:b", passwordVariable: "c", want: `"a:b" "c" from ETCDCTL_PASSWORD`},
		"a variable too":           {userVariable: "a:b", want: `"a" "b" from ETCDCTL_USER`},
		"flags beat variables":     {user: "a", password: "b", userVariable: "c", passwordVariable: "d", want: `"a" "b" from --password`},
		"a password to ask for":    {user: "a", want: `"a" "" from none`},
		"a variable with no user":  {passwordVariable: "a", want: `"" "" from none`},
		"a password with no user":  {password: "a", want: "pass --user"},
		"nothing after the colon":  {user: "a:", want: "--user has nothing on one side"},
		"nothing before the colon": {userVariable: ":a", want: "ETCDCTL_USER has nothing on one side"},
	} {
		env := map[string]string{"ETCDCTL_USER": tc.userVariable, "ETCDCTL_PASSWORD": tc.passwordVariable}
		l, err := resolveLogin(machine{getenv: func(name string) string { return env[name] }}, tc.user, tc.password)
		got := fmt.Sprintf("%q %q from %s", l.user.Data, l.password.Data, l.password)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestNoMistakeShowsThePassword(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	plain := "status --endpoints http://" + sh.machine.etcd + " "
	for args, says := range map[string]string{
		plain + "--pasword=PW":                 "unknown flag: --pasword",
		plain + "--pasword PW":                 "unknown flag: --pasword",
		plain + "--passwordPW":                 "unknown flag: --password...",
		plain + "--userroot:PW":                "unknown flag: --user...",
		plain + "--pass:PW":                    "unknown flag: --pass...",
		plain + "-pPW":                         "unknown shorthand flag: -p",
		plain + "-user=root:PW":                "unknown shorthand flag: -u",
		plain + "---password=PW":               "bad flag syntax",
		plain + "--dial-timeout --password=PW": "--dial-timeout has no value",
		plain + "--cacert --user=root:PW":      "--cacert has no value",
		plain + "--endpoints --password=PW":    "--endpoints has no value",
		plain + "--user --password=PW":         "--user has no value",
		plain + "--user root PW":               "give no CLUSTER",
		plain + "--password PW":                "pass --user",
		plain + "--user= --password PW":        "--user is empty",
		plain + "--user root:PW --password=":   "--password is empty",
		plain + "--user PW":                    "no terminal to ask on: set ETCDCTL_PASSWORD",
		"--user root PW status":                "unknown command",
		"version --password= PW":               "unknown command",
		"status prod --user a --password PW":   "in --profiles",
		"status --endpoints root:PW,x@b:1":     "give that as --user",
		`status --endpoints root:PW"@b:1`:      "give that as --user",
	} {
		sh.refuses(exitError, strings.ReplaceAll(args, "PW", secretWord), says)
	}
	sh.env["ETCDCTL_PASSWORD"] = password
	sh.run(exitHealthy, "status --help --user root:"+password, "--password")
}
