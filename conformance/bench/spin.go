//go:build linux

package main

import (
	"context"
	"fmt"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// amongSpinners runs a trial while a process spins on every core that we may use.
func amongSpinners(t trial) (figures, error) {
	var ours unix.CPUSet
	if err := unix.SchedGetaffinity(0, &ours); err != nil {
		return nil, err
	}
	for core, left := 0, ours.Count(); left > 0; core++ {
		if !ours.IsSet(core) {
			continue
		}
		spinner, _, err := t.start(context.Background(), nil, spinnerRole, strconv.Itoa(core))
		if err != nil {
			return nil, err
		}
		defer spinner.stop()
		left--
	}
	return t.runPair(nil, nil)
}

// spin keeps a core busy until the input ends.
func spin(core string) {
	go func() {
		runtime.LockOSThread()
		var only unix.CPUSet
		only.Set(must(strconv.Atoi(core)))
		check(unix.SchedSetaffinity(0, &only))
		fmt.Println("started")
		for { //nolint:staticcheck // to spin is its job
		}
	}()
	awaitMark()
}
