package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// This file finds the user and the password of standalone mode. No message quotes the user either, because a user that
// was not split at its colon holds the password.

// login is a user and a password for etcd. The zero value is no login. If only the password is zero, it must be asked for.
type login struct{ user, password kubeconfig.Item }

func (l login) given() bool { return l.user.Data != nil }

// flagOrVariable returns a flag's value, or else that of its ETCDCTL_* variable, or else the zero item.
func (m machine) flagOrVariable(flag, value string) kubeconfig.Item {
	origin := "--" + flag
	if value == "" {
		origin = "ETCDCTL_" + strings.ToUpper(flag)
		value = m.getenv(origin)
		if flag != "password" && !strings.Contains(value, ":") { // A password may have quotes of its own.
			value = unquote(value)
		}
	}
	if value == "" {
		return kubeconfig.Item{}
	}
	return kubeconfig.Item{Data: []byte(value), Origin: origin}
}

// resolveLogin takes the values of --user and --password. As etcdctl does, it splits the user at its first colon only
// if no password is given apart.
func resolveLogin(m machine, user, password string) (login, error) {
	l := login{m.flagOrVariable("user", user), m.flagOrVariable("password", password)}
	switch {
	case !l.given() && password != "":
		return login{}, errors.New("--password has no user to go with: pass --user")
	case !l.given():
		return login{}, nil
	case l.password.Data != nil:
		return l, nil
	}
	name, rest, split := strings.Cut(string(l.user.Data), ":")
	switch {
	case !split:
		return l, nil
	case name == "" || rest == "":
		return login{}, fmt.Errorf("%s has nothing on one side of its colon: give NAME:PASSWORD, or NAME alone", l.user.Origin)
	}
	l.user.Data, l.password = []byte(name), kubeconfig.Item{Data: []byte(rest), Origin: l.user.Origin}
	return l, nil
}

// complete asks on the terminal for the password, if there is a user and none was given.
func (l login) complete(ctx context.Context, stdin *os.File, stderr io.Writer) (login, error) {
	if !l.given() || l.password.Data != nil {
		return l, nil
	}
	fd := int(stdin.Fd())
	before, err := term.GetState(fd)
	if err != nil {
		return l, fmt.Errorf("%s has no password, and standard input is no terminal to ask on: set ETCDCTL_PASSWORD, or pass --password", l.user.Origin)
	}
	// After an interrupt ReadPassword is still waiting, and would leave the terminal's echo off.
	defer func() { _ = term.Restore(fd, before) }()
	_, _ = io.WriteString(stderr, "Password: ") // Standard output may be taken by JSON or a snapshot.
	typed, err := untilInterrupted(ctx, func() ([]byte, error) { return term.ReadPassword(fd) })
	_, _ = io.WriteString(stderr, "\n")
	switch {
	case err != nil:
		return l, fmt.Errorf("reading the password: %w", err)
	case len(typed) == 0:
		return l, errors.New("the password is empty")
	}
	l.password = kubeconfig.Item{Data: typed, Origin: "the terminal"}
	return l, nil
}
