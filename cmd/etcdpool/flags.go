package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// This file refuses the flags that are wrong, contradict each other, or could have no effect.

// firstGiven returns the name of a flag in a set that is on the command line, or "".
func firstGiven(flags *pflag.FlagSet) (name string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && (flag.Name != "standalone" || flag.Value.String() == "true") {
			name = cmp.Or(name, "--"+flag.Name)
		}
	})
	return name
}

// valuesOf returns a list flag's items, or any other flag's one value.
func valuesOf(flag *pflag.Flag) []string {
	switch value := flag.Value.(type) {
	case listFlag:
		return *value.list
	case pflag.SliceValue:
		return value.GetSlice()
	default:
		return []string{value.String()}
	}
}

// refuseEmpty fails if a flag was given no text: an unset variable in a script must not make the command choose another etcd.
func refuseEmpty(flags *pflag.FlagSet) (err error) {
	flags.Visit(func(flag *pflag.Flag) {
		if strings.TrimSpace(strings.Join(valuesOf(flag), "")) == "" {
			err = fmt.Errorf("--%s is empty", flag.Name)
		}
	})
	return err
}

// singleFlag is a string flag that refuses a second value, where people would expect both to count.
type singleFlag struct{ value *string }

func (s singleFlag) Set(text string) error {
	if *s.value != "" && *s.value != text {
		return errors.New("it takes one file: put every entry in that")
	}
	*s.value = text
	return nil
}

func (s singleFlag) String() string { return *s.value }
func (singleFlag) Type() string     { return "string" }

// keywordFlag is a string flag whose value is one of a few words, in any case.
type keywordFlag struct{ value *string }

func (k keywordFlag) Set(text string) error {
	*k.value = strings.ToLower(unquote(text))
	return nil
}

func (k keywordFlag) String() string { return *k.value }
func (keywordFlag) Type() string     { return "string" }

func (t *target) checkFlags() error {
	switch standalone, managed := firstGiven(t.standaloneOnly), firstGiven(t.managementOnly); {
	case standalone != "" && managed == "--kubeconfig":
		return fmt.Errorf("--kubeconfig is the management cluster's, and %s works without one: pass the cluster's own as --cluster-kubeconfig", standalone)
	case standalone != "" && managed != "":
		return fmt.Errorf("%s needs a management cluster, and %s works without one: leave one of them out", managed, standalone)
	case distributions[t.distribution] == nil:
		return fmt.Errorf("unknown --distribution %q: it is kubeadm, rke2 or k3s", t.distribution)
	case t.dialTimeout <= 0:
		return fmt.Errorf("--dial-timeout is %v: it must be positive", t.dialTimeout)
	}
	if err := (rule{Selector: t.selector}).validate(); err != nil {
		return fmt.Errorf("--etcd-selector: %w", err)
	}
	if err := (rule{Endpoints: t.etcdEndpoints}).validate(); err != nil {
		return fmt.Errorf("--etcd-endpoints: %w", err)
	}
	for _, pattern := range t.noEtcd {
		if err := checkPattern(pattern); err != nil {
			return fmt.Errorf("--no-etcd: %w", err)
		}
	}
	return t.refuseIdleFlags()
}

func (t *target) refuseIdleFlags() error {
	given := t.flags.Changed
	noKubeconfig := t.isStandalone() && !given("cluster-kubeconfig")
	for _, idle := range []struct {
		flag string
		when bool
		why  string
	}{
		{"cache-dir", true, "since nothing is cached"},
		{"allow-exec", noKubeconfig, "without --cluster-kubeconfig"},
		{"etcd-selector", noKubeconfig, "without --cluster-kubeconfig"},
		{"etcd-selector", given("endpoints") || given("etcd-endpoints"), "when etcd's addresses are given"},
		{"no-etcd", given("etcd-endpoints"), "with --etcd-endpoints"},
		{"pki-dir", given("cacert") && given("cert"), "with both --cacert and --cert"},
	} {
		if idle.when && given(idle.flag) {
			return fmt.Errorf("--%s has no effect %s: leave it out", idle.flag, idle.why)
		}
	}
	return nil
}
