package rules_test

import (
	"testing"

	"github.com/goetcdpool/go-etcdpool/internal/rules"
)

func TestCount(t *testing.T) {
	for name, tc := range map[string]struct {
		incumbent uint64
		reported  []uint64
		want      rules.Vote
	}{
		"no votes leave the incumbent":    {7, []uint64{0, 0}, rules.Vote{Winner: 7}},
		"no votes and no incumbent":       {0, nil, rules.Vote{}},
		"the most votes win":              {7, []uint64{7, 8, 8}, rules.Vote{Winner: 8, For: 2, Against: 1}},
		"a tie goes to the incumbent":     {7, []uint64{8, 7}, rules.Vote{Winner: 7, For: 1, Against: 1}},
		"and otherwise to the first":      {7, []uint64{9, 8, 8, 9}, rules.Vote{Winner: 9, For: 2, Against: 2}},
		"silent members vote for nothing": {0, []uint64{0, 0, 8}, rules.Vote{Winner: 8, For: 1}},
	} {
		if got := rules.CountVotes(tc.incumbent, tc.reported); got != tc.want {
			t.Errorf("%s: got %+v, want %+v", name, got, tc.want)
		}
	}
}
