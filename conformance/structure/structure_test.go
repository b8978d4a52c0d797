package structure

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	root   = "../.."
	prefix = "github.com/goroce/roce/"
)

// layers are all the packages of the library and the command, from the bottom up.
// Each may import only those in earlier rows.
var layers = [][]string{
	{"internal/crc", "internal/chans", "internal/prefetch"},
	{"packet", "internal/enum", "internal/fifo", "internal/backoff", "internal/congestion", "internal/memfault", "internal/pcap", "internal/ports"},
	{"packet/mad", "gid", "internal/hello", "internal/link", "internal/selective", "internal/verbs"},
	{"internal/udp", "internal/cm", "internal/packing", "internal/sched", "internal/seal"},
	{"internal/path", "internal/simnet"},
	{"internal/peer"},
	{"internal/engine"},
	{"mr"},
	{"qp/internal/protocol"},
	{"qp"},
	{"transport/internal/conn"},
	{"transport"},
	{"transport/stream/internal/framing", "transport/transfer/internal/control", "transport/transfer/internal/indirect"},
	{"transport/capture", "transport/rocetest", "transport/stream", "transport/transfer"},
	{"cmd/internal/stall", "cmd/internal/exec/abi", "cmd/internal/exec/faults", "cmd/internal/exec/loopback", "cmd/internal/exec/repeats", "cmd/internal/exec/status"},
	{"cmd/internal/handshake", "cmd/internal/exec/child", "cmd/internal/exec/control", "cmd/internal/exec/netlink", "cmd/internal/exec/sysfs"},
	{"cmd/internal/exec/checker"},
	{"cmd/internal/exec/supervisor", "cmd/internal/exec/uverbs", "cmd/internal/exec/rdmacm"},
	{"cmd/internal/exec", "cmd/internal/decode", "cmd/internal/demo", "cmd/internal/files", "cmd/internal/perftest", "cmd/internal/pingpong", "cmd/internal/rping"},
	{"cmd/roce"},
}

// networks lists the importers of each network. All the rest knows only package link.
var networks = map[string][]string{"internal/udp": {"transport", "cmd/internal/exec", "cmd/roce"}, "internal/simnet": {"transport/rocetest"}}

func layerOf(folder string) int {
	return slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, folder) })
}

// forTests reports whether a folder serves only tests and CI. It may import anything.
func forTests(folder string) bool {
	return strings.HasPrefix(folder, "internal/dev/") || slices.Contains(strings.Split(folder, "/"), "conformance")
}

func TestImportsPointOneWay(t *testing.T) {
	imports := readImports(t)
	for _, folder := range slices.Concat(layers...) {
		if imports[folder] == nil {
			t.Errorf("there is no package %s", folder)
		}
	}
	for folder, deps := range imports {
		if forTests(folder) {
			continue
		}
		if layerOf(folder) < 0 {
			t.Errorf("%s has no place among the layers", folder)
			continue
		}
		for _, dep := range deps {
			if forTests(dep) || layerOf(dep) >= layerOf(folder) {
				t.Errorf("%s imports %s, which is not below it", folder, dep)
			}
			if importers, isNetwork := networks[dep]; isNetwork && !slices.Contains(importers, folder) {
				t.Errorf("%s imports %s, which only %s may", folder, dep, importers)
			}
		}
	}
}

// A package's folder tells on which side of the public packages it lies.
func TestFoldersKeepToTheirSide(t *testing.T) {
	for _, folder := range slices.Concat(layers...) {
		var misplaced bool
		switch layer := layerOf(folder); {
		case strings.HasPrefix(folder, "cmd/"):
			misplaced = layer <= layerOf("transport/stream")
		case strings.HasPrefix(folder, "internal/"):
			misplaced = layer >= layerOf("mr")
		case strings.HasPrefix(folder, "transport/internal/"):
			misplaced = layer <= layerOf("qp") || layer >= layerOf("transport")
		}
		if misplaced {
			t.Errorf("%s is in the wrong folder for its layer", folder)
		}
	}
}

// impure matches a lock, a clock, a log, a socket or a goroutine, and the packages that have those.
var impure = regexp.MustCompile(`\b(sync\.(RW)?Mutex|atomic\.[A-Z]|time\.(Now|Since|Until|After|New|Sleep)|zap\.|net\.|(engine|sched|link|peer)\.[A-Z])|(?m)^\s*go `)

func TestTheProtocolIsOnlyStateMachines(t *testing.T) {
	found := func(pattern string) (all [][]byte) {
		names, _ := filepath.Glob(filepath.Join(root, pattern)) // the pattern is well-formed
		for _, name := range names {
			text, err := os.ReadFile(name)
			if err != nil {
				t.Fatal(err)
			}
			all = append(all, impure.FindAll(text, -1)...)
		}
		return all
	}
	if inProtocol := found("qp/internal/protocol/*.go"); inProtocol != nil || found("qp/*.go") == nil {
		t.Errorf("the protocol has %q, or this test is blind to what package qp has", inProtocol)
	}
}

// heavy matches what costs megabytes, or belongs to the command or to tests.
var heavy = regexp.MustCompile(`(?m)^(github.com/spf13/.*|github.com/google/gopacket/.*|testing)$`)

func TestLibraryLinksLittle(t *testing.T) {
	readImports(t) // so that a cached result does not outlive a change of the source
	for _, system := range []string{"linux", "darwin", "windows", "freebsd"} {
		if found := heavy.FindAllString(linked(t, system, "transport", "transport/stream"), -1); found != nil {
			t.Errorf("on %s, transport and stream link %v", system, found)
		}
	}
	if !heavy.MatchString(linked(t, "linux", "cmd/roce")) {
		t.Error("the command links cobra, but this test does not see it")
	}
}

// "go install" refuses a module that has either directive.
func TestModuleHasNoReplace(t *testing.T) {
	text, err := os.ReadFile(filepath.Join(root, "go.mod"))
	if err != nil {
		t.Fatal(err)
	}
	if line := regexp.MustCompile(`(?m)^\s*(replace|exclude)\b.*`).Find(text); line != nil {
		t.Errorf("go.mod has %q", line)
	}
}

// linked lists, one a line, the packages in a program that imports folders.
func linked(t *testing.T, system string, folders ...string) string {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skipf("needs the go command: %v", err)
	}
	list := exec.CommandContext(t.Context(), "go", "list", "-deps")
	for _, folder := range folders {
		list.Args = append(list.Args, prefix+folder)
	}
	list.Env = append(os.Environ(), "GOOS="+system, "GOARCH=amd64", "CGO_ENABLED=0")
	output, err := list.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v:\n%s", list, err, output)
	}
	return string(output)
}

// A graph has, for each of the module's folders, those that it imports.
type graph map[string][]string

// readImports reads the files of every system, but not tests or other modules.
func readImports(t *testing.T) graph {
	g, tree := make(graph), os.DirFS(root)
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		if entry.IsDir() {
			if _, err := fs.Stat(tree, name+"/go.mod"); err == nil || entry.Name() == "testdata" || entry.Name()[0] == '.' {
				return fs.SkipDir
			}
			return nil
		}
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(root, name), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		deps := append([]string{}, g[path.Dir(name)]...)
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value) // the parser has checked it
			if dep, ours := strings.CutPrefix(imported, prefix); ours {
				deps = append(deps, dep)
			}
		}
		g[path.Dir(name)] = deps
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return g
}
