package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestRun(t *testing.T) {
	data, err := os.ReadFile("main.go")
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := run(t.Context(), &out, "main.go"); err != nil || out.String() != fmt.Sprintf("%x  main.go\n", sha256.Sum256(data)) {
		t.Errorf("got %q and %v", &out, err)
	}
}
