package podexec

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/client-go/util/exec"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

const (
	// maxStatus leaves room for a runtime that quotes the whole command.
	maxStatus = 2 * maxQuery
	// maxStatusParts keeps a status that trickles in from being parsed without end.
	maxStatusParts = 256
)

// arguments finds them in the URL that an API server quotes if it cannot reach the kubelet.
var arguments = regexp.MustCompile(`\?command=[^\s"]*`)

// statusReport gathers a command's status, which may come in parts.
type statusReport struct {
	text  []byte
	parts int
}

// add reports whether the status is whole or never will be, and what Run then returns.
func (r *statusReport) add(part []byte) (done bool, outcome error) {
	r.text, r.parts = append(r.text, part...), r.parts+1
	if len(r.text) <= maxStatus && r.parts <= maxStatusParts && !json.Valid(r.text) {
		return false, nil
	}
	var s metav1.Status
	if json.Unmarshal(r.text, &s) != nil || s.Status != metav1.StatusSuccess && s.Status != metav1.StatusFailure {
		return true, broken(fmt.Errorf("this is no status: %q", upgrade.Excerpt(r.text)))
	}
	if s.Status == metav1.StatusSuccess {
		return true, nil
	}
	s.Message = upgrade.Excerpt(arguments.ReplaceAll([]byte(s.Message), nil))
	failure := &apierrors.StatusError{ErrStatus: s}
	cause, _ := apierrors.StatusCause(failure, remotecommand.ExitCodeCauseType)
	if code, err := strconv.Atoi(cause.Message); err == nil && s.Reason == remotecommand.NonZeroExitCodeReason {
		return true, exec.CodeExitError{Code: code, Err: fmt.Errorf("the command exited with code %d", code)}
	}
	return true, failure
}
