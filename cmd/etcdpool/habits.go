package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// This file answers what people type because etcdctl has taught them to.

const (
	useOutput = `a table is the default, and "-o json" gives JSON`
	onlyReads = `etcdpool changes nothing: use etcdctl. "etcdpool doctor" prints the commands that a cluster needs`
)

// etcdctlFlags says what takes the place of each of etcdctl's flags that this command lacks, or has in another sense.
var etcdctlFlags = map[string]string{
	"write-out":          useOutput,
	"w":                  useOutput,
	"cluster":            "every member is asked without it, and with a value it is kubectl's flag",
	"command-timeout":    "use --dial-timeout",
	"insecure-transport": "for no TLS, give --endpoints as http://host:port",
	"discovery-srv":      "give any one member's address as --endpoints",
	"endpoint":           "use --endpoints",
	"ca-file":            "use --cacert",
	"cert-file":          "use --cert",
	"key-file":           "use --key",
	"data-dir":           `to restore a snapshot, use "etcdutl snapshot restore"`,
}

var errWatchFormat = errors.New("-w means --watch here: " + useOutput)

// isEtcdctlFormat reports whether word is a value of etcdctl's -w, which here means --watch.
func isEtcdctlFormat(word string) bool {
	return slices.Contains([]string{"table", "json", "simple", "fields", "protobuf"}, strings.ToLower(word))
}

// addEtcdctlCommands adds hidden commands that only say what to type instead.
func addEtcdctlCommands(root *cobra.Command) {
	for names, advice := range map[string]string{
		"endpoint health": `"etcdpool status" shows each member's status and health, and "etcdpool doctor --compare-data" compares their hashes`,
		"member alarm":    `"etcdpool status" lists the members and their alarms. To change them, use etcdctl`,
		"defrag compact":  onlyReads,
		"compaction":      onlyReads,
		"move-leader":     onlyReads,
		"get put del txn": "etcdpool reads and writes no keys: use etcdctl",
		"restore":         restoreAdvice,
	} {
		for name := range strings.FieldsSeq(names) {
			root.AddCommand(&cobra.Command{
				Use: name, Hidden: true, DisableFlagParsing: true,
				RunE: func(*cobra.Command, []string) error { return fmt.Errorf("there is no command %q: %s", name, advice) },
			})
		}
	}
}

const restoreAdvice = `use "etcdutl snapshot restore FILE" on a member's machine. With no quorum, "etcdpool doctor" there prints the steps`

// withoutSave drops the verb from etcdctl's "snapshot save".
func withoutSave(args []string) []string {
	if len(args) > 0 && strings.EqualFold(args[0], "save") {
		return args[1:]
	}
	return args
}

// refuseSnapshotVerbs fails if an argument of snapshot was probably meant as a command. Taken for FILE, it would
// get every Secret of the cluster.
func refuseSnapshotVerbs(args []string) error {
	for i, arg := range args {
		isFile, remedy := i == len(args)-1, "; for a cluster of that name, give NAMESPACE/"+arg
		if isFile {
			remedy = "; for a file of that name, give ./" + arg
		}
		switch word := strings.ToLower(arg); {
		case word == "restore":
			return errors.New("etcdpool does not restore: " + restoreAdvice + remedy)
		case word == "status":
			return errors.New(`to describe a snapshot, use "etcdutl snapshot status FILE"` + remedy)
		case isFile && !strings.ContainsAny(word, "./-") && resemblesVerb(word):
			return fmt.Errorf("%q looks like a command, and snapshot only saves%s", arg, remedy)
		}
	}
	return nil
}

// resemblesVerb applies the rule by which cobra suggests a command for a mistyped one.
func resemblesVerb(word string) bool {
	others := strings.Fields("check create delete get help info inspect list load ls prune recover show take verify")
	verbs := &cobra.Command{SuggestionsMinimumDistance: 2}
	for _, verb := range []string{"save", "restore", "status"} {
		verbs.AddCommand(&cobra.Command{Use: verb, SuggestFor: others, Run: func(*cobra.Command, []string) {}})
	}
	return word != "" && len(verbs.SuggestionsFor(word)) > 0
}
