package main

import (
	"fmt"

	"github.com/goetcdpool/go-etcdpool/internal/printable"
)

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return printable.Line(err.Error())
}

func size(bytes int64) string {
	if bytes < 1<<20 {
		return fmt.Sprintf("%d KiB", bytes>>10)
	}
	return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
}
