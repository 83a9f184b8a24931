package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// say writes one line to standard error, whose failure could be reported nowhere.
func say(stderr io.Writer, text string) { _, _ = fmt.Fprintln(stderr, printable.Line(text)) }

// causeText is for where the cluster has been named already. It also leaves out
// the pool's breaker, which says nothing of the cluster.
func causeText(err error) string {
	if err == nil {
		return ""
	}
	if failure, ok := errors.AsType[*remoteerr.RemoteClusterConnectionError](err); ok && error(failure) == err { //nolint:errorlint // A wrapper's words must stay.
		plain := *failure
		plain.Name, plain.BreakerOpen = "", false
		err = &plain
	}
	return printable.Line(err.Error())
}

func size(bytes int64) string {
	switch {
	case bytes < 1<<20:
		return fmt.Sprintf("%d KiB", bytes>>10)
	case bytes < 1<<30:
		return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
	default:
		return fmt.Sprintf("%.1f GiB", float64(bytes)/(1<<30))
	}
}

// timeLeft rounds down.
func timeLeft(left time.Duration) string {
	switch {
	case left <= 0:
		return "expired"
	case left < 2*time.Hour:
		return fmt.Sprintf("in %d min", left/time.Minute)
	case left < 48*time.Hour:
		return fmt.Sprintf("in %d hours", left/time.Hour)
	default:
		return fmt.Sprintf("in %d days", left/(24*time.Hour))
	}
}
