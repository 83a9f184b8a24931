// Package podexec runs a command in a pod, at most once.
//
// Over SPDY a runtime starts the command only when the last of its streams has
// been asked for, so all that comes before may be tried again and on several
// sockets. Over WebSocket the request itself starts it. So [Prepare] asks for SPDY,
// and WebSocket is the one try that [Session.Run] makes if that was turned down.
package podexec

import (
	"errors"
	"fmt"
	"io"
	"net/url"

	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/internal/upgrade"
)

// Command is what to run, and where. Any of the streams may be nil.
type Command struct {
	Pod            types.NamespacedName
	Container      string
	Args           []string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// AllowFalseSuccess lets a command with Stdin run over WebSocket.
	AllowFalseSuccess bool
}

// maxQuery is half of what an API server takes for a request's URL and headers.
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
	return upgrade.CheckPod(c.Pod)
}

// query always asks for both outputs, so that there is a last stream to ask for.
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

// target leaves the arguments out of messages, since they may hold a secret.
func (c Command) target() upgrade.Target {
	return upgrade.Target{Pod: c.Pod, Subresource: "exec", What: "exec in " + c.Pod.String()}
}
