//go:build real

package realworld

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"testing"
	"text/template"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// located returns what hack/test-real.sh has put into the environment.
func located(t *testing.T, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		t.Fatalf("%s is not set: run these tests with make test-real", variable)
	}
	return value
}

// A program is a process that can be killed and started again, and that ends with the test.
type program struct {
	command []string
	ready   func() error
	log     string
	child   *testutil.Child
}

// run starts a program, and waits until ready returns nil.
func run(t *testing.T, ready func() error, command ...string) *program {
	t.Helper()
	p := &program{command: command, ready: ready, log: filepath.Join(t.TempDir(), "output.log")}
	t.Cleanup(func() {
		if p.child == nil {
			return
		}
		p.kill()
		if t.Failed() {
			t.Logf("the output of %v ends:\n%s", command, p.child.LogTail())
		}
	})
	p.start(t)
	return p
}

func (p *program) start(t *testing.T) {
	t.Helper()
	child, err := testutil.StartChild(p.command[0], p.command[1:], p.log, nil)
	testutil.NoError(t, err)
	p.child = child
	testutil.Eventually(t, p.command[0]+" is ready", func() error {
		select {
		case <-child.Exited():
			t.Fatalf("%v has exited:\n%s", p.command, child.LogTail())
		default:
		}
		return p.ready()
	})
}

func (p *program) kill() { p.child.Kill() }

// listens returns a check that an address accepts connections.
func listens(network, addr string) func() error {
	return func() error {
		conn, err := net.Dial(network, addr)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}

func port(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return port
}

// settings fill in the configuration files in testdata.
type settings struct {
	// Dir is a folder for the program's own files, and Debian holds the unpacked packages.
	Dir, Debian     string
	Listen, Backend string
	// Cert, Key and BackendCA are PEM files.
	Cert, Key, BackendCA string
	nginxOptions
}

// nginxOptions are departures from the reverse proxy that nginx documents.
type nginxOptions struct {
	HTTP2, Unbuffered, NoUpgrades bool
	SecondBackend                 string
}

// render fills in a file from testdata, and returns the path of the result.
func (s settings) render(t *testing.T, name string) string {
	t.Helper()
	files, err := template.New("").Funcs(template.FuncMap{"port": port}).ParseGlob("testdata/*.*")
	testutil.NoError(t, err)
	var text bytes.Buffer
	testutil.NoError(t, files.ExecuteTemplate(&text, name, s))
	return write(t, s.Dir, name, text.Bytes())
}

func write(t *testing.T, dir, name string, data []byte) (path string) {
	t.Helper()
	path = filepath.Join(dir, name)
	testutil.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}
