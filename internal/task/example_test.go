package task_test

import (
	"context"
	"fmt"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/task"
)

func ExampleLoop() {
	ctx, cancel := context.WithCancel(context.Background())
	loop := task.NewLoop(ctx, func(context.Context) time.Duration {
		fmt.Println("probe")
		return time.Hour
	})

	<-loop.Within(0)
	<-loop.Within(0) // Brings the next probe forward.
	cancel()
	loop.Wait()
	// Output:
	// probe
	// probe
}
