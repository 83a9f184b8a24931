package execplugin

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/pkg/apis/clientauthentication"
	"k8s.io/client-go/pkg/apis/clientauthentication/install"
	v1 "k8s.io/client-go/pkg/apis/clientauthentication/v1"
	"k8s.io/client-go/pkg/apis/clientauthentication/v1beta1"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

// This file runs a plugin once, and reads its answer.

const (
	maxStdout = 1 << 20
	maxStderr = 4 << 10
	// outputWait is how long a plugin's children may hold its output open after the plugin has exited. It is shorter
	// than the time for which Pool.Forget waits, so that such children are gone before Forget gives up.
	outputWait = time.Second
)

var codecs = sync.OnceValue(func() serializer.CodecFactory {
	scheme := runtime.NewScheme()
	install.Install(scheme)
	return serializer.NewCodecFactory(scheme)
})

// command is how a plugin is run.
type command struct {
	path      string
	args, env []string
	version   schema.GroupVersion
}

// answer is what a plugin has printed: a token, a certificate and its key, or both.
type answer struct {
	token, cert, key string
	expires          time.Time // zero for never
}

func (a *answer) valid() bool {
	return a != nil && (a.expires.IsZero() || time.Now().Before(a.expires))
}

func newCommand(config *rest.Config) (command, error) {
	provider := config.ExecProvider
	c := command{path: filepath.Clean(provider.Command), args: provider.Args}
	switch provider.APIVersion {
	case v1.SchemeGroupVersion.String():
		c.version = v1.SchemeGroupVersion
	case v1beta1.SchemeGroupVersion.String():
		c.version = v1beta1.SchemeGroupVersion
	default:
		return c, fmt.Errorf("exec has the unknown apiVersion %.64q; set it to %s", provider.APIVersion, v1.SchemeGroupVersion)
	}

	var question clientauthentication.ExecCredential
	if provider.ProvideClusterInfo {
		cluster, err := rest.ConfigToExecCluster(config)
		if err != nil {
			return c, err
		}
		question.Spec.Cluster = cluster
	}
	info, err := runtime.Encode(codecs().LegacyCodec(c.version), &question)
	if err != nil {
		return c, errors.New("the exec extension cannot be given to the plugin; correct or remove it")
	}
	for _, variable := range provider.Env {
		c.env = append(c.env, variable.Name+"="+variable.Value)
	}
	c.env = append(c.env, "KUBERNETES_EXEC_INFO="+string(info))
	return c, nil
}

func (c command) String() string { return fmt.Sprintf("the exec plugin %q", c.path) }

// run returns when the process is gone, and kills it when ctx ends. What the
// plugin writes to its standard error goes to stderr, and never into the error.
func (c command) run(ctx context.Context, stderr io.Writer) (*answer, error) {
	ctx, kill := context.WithCancel(ctx)
	defer kill()
	stdout := &boundedBuffer{limit: maxStdout, onOverflow: kill}
	process := exec.CommandContext(ctx, c.path, c.args...) //nolint:gosec // Policy.AllowExec has let it through, or the config is trusted.
	process.Env = append(os.Environ(), c.env...)
	process.Stdout, process.Stderr, process.WaitDelay = stdout, stderr, outputWait
	err := runWithChildren(process)
	switch {
	case stdout.overflowed:
		return nil, fmt.Errorf("%s printed more than %d bytes", c, maxStdout)
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return nil, fmt.Errorf("%s failed: %w", c, err)
	}
	a, err := c.parse(stdout.kept.Bytes())
	if err != nil {
		return nil, fmt.Errorf("%s printed %w", c, err)
	}
	return a, nil
}

// parse reads the plugin's answer from its output. It drops the parsers' own errors, because they quote their input,
// which may hold credentials.
func (c command) parse(stdout []byte) (*answer, error) {
	var credential clientauthentication.ExecCredential
	_, kind, err := codecs().UniversalDecoder(c.version).Decode(stdout, nil, &credential)
	if err != nil || kind.GroupVersion() != c.version {
		return nil, fmt.Errorf("no ExecCredential of the kubeconfig's apiVersion, %s", c.version)
	}
	status := credential.Status
	if status == nil || status.Token+status.ClientCertificateData+status.ClientKeyData == "" {
		return nil, errors.New("neither a token nor a client certificate")
	}
	a := &answer{token: status.Token, cert: status.ClientCertificateData, key: status.ClientKeyData}
	if !httpguts.ValidHeaderFieldValue(a.token) {
		return nil, errors.New("a token with a line break or a control character")
	}
	if a.cert+a.key != "" {
		if _, err := tls.X509KeyPair([]byte(a.cert), []byte(a.key)); err != nil {
			return nil, errors.New("a client certificate and key that are not a pair in PEM")
		}
	}
	if status.ExpirationTimestamp != nil {
		a.expires = status.ExpirationTimestamp.Time
	}
	return a, nil
}

// relay copies said, which is the plugin's standard error, to w. It replaces control characters, so that the plugin
// cannot send escape sequences to a terminal.
func (c command) relay(w io.Writer, said string) {
	for line := range strings.Lines(said) {
		_, _ = fmt.Fprintf(w, "%s: %s\n", c, strings.TrimSpace(printable.Line(line)))
	}
}

// boundedBuffer keeps the first limit bytes, and drops the rest.
type boundedBuffer struct {
	limit      int
	onOverflow func() // may be nil
	kept       bytes.Buffer
	overflowed bool
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	room := min(len(p), b.limit-b.kept.Len())
	b.kept.Write(p[:room])
	if room < len(p) {
		b.overflowed = true
		if b.onOverflow != nil {
			b.onOverflow()
		}
	}
	return len(p), nil
}
