package stream

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"regexp"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/client-go/util/exec"
)

// Command is what to run, and where. Any of the streams may be nil.
type Command struct {
	Pod            types.NamespacedName
	Container      string
	Args           []string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// AllowFalseSuccess lets a command with Stdin run over WebSocket. There, the API server reports success if its own
	// stream to the kubelet is cut, even though the command may have failed.
	AllowFalseSuccess bool
}

// maxQuery bounds a command's URL query. It is half of what an API server accepts for a request's URL and headers.
const maxQuery = 512 << 10

// Check returns what is wrong with a command, if anything.
func (c Command) Check() error {
	if len(c.Args) == 0 || c.Args[0] == "" {
		return errors.New("there is no command")
	}
	size := 0
	for _, arg := range c.Args {
		size += len(arg)
	}
	if size > maxQuery || len(c.query()) > maxQuery {
		return fmt.Errorf("the command is longer than %d KiB in a URL: pass data through Stdin", maxQuery>>10)
	}
	return checkPod(c.Pod)
}

// query returns the URL query for the command. It asks for stdout and stderr even if the caller wants neither. Over
// SPDY a command starts when its last stream is requested, so the session delays the start by requesting those two
// streams only when it is run.
func (c Command) query() string {
	query := url.Values{"command": c.Args, "stdout": {"true"}, "stderr": {"true"}}
	if c.Container != "" {
		query.Set("container", c.Container)
	}
	if c.Stdin != nil {
		query.Set("stdin", "true")
	}
	return query.Encode()
}

// target describes the command for requests and errors. It leaves the arguments out, since they may hold a secret.
func (c Command) target() target {
	return target{pod: c.Pod, subresource: "exec", what: "exec in " + c.Pod.String()}
}

const (
	// maxStatus bounds the size of a command's status. It leaves room for a container runtime that quotes the whole
	// command.
	maxStatus = 2 * maxQuery
	// maxStatusParts bounds the number of parts in a status. The whole text is parsed again after each part, so a
	// status that came in countless tiny parts would otherwise waste CPU.
	maxStatusParts = 256
)

// arguments matches the command's arguments in a URL. An API server that cannot reach the kubelet quotes that URL in
// its status. The arguments are removed from the message, since they may hold a secret.
var arguments = regexp.MustCompile(`\?command=[^\s"]*`)

// statusReport gathers a command's status, which may come in parts.
type statusReport struct {
	text  []byte
	parts int
}

// add appends a part of the status. done is true if the status is now complete or never will be, and outcome is then
// what [Session.Run] returns.
func (r *statusReport) add(part []byte) (done bool, outcome error) {
	r.text, r.parts = append(r.text, part...), r.parts+1
	if len(r.text) <= maxStatus && r.parts <= maxStatusParts && !json.Valid(r.text) {
		return false, nil
	}
	var s metav1.Status
	if json.Unmarshal(r.text, &s) != nil || s.Status != metav1.StatusSuccess && s.Status != metav1.StatusFailure {
		return true, broken(fmt.Errorf("this is no status: %q", excerpt(r.text)))
	}
	if s.Status == metav1.StatusSuccess {
		return true, nil
	}
	s.Message = excerpt(arguments.ReplaceAll([]byte(s.Message), nil))
	failure := &apierrors.StatusError{ErrStatus: s}
	cause, _ := apierrors.StatusCause(failure, remotecommand.ExitCodeCauseType)
	if code, err := strconv.Atoi(cause.Message); err == nil && s.Reason == remotecommand.NonZeroExitCodeReason {
		return true, exec.CodeExitError{Code: code, Err: fmt.Errorf("the command exited with code %d", code)}
	}
	return true, failure
}
