package main

import (
	"bufio"
	"context"
	"io"
	"regexp"
	"strings"
	"sync"
	"testing"
)

// An outcome is what one run of the program left behind.
type outcome struct {
	status         int
	stdout, stderr string
}

func execute(ctx context.Context, stdin io.Reader, args ...string) outcome {
	var stdout, stderr strings.Builder
	status := run(ctx, args, stdin, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

func roce(t *testing.T, args ...string) outcome {
	return execute(t.Context(), strings.NewReader(""), args...)
}

// succeeds checks that the run ended well, and printed each of texts.
func (o outcome) succeeds(t *testing.T, texts ...string) {
	t.Helper()
	if o.status != 0 {
		t.Fatalf("exit status %d: %s%s", o.status, o.stdout, o.stderr)
	}
	for _, text := range texts {
		if !strings.Contains(o.stdout, text) {
			t.Errorf("no %q in:\n%s", text, o.stdout)
		}
	}
}

// fails checks that the run ended badly, with one line that has the cause.
func (o outcome) fails(t *testing.T, cause string) {
	t.Helper()
	if o.status == 0 || strings.Count(o.stderr, "\n") != 1 || !strings.Contains(o.stderr, cause) {
		t.Errorf("exit status %d and %q, want a failure and one line with %q", o.status, o.stderr, cause)
	}
}

func TestRoot(t *testing.T) {
	roce(t).succeeds(t, "Available Commands", "decode")
	roce(t, "--version").succeeds(t, "roce version ", " go1.")
	roce(t, "completion", "bash").succeeds(t, "__start_roce")
	roce(t, "decod").fails(t, "Did you mean this? decode")
	roce(t, "decode", "--jsn").fails(t, "unknown flag: --jsn (see roce decode --help)")
}

// A server is a command that runs in the background.
type server struct {
	firstLine string
	interrupt context.CancelFunc
	wait      func() outcome
	reported  <-chan struct{} // is closed once it has printed a row of figures, or has ended
}

var figures = regexp.MustCompile(`(?m)^ \d`)

// serve returns once the command has printed a line, as a server does when it is
// ready, or has ended.
func serve(t *testing.T, args ...string) server {
	ctx, interrupt := context.WithCancel(t.Context())
	printed, stdout := io.Pipe()
	var o outcome
	var running sync.WaitGroup
	running.Go(func() {
		defer stdout.Close()
		var stderr strings.Builder
		o.status = run(ctx, args, strings.NewReader(""), stdout, &stderr)
		o.stderr = stderr.String()
	})
	lines := bufio.NewReader(printed)
	first, _ := lines.ReadString('\n')
	reported := make(chan struct{})
	running.Go(func() {
		o.stdout = first
		for err := error(nil); err == nil && !figures.MatchString(o.stdout); {
			var line string
			line, err = lines.ReadString('\n')
			o.stdout += line
		}
		close(reported)
		rest, _ := io.ReadAll(lines)
		o.stdout += string(rest)
	})
	t.Cleanup(running.Wait)
	return server{first, interrupt, func() outcome { running.Wait(); return o }, reported}
}

// lastWord is where a server says how to reach it.
func (s server) lastWord() string {
	return strings.TrimSpace(s.firstLine[strings.LastIndexByte(s.firstLine, ' ')+1:])
}

func TestAnErrorHasNoControlCharacters(t *testing.T) {
	roce(t, "put", "--bind", "127.0.0.1:0", "127.0.0.1", "a\x1b[2Jb\u009bc\a").fails(t, "a?[2Jb?c?")
}
