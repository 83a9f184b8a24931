package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"
)

func script(t *testing.T, body string) program {
	path := filepath.Join(t.TempDir(), "machines")
	check(t, os.WriteFile(path, []byte("#!/bin/sh\n"+body+"\n"), 0o700))
	return program{path, types.NamespacedName{Namespace: "ns", Name: "c1"}}
}

func TestTheProgramIsCalledAsTheReadmeSays(t *testing.T) {
	p := script(t, `echo "$# $1|$CLUSTER|$NODE|$INITIAL_CLUSTER" >>"$0.log"
echo '[{"node": "v1-a", "peerURL": "https://a:2380", "started": true, "dead": true}]'`)
	machines, err := p.ListMachines(t.Context())
	check(t, err)
	if want := []machine{{"v1-a", "https://a:2380", true, true}}; !slices.Equal(machines, want) {
		t.Errorf("got %+v", machines)
	}
	check(t, p.CreateMachine(t.Context(), "v1-b"))
	check(t, p.StartMachine(t.Context(), "v1-b", "$(date) -x=https://a:2380"))
	check(t, p.DeleteMachine(t.Context(), "v1-a"))
	calls, err := os.ReadFile(p.path + ".log")
	check(t, err)
	if want := "1 list|ns/c1||\n1 create|ns/c1|v1-b|\n1 start|ns/c1|v1-b|$(date) -x=https://a:2380\n1 delete|ns/c1|v1-a|\n"; string(calls) != want {
		t.Errorf("the calls were\n%s", calls)
	}
}

func TestAProgramThatFailsIsNoEmptyList(t *testing.T) {
	for body, says := range map[string]string{
		"echo no quota >&2; exit 3": `list: exit status 3: "no quota"`,
		"true":                      "must print a JSON list",
	} {
		if _, err := script(t, body).ListMachines(t.Context()); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: want %q, got %v", body, says, err)
		}
	}
}
