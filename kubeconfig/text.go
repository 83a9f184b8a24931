package kubeconfig

import (
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var lineCleaner = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "")

// decodeText returns data as UTF-8 with LF line ends, or "" if it is blank.
// Byte order marks go wherever they are, since joining files moves them inside.
func decodeText(data []byte) string {
	// UTF-16 without a byte order mark shows in the zero byte of its first character.
	unmarked := unicode.UTF8
	switch {
	case len(data) < 2:
	case data[0] != 0 && data[1] == 0:
		unmarked = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case data[0] == 0 && data[1] != 0:
		unmarked = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	// These decoders do not fail: they put U+FFFD for what is malformed. The second
	// is needed because BOMOverride does not check what follows a UTF-8 mark.
	decoded, _, _ := transform.Bytes(transform.Chain(unicode.BOMOverride(unmarked.NewDecoder()), unicode.UTF8.NewDecoder()), data)
	text := lineCleaner.Replace(string(decoded))
	trimmed := strings.TrimRight(text, " \t\n\x00\x1a")
	switch {
	case trimmed == "":
		return ""
	case strings.ContainsAny(text[len(trimmed):], "\t\x00\x1a"):
		return trimmed + "\n"
	default:
		// Final spaces and line ends may belong to a YAML block scalar.
		return text
	}
}
