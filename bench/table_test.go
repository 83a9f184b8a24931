package main

import (
	"math"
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

// verdicts returns the last cell of each row that has a verdict in it.
func verdicts(table string) string {
	var found []string
	for line := range strings.Lines(table) {
		for _, verdict := range []string{met, notShown, "**no**"} {
			if strings.HasSuffix(line, "| "+verdict+" |\n") {
				found = append(found, verdict)
			}
		}
	}
	return strings.Join(found, ", ")
}

func TestOverloadIsMetOnlyUnderTheFullLoad(t *testing.T) {
	for name, test := range map[string]struct {
		offered, served, etcd, after float64
		want                         string
	}{
		"met":         {5, 0.99, 0.051, 0.09, "yes, yes, yes"},
		"missed":      {5, 0.89, 0.06, 0.11, "**no**, **no**, **no**"},
		"a weak load": {3, 0.99, 0.051, 0.11, "not shown, not shown, **no**"},
		"not run":     {math.NaN(), 0.99, 0.051, 0.09, ""},
	} {
		t.Run(name, func(t *testing.T) {
			got := overloadTable(figures{
				"overload 1s offered": test.offered, "overload 1s served": test.served, "overload 1s etcd": test.etcd, "overload 1s after": test.after,
				"overload 1s calm etcd": 0.05, "overload 1s calm api": 0.05, "overload 1s token": 0.05,
			})
			if verdicts(got) != test.want {
				t.Errorf("want the verdicts %q, got:\n%s", test.want, got)
			}
		})
	}
}

func TestOutageIsMetOnlyIfItWasCovered(t *testing.T) {
	for name, test := range map[string]struct {
		figures figures
		want    string
	}{
		"covered":     {figures{"covered": 1, "api worst": 0.3, "etcd worst": 2.1}, "yes, **no**"},
		"not covered": {figures{"covered": 0, "api worst": 0.3, "etcd worst": 2.1}, "not shown, **no**"},
		"no samples":  {figures{"covered": 1}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			if got := outageTable([]*outage{{figures: test.figures}}); verdicts(got) != test.want {
				t.Errorf("want the verdicts %q, got:\n%s", test.want, got)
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
