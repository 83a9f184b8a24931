package tunnel

import (
	"errors"
	"strings"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// ErrRefused matches a far end's report that nothing listens on the pod's port.
var ErrRefused = errors.New("nothing listens on the pod's port")

// farEndError is what the container runtime sent on the error channel.
type farEndError string

func newFarEndError(text []byte) farEndError { return farEndError(upgrade.Excerpt(text)) }

// FromTheFarEnd implements [upgrade.FarEndError].
func (farEndError) FromTheFarEnd() {}

func (e farEndError) Error() string { return string(e) }

func (e farEndError) Is(target error) bool {
	text := strings.ToLower(string(e))
	return target == ErrRefused &&
		(strings.Contains(text, "connection refused") || strings.Contains(text, "actively refused")) // The second is Windows.
}
