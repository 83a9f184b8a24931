package main

import (
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/testutil"
	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

func TestAShellReadsAQuotedWordAsItWas(t *testing.T) {
	t.Parallel()
	pieces, random := strings.Split("a|%s|'|\"|\\|$(x)|`x`| |\n|\t|\x1b|\xff|\u202e|é|*|~|=|;|&|#|!|{a,b}|[::1]|-", "|"), rand.New(rand.NewPCG(1, 2))
	values := []string{""}
	for range 500 {
		var word string
		for range 1 + random.IntN(4) {
			word += pieces[random.IntN(len(pieces))]
		}
		values = append(values, word)
	}
	command := `printf '%s\0'` + words(values...) + sh(" x%s%s", "%s", "'")
	if strings.ContainsFunc(command, func(r rune) bool { return !unicode.IsPrint(r) }) {
		t.Errorf("the command is not printable: %q", command)
	}
	got := strings.Split(string(testutil.Must(exec.Command("bash", "-c", command).Output())), "\x00")
	if want := slices.Concat(values, []string{"x%s'", ""}); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRemediesEndangerNothing(t *testing.T) {
	t.Parallel()
	c := console{
		invocation: invocation{program: "etcdpool", endpoints: []string{"a:1"}}, standalone: true, plan: rule{Endpoints: []string{"a:1"}}.plan(standaloneKey, kubeconfig.Policy{}),
		layout: kubeconfig.Layout{EtcdUser: kubeconfig.Item{Data: []byte("root:" + password)}, EtcdPassword: kubeconfig.Item{Data: []byte(password)}},
	}
	noSpace, corrupt := etcdadmin.Alarm{MemberID: 1, Type: etcdadmin.AlarmNoSpace}, etcdadmin.Alarm{MemberID: 2, Type: etcdadmin.AlarmCorrupt}
	for name, tc := range map[string]struct {
		change func(*etcdadmin.Report)
		want   string
	}{
		"the leader is defragmented last": {func(r *etcdadmin.Report) { r.Alarms = []etcdadmin.Alarm{noSpace} }, "a compact, b defrag, c defrag, a defrag, a disarm"},
		"with no quorum, nothing":         {func(r *etcdadmin.Report) { r.Alarms, r.Quorum = []etcdadmin.Alarm{noSpace}, false }, ""},
		"a corrupt member's alarm stays": {func(r *etcdadmin.Report) {
			r.Alarms, r.Members[1].Health, r.Members[1].Alarms = []etcdadmin.Alarm{noSpace, corrupt}, etcdadmin.Unhealthy, []etcdadmin.AlarmType{corrupt.Type}
		}, "a remove"},
		"no removal that costs the quorum": {func(r *etcdadmin.Report) {
			r.Alarms, r.Members[1].Health, r.Members[1].Alarms = []etcdadmin.Alarm{corrupt}, etcdadmin.Unhealthy, []etcdadmin.AlarmType{corrupt.Type}
			r.Members[2].Health, r.Members[2].Answered = etcdadmin.Unknown, false
		}, ""},
		"a full learner goes before the alarm": {func(r *etcdadmin.Report) {
			r.Alarms, r.Members[2].Learner, r.Members[2].DBSize = []etcdadmin.Alarm{noSpace}, true, defaultQuota
		}, "a compact, b defrag, a defrag, a remove, a disarm"},
		"a removed member's alarm": {func(r *etcdadmin.Report) { r.Alarms = []etcdadmin.Alarm{{MemberID: 9, Type: corrupt.Type}} }, "a disarm"},
	} {
		report := etcdadmin.Report{Quorum: true, Linearizable: true, Leader: 1, Revision: 7}
		for i, node := range []string{"a", "b", "c"} {
			report.Members = append(report.Members, etcdadmin.Member{ID: uint64(i + 1), Name: node, Node: node, Health: etcdadmin.Healthy, Answered: true, Leader: 1})
		}
		tc.change(&report)
		var changes []string
		for _, f := range judgeAlarms(report, c) {
			for _, a := range f.Actions {
				for line := range strings.Lines(strings.Join(a.Commands, "\n")) {
					if strings.Contains(line, secretWord) {
						t.Errorf("%s: a password is in %s", name, line)
					}
					for _, verb := range []string{"compact", "defrag", "disarm", "remove"} {
						if fields := strings.Fields(line); slices.Contains(fields, verb) {
							changes = append(changes, strings.TrimPrefix(fields[1], "--endpoints=http://")+" "+verb)
						}
					}
				}
			}
		}
		if got := strings.Join(changes, ", "); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
