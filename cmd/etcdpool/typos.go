package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// This file keeps a password out of the errors for a mistyped command line, in which pflag and cobra quote what they
// could not place.

var (
	// loginFlag matches the start of an argument that is meant as --user or --password.
	loginFlag = regexp.MustCompile(`(?i)^-+(user|passw)`)
	// flagName matches the part of an unknown flag that is not a value which has lost its "=".
	flagName = regexp.MustCompile(`^(?i:password|username|user|[a-z-]*)`)
)

// hideValues rewords an error of pflag's so that it quotes nothing that may be a password.
func hideValues(_ *cobra.Command, err error) error {
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		name := unknown.GetSpecifiedName()
		if unknown.GetSpecifiedShortnames() != "" {
			return fmt.Errorf("unknown shorthand flag: -%.1s; a long flag takes two dashes", name)
		}
		if known := flagName.FindString(name); known != name {
			return fmt.Errorf("unknown flag: --%s...", known) //nolint:revive,staticcheck // The dots stand for the rest.
		}
	}
	if _, ok := errors.AsType[*pflag.InvalidSyntaxError](err); ok {
		return errors.New("bad flag syntax: a flag begins with one or two dashes, and then its name")
	}
	if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		switch value := invalid.GetValue(); {
		case loginFlag.MatchString(value):
			return lacksValue(invalid.GetFlag())
		case strings.Contains(value, "@"): // A URL may hold a password.
			return fmt.Errorf("invalid argument for --%s", invalid.GetFlag().Name)
		}
	}
	return err
}

func lacksValue(flag *pflag.Flag) error {
	return fmt.Errorf("--%s has no value, and would take the next flag for one", flag.Name)
}

// refuseSwallowedLogin fails if a flag has taken "--password=..." or "--user=..." for its value, as happens after an
// unset variable in a script. Later messages would quote that value.
func refuseSwallowedLogin(command *cobra.Command, _ []string) (err error) {
	command.Flags().Visit(func(flag *pflag.Flag) {
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		if flag.Name != "password" && slices.ContainsFunc(values, loginFlag.MatchString) {
			err = lacksValue(flag)
		}
	})
	return err
}

// hideStrayWord rewords cobra's error for an unknown command, if that word may be a password that has lost its flag.
func hideStrayWord(err error, args []string) error {
	if strings.HasPrefix(err.Error(), "unknown command ") && slices.ContainsFunc(args, loginFlag.MatchString) {
		return errors.New("unknown command, which is not quoted since it may be a password: see --help")
	}
	return err
}
