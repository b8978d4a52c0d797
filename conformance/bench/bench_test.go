//go:build linux

package main

import (
	"encoding/xml"
	"errors"
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// TestMain lets the test binary stand in for the program's other processes.
func TestMain(m *testing.M) {
	if os.Getenv(roleVariable) != "" {
		main()
		return
	}
	flag.Parse()
	os.Exit(m.Run())
}

func TestRowsAndTrialsMatch(t *testing.T) {
	var trials []string
	for _, trial := range allTrials() {
		trials = append(trials, trial.name)
	}
	used := append(trialsOf(append(allSections(), wideSection())), chartTrials()...)
	slices.Sort(trials)
	slices.Sort(used)
	if used = slices.Compact(used); !slices.Equal(trials, used) {
		t.Errorf("the trials are\n%v\nbut the rows and the chart use\n%v", trials, used)
	}
}

func TestPatternBringsItsBaselines(t *testing.T) {
	got := trialsOf(selectRows(allSections(), regexp.MustCompile("^write-64k$")))
	if want := []string{"write-64k", ceiling}; !slices.Equal(got, want) {
		t.Errorf("trials %v, want %v", got, want)
	}
}

func valuesOf(values ...float64) (o outcome) {
	for _, v := range values {
		o.rounds = append(o.rounds, figures{value: v})
	}
	return o
}

func TestVerdicts(t *testing.T) {
	got := results{
		"write-1m": valuesOf(30, 10, 18), "tcp-bulk": valuesOf(40, 10, 20), "read-1m": valuesOf(0),
		"lab-rxe": {err: skip("no lab")}, "send-1m": {err: errors.New("crashed")},
	}
	for want, c := range map[string]struct {
		row row
		ok  bool
	}{
		"18.0 Gbit/s,10.0 to 30.0,tcp-bulk: 20.0 Gbit/s,0.900,≥ 0.9,pass": {ratio("write-1m", "", "tcp-bulk", atLeast(0.9)), true},
		"0.900,≥ 0.91,FAIL":                    {ratio("write-1m", "", "tcp-bulk", atLeast(0.91)), false},
		"0.900,< 0.9,FAIL":                     {ratio("write-1m", "", "tcp-bulk", under(0.9)), false},
		"NaN,≤ 1,FAIL":                         {ratio("read-1m", "", "read-1m", atMost(1)), false},
		"30.0 Gbit/s,10.0 to 30.0,,,≤ 20,FAIL": {alone("", "", valueOf("write-1m").highest(), atMost(20)), false},
		"skipped: no lab":                      {ratio("write-1m", "", "lab-rxe", atLeast(1)), true},
		"FAIL: crashed":                        {ratio("send-1m", "", "tcp-bulk", target{}), false},
	} {
		if cells, ok := got.cells(c.row); ok != c.ok || !strings.HasSuffix(strings.Join(cells, ","), want) {
			t.Errorf("cells %q and %v, want them to end in %q and %v", cells, ok, want, c.ok)
		}
	}
}

func TestChart(t *testing.T) {
	got := make(results)
	for i, name := range chartTrials() {
		got[name] = valuesOf(float64(i+1) / 3)
	}
	path := filepath.Join(t.TempDir(), "chart.svg")
	if err := writeChart(path, got); err != nil {
		t.Fatal(err)
	}
	var svg struct {
		Points []struct {
			Y float64 `xml:"cy,attr"`
		} `xml:"g>circle"`
	}
	if err := xml.Unmarshal(must(os.ReadFile(path)), &svg); err != nil || len(svg.Points) != len(got) {
		t.Fatalf("%d points of %d, and error %v", len(svg.Points), len(got), err)
	}
	for _, p := range svg.Points {
		if p.Y < plotTop || p.Y > plotBottom {
			t.Errorf("a point at height %v is outside the plot", p.Y)
		}
	}
}

// TestTwoProcesses checks the plumbing, and no speed.
func TestTwoProcesses(t *testing.T) {
	*span = 200 * time.Millisecond
	for _, name := range []string{"tcp-rtt", "read-rtt", "stream-rtt"} {
		f, err := findTrial(name).runOnHost()
		if _, heard := f[serverSide+cores]; err != nil || !heard || f[value] <= 0 || f[p99] < f[value] {
			t.Errorf("%s: figures %v, error %v", name, f, err)
		}
	}
}
