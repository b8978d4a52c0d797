//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The program starts itself with a role in this environment variable.
const (
	roleVariable = "ROCE_BENCH_ROLE"
	serverRole   = "server"
	clientRole   = "client"
	spinnerRole  = "spinner"
)

// addrVariable names the environment variable with the address to bind to. If it is empty, loopback is used.
const addrVariable = "ROCE_BENCH_ADDR"

func ownAddr() string { return cmp.Or(os.Getenv(addrVariable), "127.0.0.1") + ":0" }

// notes are the figures of this process.
var notes struct {
	sync.Mutex
	figures figures
	last    []func() // called just before the report, to note final figures
}

func note(name string, figure float64) {
	notes.Lock()
	defer notes.Unlock()
	notes.figures[name] = figure
}

func noteLast(f func()) {
	notes.Lock()
	defer notes.Unlock()
	notes.last = append(notes.last, f)
}

// playRole is the main function of a child process. Its args are the trial's name and, for a client, the
// server's address.
//
// A server or a client prints one line when it starts, and one line with its figures. A client prints the
// figures when it is done, and a server when its standard input ends. The parent writes two bytes to that
// input, to mark the start and the end of the trial's middle half. The process exits when the input ends, so
// that it cannot outlive its parent.
func playRole(role string, args []string) {
	if role == spinnerRole {
		spin(args[1])
		return
	}
	t := findTrial(args[0])
	notes.figures = make(figures)
	if *profiles != "" {
		check(pprof.StartCPUProfile(must(os.Create(filepath.Join(*profiles, t.name+"."+role+".pprof")))))
	}
	marked := make(chan struct{})
	go func() {
		if role == serverRole {
			t.server()
			return
		}
		fmt.Println("started")
		note(value, t.client(args[1]))
		<-marked
		report()
	}()
	awaitMark()
	from := readUsage()
	awaitMark()
	to := readUsage()
	note(cores, to.coresSince(from))
	note(allocations, float64(to.mallocs-from.mallocs)/to.at.Sub(from.at).Seconds())
	close(marked)
	if awaitMark(); role == serverRole {
		report()
	}
}

// awaitMark waits for the parent's next byte, or for the end of the input.
func awaitMark() { _, _ = os.Stdin.Read(make([]byte, 1)) }

func report() {
	pprof.StopCPUProfile()
	notes.Lock()
	last := notes.last
	notes.Unlock()
	for _, f := range last {
		f()
	}
	notes.Lock()
	defer notes.Unlock()
	check(json.NewEncoder(os.Stdout).Encode(notes.figures))
}

// usage is what this process has used up to some moment.
type usage struct {
	at      time.Time
	cpu     time.Duration // user and system
	mallocs uint64
}

func readUsage() usage {
	var m runtime.MemStats
	var r unix.Rusage
	runtime.ReadMemStats(&m)
	check(unix.Getrusage(unix.RUSAGE_SELF, &r))
	return usage{time.Now(), time.Duration(r.Utime.Nano() + r.Stime.Nano()), m.Mallocs}
}

func (u usage) coresSince(from usage) float64 {
	return (u.cpu - from.cpu).Seconds() / u.at.Sub(from.at).Seconds()
}

// medianRTT calls roundTrip for the span and returns its median time in microseconds.
func medianRTT(roundTrip func()) float64 {
	var took []time.Duration
	for end := time.Now().Add(*span); time.Now().Before(end); {
		start := time.Now()
		roundTrip()
		took = append(took, time.Since(start))
	}
	return noteTimes(took)
}

// noteTimes notes the 99th percentile and returns the median, in microseconds.
func noteTimes(took []time.Duration) float64 {
	slices.Sort(took)
	note(p99, micros(took[len(took)*99/100]))
	return micros(took[len(took)/2])
}

func micros(d time.Duration) float64 { return float64(d) / 1e3 }
