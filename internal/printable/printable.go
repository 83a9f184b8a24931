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
