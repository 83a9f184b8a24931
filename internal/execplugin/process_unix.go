//go:build unix

package execplugin

import (
	"os/exec"
	"syscall"
)

// runWithChildren runs process in a group of its own. It kills the group if the
// process is cancelled, fails, or leaves a child that holds its output open.
func runWithChildren(process *exec.Cmd) error {
	killGroup := func() { _ = syscall.Kill(-process.Process.Pid, syscall.SIGKILL) } // It fails if the group is empty.
	process.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	process.Cancel = func() error {
		killGroup()
		return process.Process.Kill() // The process may have left its group.
	}
	if err := process.Start(); err != nil {
		return err
	}
	err := process.Wait()
	if err != nil {
		killGroup()
	}
	return err
}
