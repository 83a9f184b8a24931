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
	idle := with(full, figures{"idle": 600, "idle cpu": 0.008, "idle request get namespaces": 6})
	silent := with(full, figures{"silent passes": 30000, "silent p99": 1, "silent noticed": 1})
	quick := figures{"clusters": 1000, "calm passes": 30000, "calm p99": 0.1}
	for name, test := range map[string]struct {
		figures figures
		want    []string
	}{
		"nothing measured":       {full, nil},
		"a small fleet":          {figures{"clusters": 350, "connect down": 0, "pool bytes": 1}, []string{notShown, notShown}},
		"down or wrong":          {with(full, figures{"restart down": 1, "restart member down": 0, "restart wrong": 1}), []string{missed, met, missed}},
		"p99 in a second":        {silent, []string{met}},
		"p99 above it":           {with(silent, figures{"silent p99": 1.01}), []string{missed}},
		"p99 is a failure":       {with(silent, figures{"silent p99": math.Inf(1)}), []string{missed}},
		"one pass failed":        {with(silent, figures{"silent failures": 1}), []string{met, missed}},
		"p99 of a short window":  {with(silent, figures{"silent passes": 29999}), []string{notShown}},
		"the tenth stayed up":    {with(silent, figures{"silent noticed": 0}), []string{notShown}},
		"a quick fleet":          {quick, []string{notShown, met}},
		"a slow one of its size": {with(quick, figures{"calm p99": 0.101}), []string{notShown, missed}},
		"idle":                   {idle, []string{met}},
		"idle at a higher cost":  {with(idle, figures{"idle cpu": 0.0081}), []string{missed}},
		"idle for a short time":  {with(idle, figures{"idle": 599, "idle cpu": 1}), []string{notShown}},
		"light":                  {with(full, figures{"pool bytes": 545 * kib}), []string{met}},
		"heavier":                {with(full, figures{"pool bytes": 546 * kib}), []string{missed}},
	} {
		t.Run(name, func(t *testing.T) {
			if got := fleetTable([]figures{test.figures}); verdicts(got) != strings.Join(test.want, ", ") {
				t.Errorf("want the verdicts %q, got:\n%s", test.want, got)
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
