package etcdadmin

import (
	"fmt"
	"testing"
)

func TestWhoseDataAgrees(t *testing.T) {
	// busy is a member that went from entry 100 to 110, and has so many revisions fewer than entries.
	busy := func(lost int64) position {
		return position{early: point{100, 100 - lost}, late: point{110, 110 - lost}}
	}
	lagging := position{early: point{40, 40}, late: point{50, 50}}
	for name, tc := range map[string]struct {
		positions []position
		digests   map[uint64]digest
		want      string
	}{
		"all agree":                        {[]position{busy(0), busy(0), busy(0)}, map[uint64]digest{1: {hash: 7}, 2: {hash: 7}, 3: {hash: 7}}, "[1 2 3]"},
		"one has lost many writes":         {[]position{busy(0), busy(50), busy(0)}, nil, "[1 3]"},
		"one has many of its own":          {[]position{busy(0), busy(-50), busy(0)}, nil, "[1 3]"},
		"few lost writes show in the hash": {[]position{busy(0), busy(2), busy(0)}, map[uint64]digest{1: {hash: 7}, 2: {hash: 8}, 3: {hash: 7}}, "[1 3]"},
		"one only lags":                    {[]position{busy(0), lagging, busy(0)}, nil, "[1 2 3]"},
		"one of two has lost writes":       {[]position{busy(0), busy(50)}, nil, "[]"},
		"lost writes, and rot in another":  {[]position{busy(0), busy(50), busy(0)}, map[uint64]digest{1: {hash: 7}, 3: {hash: 8}}, "[]"},
		"other histories do not compare":   {[]position{busy(0), busy(0)}, map[uint64]digest{1: {hash: 7}, 2: {compacted: 5, hash: 8}}, "[1 2]"},
	} {
		for i := range tc.positions {
			tc.positions[i].member.ID = uint64(i + 1)
		}
		if got := fmt.Sprint(comparison{positions: tc.positions, digests: tc.digests}.agreeing()); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}
