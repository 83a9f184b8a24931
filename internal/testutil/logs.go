package testutil

import (
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
)

// Logs records what is logged, one line for each call, in funcr's format:
//
//	name "level"=0 "msg"="connected" "cluster"="default/c1"
//
// The zero value is ready for use.
type Logs struct {
	mu    sync.Mutex
	lines []string
}

// Logger returns a logger that records errors, and messages up to verbosity.
func (l *Logs) Logger(verbosity int) logr.Logger {
	return funcr.New(func(name, args string) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.lines = append(l.lines, strings.TrimSpace(name+" "+args))
	}, funcr.Options{Verbosity: verbosity})
}

// Lines returns the lines that contain all of parts, oldest first.
func (l *Logs) Lines(parts ...string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.lines), func(line string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
	})
}

// String returns all lines.
func (l *Logs) String() string { return strings.Join(l.Lines(), "\n") }

// Reset forgets all lines.
func (l *Logs) Reset() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = nil
}
