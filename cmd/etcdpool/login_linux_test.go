package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// openTerminal returns the two ends of a new pseudo-terminal.
func openTerminal(t *testing.T) (keyboard, terminal *os.File) {
	t.Helper()
	keyboard = testutil.Must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))
	testutil.NoError(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number := testutil.Must(unix.IoctlGetUint32(int(keyboard.Fd()), unix.TIOCGPTN))
	terminal = testutil.Must(os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0))
	t.Cleanup(func() { _, _ = keyboard.Close(), terminal.Close() })
	return keyboard, terminal
}

func TestAPasswordIsAskedForOnATerminal(t *testing.T) {
	t.Parallel()
	endpoint := "http://" + startEtcd(t, nil, true)
	for name, tc := range map[string]struct {
		typed string // Nothing stands for an interrupt.
		code  exitCode
		says  string
	}{
		"the password": {password + "\n", exitHealthy, "the password from the terminal"},
		"none":         {"\n", exitError, "the password is empty"},
		"an interrupt": {"", exitError, "interrupted"},
	} {
		t.Run(name, func(t *testing.T) {
			keyboard, terminal := openTerminal(t)
			echoes := func() bool {
				return testutil.Must(unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)).Lflag&unix.ECHO != 0
			}
			sh := newShell(t)
			sh.machine.stdin = terminal
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			var stdout, stderr strings.Builder
			code := make(chan exitCode, 1)
			go func() { code <- sh.call(ctx, "status --user root --endpoints "+endpoint, &stdout, &stderr) }()

			testutil.EventuallyEqual(t, "the terminal's echo", echoes, false)
			if testutil.Must(keyboard.WriteString(tc.typed)) == 0 {
				interrupt()
			}
			if got := <-code; got != tc.code || !strings.HasPrefix(stderr.String(), "Password: \n") || !strings.Contains(stderr.String(), tc.says) {
				t.Errorf("got %v and %q, want %v and %q", got, &stderr, tc.code, tc.says)
			}
			if !echoes() {
				t.Error("the terminal's echo stays off")
			}
			if tc.typed == "" {
				endAbandonedRead(t, keyboard, terminal, echoes)
			}
		})
	}
}

// endAbandonedRead waits for the read that an interrupt has left behind, which in the real program ends with the process.
// That read's last act is to turn the echo on by the descriptor's number, so the number must not be reused until then.
func endAbandonedRead(t *testing.T, keyboard, terminal *os.File, echoes func() bool) {
	t.Helper()
	settings := testutil.Must(unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS))
	settings.Lflag &^= unix.ECHO
	testutil.NoError(t, unix.IoctlSetTermios(int(terminal.Fd()), unix.TCSETS, settings))
	testutil.Must(keyboard.WriteString("\n"))
	testutil.EventuallyEqual(t, "the terminal's echo", echoes, true)
}
