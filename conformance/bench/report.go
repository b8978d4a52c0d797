//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// results holds the outcome of each trial, by name.
type results map[string]outcome

type outcome struct {
	rounds []figures
	err    error
}

// A reading is a metric over all rounds.
type reading struct {
	value, low, high float64
	unit             string
}

func (r results) read(m metric) (reading, error) {
	o := r[m.trial]
	if o.err != nil {
		return reading{}, o.err
	}
	var all []float64
	for _, f := range o.rounds {
		all = append(all, m.of(f))
	}
	slices.Sort(all)
	return reading{m.over(all), all[0], all[len(all)-1], cmp.Or(m.unit, findTrial(m.trial).unit)}, nil
}

// ratio compares a row with its baseline within each round, since the machine's speed drifts between rounds.
func (r results) ratio(w row) float64 {
	var all []float64
	for i, base := range r[w.base.trial].rounds {
		all = append(all, w.ours.of(r[w.ours.trial].rounds[i])/w.base.of(base))
	}
	slices.Sort(all)
	return w.ours.over(all)
}

func (r reading) String() string {
	return number(r.value) + " " + strings.Replace(r.unit, usecs, "µs", 1)
}

// number formats x with three significant digits, but never rounds away digits before the point.
func number(x float64) string {
	if x == 0 || math.IsInf(x, 0) || math.IsNaN(x) {
		return fmt.Sprint(x)
	}
	return strconv.FormatFloat(x, 'f', min(max(2-int(math.Floor(math.Log10(math.Abs(x)))), 0), 5), 64)
}

var columns = []string{"Row", "Work", "Figure", "Range", "Baseline", "Ratio", "Target", "Result"}

// cells returns a row of the table, and whether nothing is wrong with it.
func (r results) cells(w row) (cells []string, ok bool) {
	var base reading
	ours, err := r.read(w.ours)
	if err == nil && w.base.trial != "" {
		base, err = r.read(w.base)
	}
	var baseline, ratio, goal, verdict string
	if w.target.relation != "" {
		goal = fmt.Sprint(w.target.relation, " ", w.target.limit)
	}
	if err != nil {
		_, skipped := errors.AsType[skip](err)
		if verdict = err.Error(); !skipped {
			verdict = "FAIL: " + strings.ReplaceAll(verdict, "|", "/")
		}
		return []string{w.name, w.work, "", "", w.base.trial, "", goal, verdict}, skipped
	}
	judged := ours.value
	if w.base.trial != "" {
		judged = r.ratio(w)
		baseline, ratio = fmt.Sprint(w.base.trial, ": ", base), number(judged)
	}
	if ok = goal == "" || w.target.metBy(judged); !ok {
		verdict = "FAIL"
	} else if goal != "" {
		verdict = "pass"
	}
	return []string{w.name, w.work, ours.String(), number(ours.low) + " to " + number(ours.high), baseline, ratio, goal, verdict}, ok
}

// printReport prints Markdown. Its error counts the rows that failed.
func printReport(out io.Writer, sections []section, got results) error {
	fmt.Fprintf(out, "%s. Medians of %d rounds of %v.\n", describeMachine(), *rounds, *span)
	failed := 0
	for _, s := range sections {
		table := [][]string{columns}
		for _, w := range s.rows {
			cells, ok := got.cells(w)
			if table = append(table, cells); !ok {
				failed++
			}
		}
		fmt.Fprintf(out, "\n### %s\n\n", s.title)
		printTable(out, table)
	}
	if failed > 0 {
		return fmt.Errorf("%d rows failed", failed)
	}
	return nil
}

// printTable aligns the columns, and leaves out those that have only a heading.
func printTable(out io.Writer, table [][]string) {
	lines := make([]string, len(table)+1)
	for column, heading := range table[0] {
		width := 0
		for _, cells := range table[1:] {
			width = max(width, utf8.RuneCountInString(cells[column]))
		}
		if width == 0 {
			continue
		}
		width = max(width, len(heading))
		lines[0] += fmt.Sprintf("| %-*s ", width, heading)
		lines[1] += "|" + strings.Repeat("-", width+2)
		for i, cells := range table[1:] {
			lines[i+2] += fmt.Sprintf("| %-*s ", width, cells[column])
		}
	}
	fmt.Fprintln(out, strings.Join(lines, "|\n")+"|")
}

func printNames(out io.Writer, sections []section) {
	for _, s := range sections {
		for _, r := range s.rows {
			fmt.Fprintf(out, "%-28s %-20s %s\n", r.name, r.base.trial, r.work)
		}
	}
}

func describeMachine() string {
	proc := func(name string) string {
		text, _ := os.ReadFile("/proc/" + name) // what cannot be read is left blank
		return strings.TrimSpace(string(text))
	}
	model := runtime.GOARCH
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindStringSubmatch(proc("cpuinfo")); match != nil {
		model = match[1]
	}
	return fmt.Sprintf("%d processors (%s), Linux %s, %s, net.core.rmem_max %s",
		runtime.NumCPU(), model, proc("sys/kernel/osrelease"), runtime.Version(), proc("sys/net/core/rmem_max"))
}
