package links

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/internal/dev/race"
)

var seeds = flag.Int("links.seeds", 0, "take every case with so many seeds, instead of the quick ones with one")

const tooMuchForRace = "moves gigabytes to measure rates in virtual time; the run without the race detector does that"

// A table collects the figures of a test, and prints them when that has ended.
type table struct {
	t *testing.T

	mu            sync.Mutex
	rows, columns []string
	cells         map[[2]string][]string
}

func newTable(t *testing.T, title string) *table {
	if race.Enabled {
		t.Skip(tooMuchForRace)
	}
	tb := &table{t: t, cells: make(map[[2]string][]string)}
	t.Cleanup(func() {
		if testing.Verbose() {
			fmt.Printf("\n%s\n\n%s\n", title, tb)
		}
	})
	return tb
}

// A trial is one figure of a table. The worst over all seeds is printed.
type trial struct {
	row, column, name string // a cell may have several figures, which name tells apart

	quick       bool    // it is run by default
	least, most float64 // the target is one of these
	run         func(t *testing.T, seed uint64) float64
}

func (tb *table) add(tr trial) {
	if *seeds == 0 && !tr.quick {
		return
	}
	cell, place := tb.reserve(tr.row, tr.column)
	name := strings.NewReplacer("/s", "", " ", "", ",", "_").Replace
	tb.t.Run(name(tr.row)+"/"+name(tr.column)+"/"+tr.name, func(t *testing.T) {
		t.Parallel()
		var figures []float64
		for seed := range uint64(max(1, *seeds)) {
			synctest.Test(t, func(t *testing.T) { figures = append(figures, tr.run(t, seed+1)) })
		}
		worst := slices.Min(figures)
		if tr.most > 0 {
			worst = slices.Max(figures)
		}
		text := fmt.Sprintf("%.2f", worst)
		if worst < tr.least || tr.most > 0 && worst > tr.most {
			t.Errorf("the seeds gave %.3f, and the target is %v", figures, max(tr.least, tr.most))
			text = "**" + text + "**"
		}
		tb.mu.Lock()
		defer tb.mu.Unlock()
		tb.cells[cell][place] = text
	})
}

// reserve makes a place for a figure, so that the order of a cell is that of the calls.
func (tb *table) reserve(row, column string) (cell [2]string, place int) {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	if !slices.Contains(tb.rows, row) {
		tb.rows = append(tb.rows, row)
	}
	if !slices.Contains(tb.columns, column) {
		tb.columns = append(tb.columns, column)
	}
	cell = [2]string{row, column}
	tb.cells[cell] = append(tb.cells[cell], "-")
	return cell, len(tb.cells[cell]) - 1
}

// String returns the table as Markdown.
func (tb *table) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "| | %s |\n|---|%s\n", strings.Join(tb.columns, " | "), strings.Repeat("---|", len(tb.columns)))
	for _, row := range tb.rows {
		fmt.Fprintf(&b, "| %s |", row)
		for _, column := range tb.columns {
			fmt.Fprintf(&b, " %s |", strings.Join(tb.cells[[2]string{row, column}], ", "))
		}
		b.WriteByte('\n')
	}
	return b.String()
}
