package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/rpc"
	"os"
	"os/exec"
)

// pipes joins two pipes into one connection.
type pipes struct {
	io.ReadCloser
	io.WriteCloser
}

func (p pipes) Close() error { return errors.Join(p.WriteCloser.Close(), p.ReadCloser.Close()) }

// child is this program in another process, controlled by net/rpc over two pipes.
type child struct {
	process *exec.Cmd
	control *rpc.Client
}

func startChild(ctx context.Context, args ...string) (*child, error) {
	self, err1 := os.Executable()
	callsIn, callsOut, err2 := os.Pipe()
	repliesIn, repliesOut, err3 := os.Pipe()
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	// The child is not killed: it cleans up when its pipes close.
	process := exec.CommandContext(context.WithoutCancel(ctx), self, args...) //nolint:gosec // This very program.
	process.Stderr, process.ExtraFiles = os.Stderr, []*os.File{callsIn, repliesOut}
	if err := errors.Join(process.Start(), callsIn.Close(), repliesOut.Close()); err != nil {
		return nil, fmt.Errorf("starting the servers' process: %w", err)
	}
	return &child{process: process, control: rpc.NewClient(pipes{repliesIn, callsOut})}, nil
}

func (c *child) close() {
	_ = c.control.Close()
	if err := c.process.Wait(); err != nil {
		fmt.Fprintln(os.Stderr, "bench: the servers' process:", err)
	}
}

// serveParent serves a receiver's methods until the parent closes its pipes or dies.
func serveParent[T Servers | StandIns](receiver *T) error {
	server := rpc.NewServer()
	if err := server.Register(receiver); err != nil {
		return err
	}
	server.ServeConn(pipes{os.NewFile(3, "calls"), os.NewFile(4, "replies")})
	return nil
}
