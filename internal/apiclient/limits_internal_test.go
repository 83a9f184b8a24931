package apiclient

import (
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

func TestEventsAreToldApartHoweverTheyArrive(t *testing.T) {
	for name, tc := range map[string]struct {
		framing func() framing
		events  []string
	}{
		"JSON":     {func() framing { return &jsonFraming{} }, []string{`{"a":{"b":[1,{}]}}`, "\n" + `{"}":"\"}\\"}`, "{\n}"}},
		"protobuf": {func() framing { return &lengthFraming{} }, []string{"\x00\x00\x00\x02ab", "\x00\x00\x00\x00", "\x00\x00\x01\x00" + strings.Repeat("x", 256)}},
	} {
		for _, arrival := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			all, got := strings.Join(tc.events, ""), []string{""}
			stream := &eventStream{ReadCloser: io.NopCloser(arrival(strings.NewReader(all))), framing: tc.framing(), passed: func(piece []byte, whole bool) {
				if got[len(got)-1] += string(piece); whole {
					got = append(got, "")
				}
			}}
			if read, err := io.ReadAll(stream); err != nil || string(read) != all || !slices.Equal(got[:len(got)-1], tc.events) {
				t.Errorf("%s: got %q and %v", name, got, err)
			}
		}
	}
}
