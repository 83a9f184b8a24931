package main

import (
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
)

const missed = "**no**"

func with(base, changes figures) figures {
	f := maps.Clone(base)
	maps.Copy(f, changes)
	return f
}

func TestFleetIsJudgedOnlyAtTheTargetsSizeAndLength(t *testing.T) {
	full := figures{"clusters": 3500}
	idle := with(full, figures{"idle": 600, "idle cpu": 0.007, "idle request get namespaces": 6, "idle request etcd Range": 18})
	silent := with(full, figures{"silent passes": 30000, "silent p99": 0.1, "silent noticed": 1})
	for name, test := range map[string]struct {
		figures figures
		want    []string
	}{
		"nothing measured":        {full, nil},
		"twice the baseline":      {with(full, figures{"baseline": 20, "connect": 40, "reconnect": 41, "restart": 39}), []string{met, missed, met}},
		"no baseline":             {with(full, figures{"connect": 40}), nil},
		"a small fleet":           {figures{"clusters": 350, "baseline": 2, "connect": 4, "reconnect": 5}, []string{notShown, notShown}},
		"down or dialled twice":   {with(full, figures{"restart down": 1, "restart member down": 0, "restart redialled": 1}), []string{missed, met, missed}},
		"p99 in two round trips":  {silent, []string{met}},
		"p99 above them":          {with(silent, figures{"silent p99": 0.101}), []string{missed}},
		"p99 is a failure":        {with(silent, figures{"silent p99": math.Inf(1)}), []string{missed}},
		"p99 of a short window":   {with(silent, figures{"silent passes": 29999}), []string{notShown}},
		"the tenth stayed up":     {with(silent, figures{"silent noticed": 0}), []string{notShown}},
		"idle":                    {idle, []string{met, met, met}},
		"idle at a higher cost":   {with(idle, figures{"idle cpu": 0.0071}), []string{missed, met, met}},
		"idle with fewer probes":  {with(idle, figures{"idle request get namespaces": 5.5, "idle request etcd Range": 17}), []string{met, missed, missed}},
		"idle with no probes":     {with(full, figures{"idle": 600, "idle cpu": 0.001}), []string{met, missed, missed}},
		"idle for a short time":   {with(idle, figures{"idle": 599, "idle cpu": 1}), []string{notShown, notShown, notShown}},
		"as light as Cluster API": {with(full, figures{"pool bytes": 300, "capi bytes": 300}), []string{met}},
		"heavier":                 {with(full, figures{"pool bytes": 301, "capi bytes": 300}), []string{missed}},
		"no Cluster API":          {with(full, figures{"pool bytes": 1}), nil},
	} {
		t.Run(name, func(t *testing.T) {
			if got := fleetTable([]figures{test.figures}); verdicts(got) != strings.Join(test.want, ", ") {
				t.Errorf("want the verdicts %q, got:\n%s", test.want, got)
			}
		})
	}
}

func TestGrowthIsJudgedFromTheSmallFleetToTheFullOne(t *testing.T) {
	for name, test := range map[string]struct {
		from, to, bytes float64
		want            string
	}{
		"within a tenth":   {350, 3500, 109, met},
		"more":             {350, 3500, 111, missed},
		"a small last one": {350, 1000, 100, notShown},
		"a large first":    {3000, 3500, 100, notShown},
	} {
		t.Run(name, func(t *testing.T) {
			got := fleetTable([]figures{{"clusters": test.from, "pool bytes": 100}, {"clusters": test.to, "pool bytes": test.bytes}})
			if verdicts(got) != test.want {
				t.Errorf("want the verdict %q, got:\n%s", test.want, got)
			}
		})
	}
}

func TestMoreThanOneFailureInAHundredIsTheP99(t *testing.T) {
	for failures, want := range map[int]float64{1: 0.05, 2: math.Inf(1)} {
		f := figures{}
		f.noteLatency("calm", slices.Concat(slices.Repeat([]float64{math.Inf(1)}, failures), slices.Repeat([]float64{0.05}, 100-failures)))
		if f["calm p99"] != want || f["calm failures"] != float64(failures) {
			t.Errorf("with %d failures, got %v, want the p99 %v", failures, f, want)
		}
	}
}

func TestCalibrationJudgesBothDirectionsAndEveryRequest(t *testing.T) {
	heavy := figures{"clusters": 100, "idle": 60, "calm passes": 6000, "pool bytes": 100, "connect request list nodes": 1}
	for name, test := range map[string]struct {
		changes figures
		want    []string
	}{
		"alike":             {figures{"pool bytes": 119}, []string{met, met}},
		"dearer":            {figures{"pool bytes": 121}, []string{missed, met}},
		"cheaper":           {figures{"pool bytes": 79}, []string{missed, met}},
		"fewer requests":    {figures{"connect request list nodes": 0.9}, []string{met, missed}},
		"another request":   {figures{"connect request watch nodes": 1}, []string{met, met, missed}},
		"a short window":    {figures{"idle": 30}, []string{notShown, notShown}},
		"too few clusters":  {figures{"clusters": 20}, []string{notShown, notShown}},
		"on one side alone": {figures{"connect cpu": 1}, []string{met, met}},
	} {
		t.Run(name, func(t *testing.T) {
			if got := calibrationTable(with(heavy, test.changes), heavy); verdicts(got) != strings.Join(test.want, ", ") {
				t.Errorf("want the verdicts %q, got:\n%s", test.want, got)
			}
		})
	}
}
