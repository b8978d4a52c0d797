package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"strings"
	"testing"
)

const library = `package p
const Port = 4791
type Status int
const Flushed Status = 5
var ErrClosed error
func Open(addr string, more ...int) (*Device, error) { return nil, nil }
type Device struct{ base; n int }
func (*Device) Stats() {}
type base struct{ Name string }
func (*base) Close() error { return nil }
type Key struct{ v uint32 }
func (Key) String() string { return "" }
type Config struct{ MTU int "json:\"mtu\"" }
type Store interface{ Read(p []byte) int }
type Event interface{ event() }
`

const objects = `package main
type key struct{}
func (key) MarshalText() ([]byte, error) { return nil, nil }
type report struct{ Ports []port "json:\"ports\""; Key key "json:\"key\"" }
type port struct{ MTU int "json:\"mtu\"" }
`

const help = `Usage:
  roce perf [flags]

Available Commands:
  write       Measure WRITE

Flags:
  -h, --help         help for perf
      --json         print JSON
  -s, --size BYTES   of each message
`

const (
	same         = ""
	added        = "out of date"
	incompatible = "incompatible"
)

type change struct{ name, from, to, want string }

func TestLibraryChanges(t *testing.T) {
	checkChanges(t, library, []change{
		{"renamed parameter", "addr string", "address string", same},
		{"unexported field", "n int", "n int; buf []byte", same},
		{"new function", "var ErrClosed", "func Dial() {}; var ErrClosed", added},
		{"config grows", "{ MTU", "{ Tap func(); MTU", added},
		{"sealed interface grows", "{ event()", "{ Time() int; event()", added},
		{"removed function", "func Open", "func open", incompatible},
		{"changed parameter", "addr string", "addr []byte", incompatible},
		{"no longer variadic", "...int", "[]int", incompatible},
		{"changed result", "(*Device, error)", "(*Key, error)", incompatible},
		{"changed constant", "4791", "4792", incompatible},
		{"constant gains a type", "Port =", "Port uint16 =", incompatible},
		{"changed underlying type", "Status int", "Status uint8", incompatible},
		{"changed variable", "ErrClosed error", "ErrClosed *Key", incompatible},
		{"interface grows", "{ Read(", "{ Sync(); Read(", incompatible},
		{"interface becomes sealed", "{ Read(", "{ seal(); Read(", incompatible},
		{"changed interface method", "[]byte) int", "[]byte) int64", incompatible},
		{"changed field", "MTU int", "MTU uint", incompatible},
		{"changed tag", "mtu", "size", incompatible},
		{"removed promoted field", "Name string", "name string", incompatible},
		{"removed promoted method", "Close()", "shut()", incompatible},
		{"method needs a pointer", "func (Key)", "func (*Key)", incompatible},
		{"no longer comparable", "v uint32", "v []byte", incompatible},
	}, func(t *testing.T, source string) []string {
		lines, err := describePackage(compile(t, "p", source, nil))
		if err != nil {
			t.Fatal(err)
		}
		return lines
	})
}

func TestJSONChanges(t *testing.T) {
	checkChanges(t, objects, []change{
		{"renamed Go field", "MTU int", "Size uint16", same},
		{"new field", "{ MTU", `{ Up bool "json:\"up\""; MTU`, added},
		{"renamed field", "mtu", "size", incompatible},
		{"number to string", "MTU int", "MTU string", incompatible},
		{"string to object", "MarshalText", "marshal", incompatible},
		{"array to object", "[]port", "port", incompatible},
		{"may be left out", "mtu", "mtu,omitempty", incompatible},
	}, func(t *testing.T, source string) (lines []string) {
		for _, root := range jsonRoots(compile(t, "cmd", source, nil)) {
			lines = append(lines, describeJSON("", root.Type())...)
		}
		return lines
	})
}

func TestFlagChanges(t *testing.T) {
	checkChanges(t, help, []change{
		{"reworded", "BYTES   of each", "N   per", same},
		{"new short form", "    --json", "-j, --json", added},
		{"renamed flag", "--size", "--length", incompatible},
		{"lost short form", "-s, ", "    ", incompatible},
		{"needs a value", "--json ", "--json FILE", incompatible},
		{"renamed subcommand", "write", "put", incompatible},
	}, func(t *testing.T, text string) []string {
		lines, err := describeFlags("perf", func(command string) ([]byte, error) {
			if command != "perf" {
				return nil, nil
			}
			return []byte(text), nil
		})
		if err != nil {
			t.Fatal(err)
		}
		return lines
	})
}

func TestInternalTypeIsRefused(t *testing.T) {
	engine := compile(t, "internal/engine", "package engine; type Host int", nil)
	pkg := compile(t, "p", `package p; import "`+engine.Path()+`"; func Open(engine.Host) {}`, engine)
	if _, err := describePackage(pkg); err == nil {
		t.Error("a function that takes an internal type was recorded")
	}
}

// checkChanges records the original, and then takes each change through a check
// and both ways of rewriting.
func checkChanges(t *testing.T, original string, changes []change, describe func(*testing.T, string) []string) {
	for _, c := range changes {
		t.Run(c.name, func(t *testing.T) {
			if !strings.Contains(original, c.from) {
				t.Fatalf("no %q to change", c.from)
			}
			file := filepath.Join(t.TempDir(), "record.txt")
			expect := func(lines []string, allow permission, want string) {
				t.Helper()
				if err := reconcile(file, lines, allow); (err == nil) != (want == same) || err != nil && !strings.Contains(err.Error(), want) {
					t.Fatalf("with %+v: got %v, want %q", allow, err, want)
				}
			}
			expect(describe(t, original), permission{write: true}, same)
			changed := describe(t, strings.Replace(original, c.from, c.to, 1))
			expect(changed, permission{}, c.want)
			if c.want == incompatible {
				expect(changed, permission{write: true}, incompatible)
				expect(changed, permission{}, incompatible)
			}
			expect(changed, permission{write: true, breaking: c.want == incompatible}, same)
			expect(changed, permission{}, same)
		})
	}
}

type soleImport struct{ *types.Package }

func (s soleImport) Import(string) (*types.Package, error) { return s.Package, nil }

func compile(t *testing.T, folder, source string, imported *types.Package) *types.Package {
	t.Helper()
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "source.go", source, 0)
	if err != nil {
		t.Fatal(err)
	}
	pkg, err := (&types.Config{Importer: soleImport{imported}}).Check(modulePrefix+folder, files, []*ast.File{file}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return pkg
}
