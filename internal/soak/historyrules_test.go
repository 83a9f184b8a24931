//go:build soak

package soak

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file tests the checker on made-up histories, in which the key "k" starts as "0".

var (
	errUnsent    = &remoteerr.RemoteClusterConnectionError{Reason: remoteerr.Refused}
	errMaybeSent = &remoteerr.RemoteClusterConnectionError{Reason: remoteerr.Timeout, MaybeSent: true}
)

func reads(found string) operation  { return operation{verb: read, key: "k", found: found} }
func writes(value string) operation { return operation{verb: write, key: "k", value: value} }
func swaps(expect, value, found string) operation {
	return operation{verb: swap, key: "k", expect: expect, value: value, found: found}
}

func (op operation) failing(err error) operation {
	op.found, op.err = "", err
	return op
}

// lasting has an operation overlap the next n.
func (op operation) lasting(n int) operation {
	op.ended = time.Duration(n)
	return op
}

func (op operation) on(key string) operation {
	op.key = key
	return op
}

// madeUp returns a history whose operations begin one after another. restored is
// the value with which each span but the first begins.
func madeUp(restored string, spans ...[]operation) *history {
	h, initial, now := &history{}, "0", time.Duration(0)
	for _, ops := range spans {
		h.split(map[string]string{"k": initial})
		for _, op := range ops {
			op.began, op.ended = now, now+op.ended
			h.record(op)
			now++
		}
		initial = restored
	}
	return h
}

func TestWhichHistoriesAreLinearizable(t *testing.T) {
	type ops = []operation
	for _, tc := range []struct {
		name       string
		ops, after ops // after is what follows a restore to "a"
		legal      bool
	}{
		{name: "reads follow writes and swaps", legal: true, ops: ops{reads("0"), writes("a"), reads("a"), swaps("a", "b", "a"), reads("b")}},
		{name: "a stale read", ops: ops{writes("a"), reads("0")}},
		{name: "a read from the future", ops: ops{reads("a"), writes("a")}},
		{name: "reads during a write find the old value and then the new", legal: true, ops: ops{writes("a").lasting(2), reads("0"), reads("a")}},
		{name: "and not the other way round", ops: ops{writes("a").lasting(2), reads("a"), reads("0")}},
		{name: "keys are apart", legal: true, ops: ops{writes("a").on("other"), reads("0"), reads("a").on("other")}},
		{name: "a swap that finds another value changes nothing", legal: true, ops: ops{swaps("x", "a", "0"), reads("0")}},
		{name: "so its value is never seen", ops: ops{swaps("x", "a", "0"), reads("a")}},
		{name: "two swaps of one value", ops: ops{swaps("0", "a", "0").lasting(1), swaps("0", "b", "0")}},
		{name: "a resent swap finds its own value", ops: ops{swaps("0", "a", "a")}},
		{name: "a resent write comes back", ops: ops{writes("a").lasting(3), reads("a"), writes("b"), reads("a")}},

		{name: "a MaybeSent write may never take place", legal: true, ops: ops{writes("a").failing(errMaybeSent), reads("0")}},
		{name: "or long after it has returned", legal: true, ops: ops{writes("a").failing(errMaybeSent), reads("0"), writes("b"), reads("a")}},
		{name: "but not before it began", ops: ops{reads("a"), writes("a").failing(errMaybeSent)}},
		{name: "and not twice", ops: ops{writes("a").failing(errMaybeSent), reads("a"), writes("b"), reads("a")}},
		{name: "a failed swap may be the one to see it", legal: true, ops: ops{writes("a").failing(errMaybeSent), swaps("0", "b", "a")}},
		{name: "or a swap that is MaybeSent too", legal: true, ops: ops{writes("a").failing(errMaybeSent), swaps("a", "b", "").failing(errMaybeSent), reads("b")}},
		{name: "a MaybeSent swap still compares", ops: ops{swaps("x", "a", "").failing(errMaybeSent), reads("a")}},
		{name: "etcd's own timeout is open-ended too", legal: true, ops: ops{writes("a").failing(rpctypes.ErrTimeout), reads("0"), reads("a")}},
		{name: "an unsent write changes nothing", legal: true, ops: ops{writes("a").failing(errUnsent), reads("0")}},
		{name: "an unsent write appears", ops: ops{writes("a").failing(errUnsent), reads("a")}},
		{name: "an unsent swap appears", ops: ops{swaps("0", "a", "").failing(errUnsent), reads("a")}},
		{name: "a failed read says nothing", legal: true, ops: ops{writes("a"), reads("").failing(errMaybeSent), reads("a")}},

		{name: "a restore goes back", legal: true, ops: ops{writes("a"), writes("b")}, after: ops{reads("a")}},
		{name: "what it has undone is seen", ops: ops{writes("a"), writes("b")}, after: ops{reads("b")}},
		{name: "a MaybeSent write outlives it", ops: ops{writes("a"), writes("b").failing(errMaybeSent)}, after: ops{reads("b")}},
		{name: "it excuses nothing before it", ops: ops{writes("a"), reads("0")}, after: ops{reads("a")}},
	} {
		err := madeUp("a", tc.ops, tc.after).check(checkLimit, 0)
		if tc.legal && err != nil || !tc.legal && !errors.Is(err, errNotLinearizable) {
			t.Errorf("%s: legal is %v, and got: %v", tc.name, tc.legal, err)
		}
	}
}

