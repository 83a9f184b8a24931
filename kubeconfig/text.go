package kubeconfig

import (
	"bytes"
	"encoding/base64"
	"strings"

	"golang.org/x/text/encoding/unicode"
)

var lineCleaner = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "")

// decodeText returns data as UTF-8 with LF line ends, or "" if it is blank.
// Byte order marks go wherever they are, since joining files moves them inside.
func decodeText(data []byte) string {
	enc := unicode.UTF8
	switch {
	case len(data) < 2:
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}), data[0] != 0 && data[1] == 0:
		enc = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}), data[0] == 0 && data[1] != 0:
		enc = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	// These decoders do not fail: they put U+FFFD for what is malformed.
	decoded, _ := enc.NewDecoder().Bytes(data)
	text := strings.TrimRight(lineCleaner.Replace(string(decoded)), " \t\n\x00\x1a")
	if text == "" {
		return ""
	}
	return text + "\n"
}

// base64Of reports whether text is the base64 of something that has marker in it.
func base64Of(text, marker string) bool {
	decoded, err := base64.StdEncoding.DecodeString(strings.Join(strings.Fields(text), ""))
	return err == nil && strings.Contains(decodeText(decoded), marker)
}
