package main

import (
	"context"
	"io"
	"strings"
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