func TestAHistoryNeedsEnoughSuccesses(t *testing.T) {
	enough := []operation{reads("0"), writes("a"), swaps("a", "b", "a")}
	failures := func(n int) []operation { return slices.Repeat([]operation{writes("x").failing(errUnsent)}, n) }
	for _, tc := range []struct {
		name string
		ops  []operation
		want error
	}{
		{"one of each", enough, nil},
		{"nothing", nil, errFewSuccesses},
		{"no read", enough[1:], errFewSuccesses},
		{"no write", []operation{reads("0"), swaps("0", "b", "0")}, errFewSuccesses},
		{"no swap that changes the key", []operation{reads("0"), writes("a"), swaps("0", "b", "a")}, errFewSuccesses},
		{"a tenth", slices.Concat(enough, failures(27)), nil},
		{"under a tenth", slices.Concat(enough, failures(28)), errFewSuccesses},
	} {
		if err := madeUp("", tc.ops).check(checkLimit, 1); !errors.Is(err, tc.want) {
			t.Errorf("%s: got %v, want %v", tc.name, err, tc.want)
		}
	}
}

// manyWrites returns 40 changed copies of a write, and then a read that no order explains.
func manyWrites(change func(operation) operation) *history {
	var ops []operation
	for i := range 40 {
		ops = append(ops, change(writes("v"+strconv.Itoa(i))))
	}
	return madeUp("", append(ops, slices.Repeat([]operation{reads("never written")}, 5)...))
}

func TestACheckThatTimesOutFails(t *testing.T) {
	h := manyWrites(func(op operation) operation { return op.lasting(100) })
	if err := h.check(10*time.Millisecond, 0); !errors.Is(err, errCheckTimedOut) {
		t.Errorf("got %v", err)
	}
}

func TestOpenEndedWritesThatNoOneSeesDoNotSlowTheCheck(t *testing.T) {
	h := manyWrites(func(op operation) operation { return op.failing(errMaybeSent) })
	if err := h.check(10*time.Second, 0); !errors.Is(err, errNotLinearizable) {
		t.Errorf("got %v", err)
	}
}

func TestAnIllegalHistoryNamesTheCallAtFault(t *testing.T) {
	err := madeUp("", []operation{writes("a"), writes("b"), reads("a"), reads("b")}).check(checkLimit, 0)
	if want := "write \"b\"\nto\n  2ns to 2ns: client 0: read: found \"a\""; err == nil || !strings.HasSuffix(err.Error(), want) {
		t.Errorf("got %v, want it to end with %s", err, want)
	}
}
