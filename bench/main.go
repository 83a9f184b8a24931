// Command bench measures the pool on loopback, and prints a Markdown table.
//
//	bench compare   Cluster API, the pool and the limit, in turn
//	bench fleet     the pool with thousands of stand-in clusters, and with many silent ones
//
// Each takes -h. The servers run in child processes, so CPU, memory and
// goroutines are the client's alone. A missed target is printed and is no
// error; a pass that gives a wrong answer is one.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
)

func main() {
	ctrl.SetLogger(logr.Discard())
	klog.SetLogger(logr.Discard())
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if len(args) > 0 {
		switch args[0] {
		case "compare":
			return compare(ctx, args[1:])
		case "fleet":
			return fleets(ctx, args[1:])
		case serveCommand:
			return serve(ctx, args[1:])
		case standInCommand:
			return serveStandIns()
		}
	}
	return errors.New("usage: bench compare|fleet [flags]")
}

var began = time.Now()

// progress writes to stderr, which leaves stdout to the table.
func progress(what string) {
	fmt.Fprintf(os.Stderr, "%4.0fs %s\n", time.Since(began).Seconds(), what)
}
