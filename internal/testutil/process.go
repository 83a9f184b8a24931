package testutil

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
)

func findAPIServer() (string, error) {
	const name = "kube-apiserver"
	if dir := os.Getenv("KUBEBUILDER_ASSETS"); dir != "" {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	return "", errors.New("kube-apiserver is in neither KUBEBUILDER_ASSETS nor PATH: " +
		"install it with setup-envtest or conda-forge's kubernetes-server and set KUBEBUILDER_ASSETS to its folder")
}

// A Child is a process that does not outlive this program.
type Child struct {
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
}

// StartChild runs a program, with its output in a file. prepare, which may be nil,
// runs first on the thread that starts it. That thread serves nothing else.
func StartChild(binary string, args []string, logPath string, prepare func() error) (*Child, error) {
	log, err := os.Create(logPath)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	p := &Child{cmd: exec.Command(binary, args...), logPath: logPath, exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.SysProcAttr = log, log, dieWithParent()
	started := make(chan error)
	go func() {
		defer close(p.exited)
		// The child's life is tied to this thread, so no one else may end it.
		runtime.LockOSThread()
		var err error
		if prepare == nil {
			defer runtime.UnlockOSThread()
		} else {
			err = prepare()
		}
		if err == nil {
			err = p.cmd.Start()
		}
		started <- err
		if err == nil {
			_ = p.cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("run %s: %w", binary, err)
	}
	return p, nil
}

// Exited returns a channel that is closed when the process has gone.
func (p *Child) Exited() <-chan struct{} { return p.exited }

// Signal does nothing if the process has gone.
func (p *Child) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Kill returns when the process has gone.
func (p *Child) Kill() {
	p.Signal(os.Kill)
	<-p.exited
}

// LogTail returns the end of the process's output.
func (p *Child) LogTail() []byte {
	log, _ := os.ReadFile(p.logPath)
	return log[max(0, len(log)-3000):]
}
