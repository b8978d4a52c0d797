package main

import (
	"strings"
	"testing"
)

func TestRun(t *testing.T) {
	var out strings.Builder
	if err := run(&out); err != nil || out.String() != "hello, gopher, by HTTP/1.1\n" {
		t.Errorf("got %q and %v", &out, err)
	}
}
