//go:build linux

package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"time"
)

var (
	span     = flag.Duration("t", 2*time.Second, "time per trial")
	rounds   = flag.Int("n", 5, "rounds, of which the median counts")
	profiles = flag.String("cpuprofile", "", "write TRIAL.client.pprof and TRIAL.server.pprof into this `folder`")
	chart    = flag.String("svg", "", "also measure a range of message sizes, and draw them in this `file`")
	wide     = flag.Bool("wide", false, "time each interface at odd sizes, in place of the usual rows")
	list     = flag.Bool("list", false, "print the names of the rows, and run nothing")
)

func main() {
	flag.Parse()
	if role := os.Getenv(roleVariable); role != "" {
		playRole(role, flag.Args())
		return
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	if flag.NArg() > 1 || *rounds < 1 || *span < 10*time.Millisecond {
		return errors.New("want flags and then one pattern, with -n at least 1 and -t at least 10ms")
	}
	pattern, err := regexp.Compile(flag.Arg(0))
	if err != nil {
		return err
	}
	sections := allSections()
	if *wide {
		sections = []section{wideSection()}
	}
	sections = selectRows(sections, pattern)
	names := trialsOf(sections)
	if *chart != "" {
		names = append(names, chartTrials()...)
	}
	switch {
	case len(names) == 0:
		return fmt.Errorf("no row matches %q; see -list", pattern)
	case *list:
		printNames(os.Stdout, sections)
		return nil
	case *profiles != "":
		if err := os.MkdirAll(*profiles, 0o755); err != nil {
			return err
		}
	}
	got := measure(names)
	_ = os.RemoveAll(commands) // the system cleans up what is left
	err = printReport(os.Stdout, sections, got)
	if *chart != "" {
		err = errors.Join(err, writeChart(*chart, got))
	}
	return err
}

// measure runs the named trials. Those in the lab come last and by themselves, so that the lab's emulator
// takes no processor time from the others.
func measure(names []string) results {
	var onHost, inLab []trial
	for _, t := range allTrials() {
		switch {
		case !slices.Contains(names, t.name):
		case t.inLab != nil:
			inLab = append(inLab, t)
		default:
			onHost = append(onHost, t)
		}
	}
	got := make(results)
	got.collect(onHost, trial.runOnHost)
	if len(inLab) > 0 {
		g, err := bootGuest()
		got.collect(inLab, func(t trial) (figures, error) {
			if err != nil {
				return nil, err
			}
			return t.inLab(g)
		})
		if err == nil {
			g.stop()
		}
	}
	return got
}

// collect runs trials in turn, round after round. One that fails is not run again.
func (r results) collect(trials []trial, run func(trial) (figures, error)) {
	for round := 1; round <= *rounds; round++ {
		for _, t := range trials {
			o := r[t.name]
			if o.err != nil {
				continue
			}
			f, err := run(t)
			r[t.name] = outcome{append(o.rounds, f), err}
			news := fmt.Sprintf("%s %s", number(f[value]), t.unit)
			if err != nil {
				news = err.Error()
			}
			fmt.Fprintf(os.Stderr, "%d/%d %-26s %s\n", round, *rounds, t.name, news)
		}
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T { check(err); return v }
