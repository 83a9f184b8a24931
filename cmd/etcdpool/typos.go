package main

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// This file words the errors for a mistyped command line. pflag and cobra quote what they could not place, which may be a
// password.

var (
	// loginFlag matches the start of an argument that is meant as --user or --password.
	loginFlag = regexp.MustCompile(`(?i)^-+(user|passw)`)
	// anyFlag matches a value that is meant as a flag.
	anyFlag = regexp.MustCompile(`^(--|-[A-Za-z]$)`)
	// flagName matches the part of an unknown flag that is not a value which has lost its "=".
	flagName = regexp.MustCompile(`^(?i:password|username|user|[a-z-]*)`)
)

// hideValues rewords an error of pflag's so that it quotes nothing that may be a password.
func hideValues(_ *cobra.Command, err error) error {
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		name := unknown.GetSpecifiedName()
		if advice := etcdctlFlags[name]; advice != "" {
			return fmt.Errorf("unknown flag: %s; %s", dashed(name), advice)
		}
		if unknown.GetSpecifiedShortnames() != "" {
			return fmt.Errorf("unknown shorthand flag: -%.1s; a long flag takes two dashes", name)
		}
		if known := flagName.FindString(name); known != name {
			return fmt.Errorf("unknown flag: --%s...", known) //nolint:revive,staticcheck // The dots stand for the rest.
		}
	}
	if required, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		return lacksValue(required.GetFlag())
	}
	if _, ok := errors.AsType[*pflag.InvalidSyntaxError](err); ok {
		return errors.New("bad flag syntax: a flag begins with one or two dashes, and then its name")
	}
	if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		switch value := invalid.GetValue(); {
		case isFlag(value):
			return lacksValue(invalid.GetFlag())
		case invalid.GetFlag().Name == "watch" && isEtcdctlFormat(value):
			return errWatchFormat
		}
	}
	return err
}

func dashed(name string) string { return "--"[:min(2, len(name))] + name }

func isFlag(value string) bool { return loginFlag.MatchString(value) || anyFlag.MatchString(value) }

func lacksValue(flag *pflag.Flag) error {
	if advice := etcdctlFlags[flag.Name]; advice != "" {
		return fmt.Errorf("--%s has no value: %s", flag.Name, advice)
	}
	return fmt.Errorf("--%s has no value", flag.Name)
}

// refuseMissingValues fails if a flag is empty, or has taken the next flag for its value. Both happen after an unset
// variable in a script. Later messages would quote that value, which may be "--password=...".
func refuseMissingValues(command *cobra.Command, _ []string) (err error) {
	command.Flags().Visit(func(flag *pflag.Flag) {
		if flag.Name != "password" && slices.ContainsFunc(valuesOf(flag), isFlag) {
			err = lacksValue(flag)
		}
	})
	return cmp.Or(err, refuseEmpty(command.Flags()))
}

// hideStrayWord rewords cobra's error for an unknown command, if that word may be a password that has lost its flag.
func hideStrayWord(err error, args []string) error {
	if strings.HasPrefix(err.Error(), "unknown command ") && slices.ContainsFunc(args, loginFlag.MatchString) {
		return errors.New("unknown command, which is not quoted since it may be a password: see --help")
	}
	return err
}
