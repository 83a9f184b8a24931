// Demo takes a cluster through outages while a controller looks after it, and
// prints how long each took to be noticed. It exits non-zero if a step does not
// happen.
//
// It runs a real kube-apiserver, three etcd members and a controller-runtime
// manager, all on loopback. Run it with "make demo". The code that an operator
// would have is in reconciler.go.
package main

import (
	"context"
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
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "\nFAILED:", err)
		os.Exit(1)
	}
}

func run() error {
	klog.SetLogger(logr.Discard())
	ctrl.SetLogger(logr.Discard())
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer cancel()

	fmt.Print("Starting kube-apiserver, 3 etcd members and a manager on loopback... ")
	began := time.Now()
	d := &demo{}
	defer d.close()
	if err := d.start(ctx); err != nil {
		return fmt.Errorf("starting: %w", err)
	}
	fmt.Printf("%.1f s\n", time.Since(began).Seconds())
	fmt.Printf("The reconciler inspects etcd every %v. Times count from each step's start.\n", interval)

	for i, step := range steps {
		fmt.Printf("\n%d. %s\n", i+1, step.title)
		d.began = time.Now()
		if err := step.run(d, ctx); err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
	}
	return nil
}
