package main

import (
	"strings"
	"testing"
)

func TestTableJudgesOnlyWhatWasMeasured(t *testing.T) {
	for name, test := range map[string]struct {
		pool, limit figures
		want        string
	}{
		"met":      {figures{"rtt50": 0.055}, figures{"rtt50": 0.05}, "| 600 ms | 55 ms | 50 ms | 10.9× | 1.1× | ≤ 1.15× the limit | yes |"},
		"missed":   {figures{"rtt50": 0.06}, figures{"rtt50": 0.05}, "| 10× | 1.2× | ≤ 1.15× the limit | **no** |"},
		"no bound": {figures{"rtt50": 0.06}, nil, "| 60 ms | – | 10× | – | ≤ 1.15× the limit | – |"},
		"no pool":  {nil, figures{"rtt50": 0.05}, "| – | 50 ms | – | – | ≤ 1.15× the limit | – |"},
	} {
		t.Run(name, func(t *testing.T) {
			got := comparisonTable(figures{"rtt50": 0.6}, test.pool, test.limit)
			if !strings.HasSuffix(got, test.want+"\n") || strings.Count(got, "\n") != 3 {
				t.Errorf("want one row that ends in %s, got:\n%s", test.want, got)
			}
		})
	}
}

func TestQuantileIsTheNearestRank(t *testing.T) {
	for q, want := range map[float64]float64{0: 1, 0.5: 3, 0.8: 4, 0.99: 5} {
		if got := quantile([]float64{5, 1, 4, 2, 3}, q); got != want {
			t.Errorf("quantile %v is %v, want %v", q, got, want)
		}
	}
}
