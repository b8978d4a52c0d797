// Command apicheck compares the module's public interface with the record in api/. That interface consists of
// promises: the exported names of the library, and the subcommands, flags and JSON fields of the command. Run
// apicheck in the module's root:
//
//	go run ./internal/dev/apicheck            # fail on any difference
//	go run ./internal/dev/apicheck -w         # record additions
//	go run ./internal/dev/apicheck -w -break  # record incompatible changes as well
//
// The record has one promise a line, worded so that a compatible change only adds
// lines and an incompatible one loses at least one.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
)

func main() {
	var allow permission
	flag.BoolVar(&allow.write, "w", false, "rewrite the record")
	flag.BoolVar(&allow.breaking, "break", false, "with -w, accept incompatible changes")
	flag.Parse()
	if err := run(allow); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

type permission struct{ write, breaking bool }

func run(allow permission) error {
	m, err := loadModule()
	if err != nil {
		return err
	}
	library, err := describeLibrary(m)
	if err != nil {
		return err
	}
	command, err := describeCommand(m)
	if err != nil {
		return err
	}
	return errors.Join(reconcile("api/library.txt", library, allow), reconcile("api/command.txt", command, allow))
}

// reconcile compares file with lines, and returns an error if they differ. If allow permits the change, it
// rewrites the file instead.
func reconcile(file string, lines []string, allow permission) error {
	text, err := os.ReadFile(file)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	slices.Sort(recorded)
	lines = slices.Compact(slices.Sorted(slices.Values(lines)))
	lost, added := missing("- ", recorded, lines), missing("+ ", lines, recorded)
	switch {
	case allow.write && (lost == "" || allow.breaking):
		return os.WriteFile(file, []byte(strings.Join(lines, "\n")+"\n"), 0o666)
	case lost != "":
		return fmt.Errorf("%s: incompatible change:%s%s", file, lost, added)
	case added != "":
		return fmt.Errorf("%s is out of date (go run ./internal/dev/apicheck -w):%s", file, added)
	}
	return nil
}

// missing returns the lines that are not in others, each with mark before it. The others must be sorted.
func missing(mark string, lines, others []string) string {
	var list strings.Builder
	for _, line := range lines {
		if _, found := slices.BinarySearch(others, line); !found {
			list.WriteString("\n" + mark + line)
		}
	}
	return list.String()
}
