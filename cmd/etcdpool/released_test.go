package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"sigs.k8s.io/yaml"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// wantReleased checks that every line of a file in testdata/released is among
// facts. Scripts rely on those lines, so the files may only grow. Further facts
// pass, so that flags and fields can be added.
func wantReleased(t *testing.T, file string, facts []string) {
	t.Helper()
	released := testutil.Must(os.ReadFile(filepath.Join("testdata", "released", file)))
	for line := range strings.Lines(string(released)) {
		fact := strings.TrimSpace(line)
		if !slices.Contains(facts, fact) {
			t.Errorf("%s: this was released, and no longer holds: %s", file, fact)
		}
	}
}

func TestReleasedFlagsStay(t *testing.T) {
	// The default of --cache-dir comes from these.
	t.Setenv("HOME", "/home/user")
	t.Setenv("KUBECACHEDIR", "")
	facts := map[string][]string{}
	for _, command := range newRoot(machine{}, "etcdpool").Commands() {
		name := command.Name()
		describe := func(flag *pflag.Flag) {
			facts[name] = append(facts[name], fmt.Sprintf("--%s %s, default %q", flag.Name, flag.Value.Type(), flag.DefValue))
			if flag.Shorthand != "" {
				facts[name] = append(facts[name], fmt.Sprintf("-%s is --%s", flag.Shorthand, flag.Name))
			}
		}
		command.InitDefaultHelpFlag()
		command.InheritedFlags().VisitAll(describe)
		command.LocalFlags().VisitAll(describe)
	}
	for _, name := range []string{"status", "doctor", "snapshot"} {
		t.Run(name, func(t *testing.T) { wantReleased(t, "flags-common.txt", facts[name]) })
	}
	wantReleased(t, "flags-status.txt", facts["status"])
	wantReleased(t, "flags-doctor.txt", facts["doctor"])
	wantReleased(t, "flags-snapshot.txt", facts["snapshot"])
}

// The exit codes are numbers here, so that a change to the constants shows.
func TestReleasedExitCodesAndFieldsStay(t *testing.T) {
	t.Parallel()
	s := newSite(t, testutil.EtcdOptions{Members: 2, SkipReconfigCheck: true})
	wantStatus := func(code exitCode, cluster, file string) {
		t.Helper()
		wantReleased(t, file, jsonFacts(t, "", s.run(code, "status -o json "+cluster)))
		wantReleased(t, file, jsonFacts(t, "", testutil.Must(yaml.YAMLToJSON(s.run(code, "status -o yaml "+cluster)))))
	}
	snapshot := func(cluster string) string { return "snapshot " + cluster + " " + filepath.Join(t.TempDir(), "db") }

	wantStatus(0, "prod", "status-healthy.txt")
	wantReleased(t, "doctor-healthy.txt", jsonFacts(t, "", s.run(0, "doctor -o json prod")))
	s.run(0, snapshot("prod"))

	s.run(1, "status --no-such-flag")
	s.run(1, "doctor")
	s.run(1, "snapshot prod")

	wantStatus(3, "absent", "status-unreachable.txt")
	s.run(3, "doctor absent")
	wantReleased(t, "status-no-etcd.txt", jsonFacts(t, "", s.run(0, "status -o json --no-etcd prod prod")))
	s.run(3, snapshot("absent"))

	// A learner that never starts and an alarm fill the fields that are otherwise left out.
	testutil.Must(s.Etcd.Admin().MemberAddAsLearner(t.Context(), []string{testutil.Must(s.Etcd.Prepare()).PeerURL()}))
	for _, node := range s.Nodes() {
		m := node.Member
		testutil.Must(pb.NewMaintenanceClient(m.Admin().ActiveConnection()).Alarm(t.Context(),
			&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID(), Alarm: pb.AlarmType_NOSPACE}))
	}
	wantStatus(2, "prod", "status-unhealthy.txt")
	wantReleased(t, "doctor-unhealthy.txt", jsonFacts(t, "", s.run(2, "doctor -o json prod")))
}

// jsonFacts gives the path and the type of every value in a document, and for
// each string, number and boolean also the value.
func jsonFacts(t *testing.T, path string, value json.RawMessage) []string {
	t.Helper()
	switch {
	case bytes.HasPrefix(value, []byte("{")):
		var fields map[string]json.RawMessage
		testutil.NoError(t, json.Unmarshal(value, &fields))
		var facts []string
		for name, field := range fields {
			facts = append(facts, jsonFacts(t, path+"."+name, field)...)
		}
		return facts
	case bytes.HasPrefix(value, []byte("[")):
		var items []json.RawMessage
		testutil.NoError(t, json.Unmarshal(value, &items))
		facts := []string{path + " is a list"}
		for _, item := range items {
			facts = append(facts, jsonFacts(t, path+"[]", item)...)
		}
		return facts
	}
	facts := []string{path + " = " + string(value)}
	switch {
	case bytes.HasPrefix(value, []byte(`"`)):
		facts = append(facts, path+" is a string")
	case bytes.ContainsAny(value, "0123456789"):
		facts = append(facts, path+" is a number")
	}
	return facts
}
