package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/goroce/roce/transport"
)

const loopback = "127.0.0.1:0"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startServer(t *testing.T) (addr string) {
	r, w := io.Pipe()
	result := make(chan error, 1)
	go func() {
		defer w.Close()
		result <- run(t.Context(), loopback, []string{"serve"}, w)
	}()
	t.Cleanup(func() { check(t, <-result) })
	line, err := bufio.NewReader(r).ReadString('\n')
	check(t, err)
	return strings.TrimSpace(line)
}

func connect(t *testing.T) *client {
	dev, err := transport.Open(transport.Config{Addr: loopback})
	check(t, err)
	t.Cleanup(func() { dev.Close() })
	c, err := dial(t.Context(), dev, startServer(t))
	check(t, err)
	return c
}

func TestCommands(t *testing.T) {
	addr := startServer(t)
	var out strings.Builder
	kv := func(args ...string) error { return run(t.Context(), loopback, args, &out) }
	check(t, kv("put", addr, "colour", "red"))
	check(t, kv("put", addr, "colour", "blue"))
	if check(t, kv("get", addr, "colour")); out.String() != "blue\n" {
		t.Errorf("got %q", &out)
	}
	if err := kv("get", addr, "shape"); !errors.Is(err, errNotFound) {
		t.Errorf("a missing key gave %v", err)
	}
	if kv("put", addr, "long", strings.Repeat("x", entrySize)) == nil || kv("get") == nil {
		t.Error("bad arguments were taken")
	}
}

func TestFullTable(t *testing.T) {
	c := connect(t)
	for i := range slots {
		check(t, c.put(t.Context(), strconv.Itoa(i), strconv.Itoa(-i)))
	}
	if err := c.put(t.Context(), "one more", ""); err == nil {
		t.Error("a full table took a key")
	}
	for i := 0; i < slots/2; i += 10 { // some of these had to probe
		if value, err := c.get(t.Context(), strconv.Itoa(i)); value != strconv.Itoa(-i) {
			t.Errorf("key %d has %q (%v)", i, value, err)
		}
	}
}

func TestGetsAreNeverTorn(t *testing.T) {
	c := connect(t)
	value := func(i int) string { return strings.Repeat(string(rune('a'+i%26)), 200) }
	check(t, c.put(t.Context(), "k", value(0)))
	ctx, stop := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := 0; c.put(ctx, "k", value(i)) == nil; i++ {
		}
	})
	defer writer.Wait()
	defer stop()
	for range 100 {
		got, err := c.get(ctx, "k")
		if check(t, err); got != value(int(got[0]-'a')) {
			t.Fatalf("read %q", got)
		}
	}
}
