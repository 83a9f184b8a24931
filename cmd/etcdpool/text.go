package main

import (
	"fmt"
	"strings"
	"unicode"
)

// printable makes one line of text that came from a cluster, with nothing in it
// that a terminal would act on.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case unicode.IsPrint(r):
			return r
		default:
			return unicode.ReplacementChar
		}
	}, text)
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return printable(err.Error())
}

func size(bytes int64) string {
	if bytes < 1<<20 {
		return fmt.Sprintf("%d KiB", bytes>>10)
	}
	return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
}
