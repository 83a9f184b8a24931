//go:build !unix

package execplugin

import "os/exec"

// runWithChildren runs process. This platform has no Unix process groups, so cancelling kills only the process, and not
// its children.
func runWithChildren(process *exec.Cmd) error { return process.Run() }
