// Package printable makes text that came from a cluster into one line that
// cannot drive the terminal that shows it.
package printable

import (
	"strings"
	"unicode"
)

// Line is for output. Each white space character becomes a space, and any other
// that is not printable becomes U+FFFD.
func Line(text string) string {
	return replace(text, func(r rune) bool { return !unicode.IsPrint(r) }, unicode.ReplacementChar)
}

// Compact is for error messages. It trims white space and shortens each run of
// it to one space. Control characters and invalid UTF-8 become "?".
func Compact(text string) string {
	words := strings.Fields(strings.ToValidUTF8(text, "?"))
	return replace(strings.Join(words, " "), unicode.IsControl, '?')
}

const (
	// maxName is the longest that a node's name can be.
	maxName = 253
	// maxCause is how many bytes of an error's message Cause keeps. An error may quote a few texts from a remote
	// server, each already cut to a limit when it was read, and this is enough to hold them.
	maxCause = 4 << 10
)

// Name is Compact for a name of unlimited length, such as an etcd member's. It first cuts the name to maxName bytes.
func Name(name string) string { return Compact(name[:min(len(name), maxName)]) }

// Cause is Compact for an error that a library may have filled with a peer's text. It joins the error's lines with
// semicolons. It cuts the middle out of a long message, because the start says what failed and the end says why.
func Cause(err error) string {
	text := strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; ")
	if len(text) > maxCause {
		text = text[:maxCause/2] + " [...] " + text[len(text)-maxCause/2:]
	}
	return Compact(text)
}

// replace turns white space into spaces, and other unwanted characters into substitute.
func replace(text string, unwanted func(rune) bool, substitute rune) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case unwanted(r):
			return substitute
		default:
			return r
		}
	}, text)
}
