//go:build unix

package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

func TestAnInterruptEndsAWaitForAPipe(t *testing.T) {
	t.Parallel()
	sh := onNode(t, testutil.NewTestEtcd(t, testutil.EtcdOptions{}), 0)
	fifo := filepath.Join(t.TempDir(), "fifo")
	testutil.NoError(t, syscall.Mkfifo(fifo, 0o600))
	for args, want := range map[string]exitCode{"snapshot --standalone -": exitError, "status --standalone --watch": exitHealthy, "status --cert " + fifo: exitError} {
		t.Run(args[:13], func(t *testing.T) {
			t.Parallel()
			ctx, interrupt := context.WithCancel(t.Context())
			stalled, output := io.Pipe()
			defer stalled.Close()
			code := make(chan exitCode, 1)
			go func() { code <- sh.call(ctx, args, output, io.Discard) }()
			if strings.HasSuffix(args, fifo) {
				defer testutil.Must(os.OpenFile(fifo, os.O_WRONLY, 0)).Close()
			} else {
				testutil.Must(stalled.Read(make([]byte, 1)))
			}
			interrupt()
			select {
			case got := <-code:
				if got != want {
					t.Errorf("%v, want %v", got, want)
				}
			case <-time.After(30 * time.Second):
				t.Error("the command goes on")
			}
		})
	}
}
