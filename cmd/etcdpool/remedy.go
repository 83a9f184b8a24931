package main

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// action is one thing for the user to do. Its commands are for bash or zsh.
type action struct {
	Text     string   `json:"text"`
	Commands []string `json:"commands,omitempty"`
}

// remedy is a list of actions, to be taken in order.
type remedy []action

// advise returns a remedy of one action. It drops the empty commands, which stand for those that are not known.
func advise(text string, commands ...string) remedy {
	return remedy{{printable.Line(text), slices.DeleteFunc(slices.Clone(commands), func(command string) bool { return command == "" })}}
}

func (r remedy) then(text string, commands ...string) remedy {
	return slices.Concat(r, advise(text, commands...))
}

func (r remedy) text() string {
	var texts []string
	for _, a := range r {
		texts = append(texts, a.Text)
	}
	return strings.Join(texts, " ")
}

func (r remedy) print(out *bytes.Buffer, label string) {
	for _, a := range r {
		out.WriteString(label + a.Text + "\n")
		for _, command := range a.Commands {
			out.WriteString("    " + strings.ReplaceAll(command, "\n", "\n    ") + "\n")
		}
		label = "  "
	}
}

// sh makes a command from a format in which each %s stands for one value, which it quotes. The format itself must be a
// constant.
func sh(format string, values ...string) string {
	parts := strings.Split(format, "%s")
	for i, value := range values {
		parts[i] += quote(value)
	}
	return strings.Join(parts, "")
}

// words quotes each value, and puts a space before it.
func words(values ...string) (text string) {
	for _, value := range values {
		text += " " + quote(value)
	}
	return text
}

// chain joins commands so that each runs only if those before it have succeeded.
func chain(commands ...string) string { return strings.Join(commands, " &&\n") }

var plainWord = regexp.MustCompile(`^[\w@%+:,./-][\w@%+=:,./-]*$`)

// quote returns printable text that a shell reads as exactly this one word.
func quote(word string) string {
	switch {
	case plainWord.MatchString(word):
		return word
	case !strings.ContainsFunc(word, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }):
		return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	var escaped strings.Builder
	for _, b := range []byte(word) {
		fmt.Fprintf(&escaped, `\x%02x`, b)
	}
	return "$'" + escaped.String() + "'"
}
