package printable_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

func TestTextBecomesOneHarmlessLine(t *testing.T) {
	for _, tc := range []struct{ name, text, line, compact string }{
		{"printable", "nœud-1 is up", "nœud-1 is up", "nœud-1 is up"},
		{"white space", " a\r\n\tb\n", " a   b ", "a b"},
		{"control characters", "\x1b[2J\u009b", "\ufffd[2J\ufffd", "?[2J?"},
		{"invalid UTF-8", "a\xff\xfeb", "a\ufffd\ufffdb", "a?b"},
		{"a format character", "a\u200db", "a\ufffdb", "a\u200db"},
	} {
		if got := printable.Line(tc.text); got != tc.line {
			t.Errorf("%s: Line = %q, want %q", tc.name, got, tc.line)
		}
		if got := printable.Compact(tc.text); got != tc.compact {
			t.Errorf("%s: Compact = %q, want %q", tc.name, got, tc.compact)
		}
	}
}
