//go:build !linux

package testutil

import "syscall"

// dieWithParent has no equivalent here: a crashed test leaves its child running.
func dieWithParent() *syscall.SysProcAttr { return nil }
