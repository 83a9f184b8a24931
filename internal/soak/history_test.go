//go:build soak

package soak

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

// This file checks that the calls on the shared keys are linearizable.

const (
	// checkLimit is how long the checker may take over one key between two restores.
	checkLimit = time.Minute
	// enoughSuccesses is how many reads, writes and swaps, each, make a history
	// worth checking. A tenth of all calls must succeed as well.
	enoughSuccesses = 10
)

var (
	errNotLinearizable = errors.New("the history is not linearizable")
	errCheckTimedOut   = errors.New("the check of the history timed out")
	errFewSuccesses    = errors.New("the history has too few successes to prove anything")
)

type verb string

const (
	read  verb = "read"
	write verb = "write"
	swap  verb = "swap"
)

var allVerbs = []verb{read, write, swap}

// operation is one call on a shared key.
type operation struct {
	client int
	verb   verb
	key    string
	// value is unique. A swap writes it only if the key holds expect.
	value, expect string

	began, ended time.Duration
	found        string // what the key held before a successful read or swap
	err          error
}

// changes reports whether an operation that succeeded has written its value.
func (op operation) changes() bool {
	return op.verb == write || op.verb == swap && op.found == op.expect
}

func (op operation) String() string {
	text := fmt.Sprintf("%v to %v: client %d: %s", op.began, op.ended, op.client, op.verb)
	if op.verb != read {
		text += fmt.Sprintf(" %q", op.value)
	}
	if op.verb == swap {
		text += fmt.Sprintf(" for %q", op.expect)
	}
	switch {
	case op.err != nil:
		return fmt.Sprintf("%s: %v", text, op.err)
	case op.verb != write:
		return fmt.Sprintf("%s: found %q", text, op.found)
	default:
		return text
	}
}

// applyTo is the model. It returns whether op can take place while its key holds a
// value, and what the key holds then.
func (op operation) applyTo(held string) (possible bool, next string) {
	possible = op.verb == write || op.err != nil || op.found == held
	if op.verb == write || op.verb == swap && op.expect == held {
		return possible, op.value
	}
	return possible, held
}

// history is the operations so far. It begins with a split.
type history struct {
	mu    sync.Mutex
	spans []span
}

// span is the part of a history between two restores.
type span struct {
	initial map[string]string
	byKey   map[string][]operation
}

// split begins a span in which the keys start with these values.
func (h *history) split(values map[string]string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.spans = append(h.spans, span{initial: values, byKey: map[string][]operation{}})
}

func (h *history) record(op operation) {
	h.mu.Lock()
	defer h.mu.Unlock()
	byKey := h.spans[len(h.spans)-1].byKey
	byKey[op.key] = append(byKey[op.key], op)
}

// check returns nil if the history is linearizable, and has at least so many
// reads, writes and swaps that changed a key.
func (h *history) check(limit time.Duration, least int) error {
	var errs []error
	if n := h.count(); min(n.reads, n.writes, n.swaps) < least || 10*n.successes < n.calls {
		errs = append(errs, fmt.Errorf("%w: %v", errFewSuccesses, n))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for i, s := range h.spans {
		for _, key := range slices.Sorted(maps.Keys(s.byKey)) {
			if err := linearize(s.initial[key], relevant(s.byKey[key]), limit); err != nil {
				errs = append(errs, fmt.Errorf("%s after %d restores: %w", key, i, err))
			}
		}
	}
	return errors.Join(errs...)
}

// relevant returns the operations that the checker has to place. A failed read
// says nothing, and an unsent change is left out so that its value is illegal.
//
// A change with an unknown outcome may take place at any later time. If no one has
// seen its value it fits last of all, so leaving it out changes no verdict. Each
// would double the search.
func relevant(ops []operation) []operation {
	seen := map[string]bool{}
	for _, op := range ops {
		seen[op.found], seen[op.expect] = true, true
	}
	return slices.DeleteFunc(slices.Clone(ops), func(op operation) bool {
		return op.err != nil && (op.verb == read || outcomeOf(op.err) == unsent || !seen[op.value])
	})
}

func linearize(initial string, ops []operation, limit time.Duration) error {
	model := porcupine.Model{
		Init: func() any { return initial },
		Step: func(held, op, _ any) (bool, any) { return op.(operation).applyTo(held.(string)) },
	}
	timed := make([]porcupine.Operation, len(ops))
	for i, op := range ops {
		timed[i] = porcupine.Operation{Input: op, Call: int64(op.began), Return: int64(op.ended)}
		if op.err != nil {
			timed[i].Return = math.MaxInt64
		}
	}
	switch result, info := porcupine.CheckOperationsVerbose(model, timed, limit); result {
	case porcupine.Ok:
		return nil
	case porcupine.Illegal:
		return fmt.Errorf("%w: %s", errNotLinearizable, explain(ops, slices.Concat(info.PartialLinearizations()...)))
	default:
		return fmt.Errorf("%w after %v", errCheckTimedOut, limit)
	}
}

// explain shows how the longest legal order ends, and the first success that it
// has no place for. An order is a list of indexes into ops.
func explain(ops []operation, orders [][]int) string {
	longest := slices.MaxFunc(append(orders, nil), func(a, b []int) int { return cmp.Compare(len(a), len(b)) })
	lines := []string{"no order goes on from"}
	for _, i := range longest[max(len(longest)-4, 0):] {
		lines = append(lines, "  "+ops[i].String())
	}
	for i, op := range ops {
		if op.err == nil && !slices.Contains(longest, i) {
			lines = append(lines, "to", "  "+op.String())
			break
		}
	}
	return strings.Join(lines, "\n")
}

// tally counts a history's calls. Its swaps are those that changed a key.
type tally struct{ calls, successes, reads, writes, swaps, openEnded int }

func (h *history) count() (n tally) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range h.spans {
		for _, ops := range s.byKey {
			for _, op := range ops {
				n.add(op)
			}
		}
	}
	return n
}

func (n *tally) add(op operation) {
	n.calls++
	if op.err != nil {
		if op.verb != read && outcomeOf(op.err) == unknown {
			n.openEnded++
		}
		return
	}
	n.successes++
	switch {
	case op.verb == read:
		n.reads++
	case op.verb == write:
		n.writes++
	case op.changes():
		n.swaps++
	}
}

func (n tally) String() string {
	return fmt.Sprintf("%d of %d calls succeeded, with %d reads, %d writes and %d swaps that changed a key; %d changes are open-ended",
		n.successes, n.calls, n.reads, n.writes, n.swaps, n.openEnded)
}
