//go:build !unix

package execplugin

import "os/exec"

// runWithChildren has no process groups here: cancelling kills the process alone.
func runWithChildren(process *exec.Cmd) error { return process.Run() }
