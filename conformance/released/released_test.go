package released

import (
	"archive/zip"
	"bufio"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const (
	release = "1a53ca1"
	root    = "../.."
	program = "conformance/released/peer"

	// timeout only ends a test that hangs.
	timeout = time.Minute
)

func TestStreamsAndTransfersInBothRoles(t *testing.T) {
	released, current := build(t, checkOut(t, release)), build(t, root)
	for name, key := range map[string]string{"plain": "", "encrypted": strings.Repeat("k", 32)} {
		t.Setenv("PEER_KEY", key)
		t.Run(name+" as server", func(t *testing.T) { talk(t, released, current) })
		t.Run(name+" as client", func(t *testing.T) { talk(t, current, released) })
	}
}

// checkOut returns a directory with the tree of a commit, and today's peer program in it.
func checkOut(t *testing.T, commit string) string {
	if command(t.Context(), root, "git", "cat-file", "-e", commit).Run() != nil {
		t.Skipf("needs a git checkout with commit %s", commit)
	}
	archive, tree := filepath.Join(t.TempDir(), "tree.zip"), t.TempDir()
	run(t, command(t.Context(), root, "git", "archive", "-o", archive, commit))
	files, err := zip.OpenReader(archive)
	check(t, err)
	defer files.Close()
	check(t, os.CopyFS(tree, files))
	check(t, os.RemoveAll(filepath.Join(tree, program)))
	check(t, os.CopyFS(filepath.Join(tree, program), os.DirFS(filepath.Join(root, program))))
	return tree
}

func build(t *testing.T, tree string) string {
	binary := filepath.Join(t.TempDir(), "peer")
	run(t, command(t.Context(), tree, "go", "build", "-trimpath", "-buildvcs=false", "-o", binary, "./"+program))
	return binary
}

func talk(t *testing.T, serverProgram, clientProgram string) {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	server := command(ctx, "", serverProgram)
	server.Stderr = t.Output()
	input, err := server.StdinPipe()
	check(t, err)
	output, err := server.StdoutPipe()
	check(t, err)
	check(t, server.Start())
	defer func() {
		check(t, input.Close())
		check(t, server.Wait())
	}()
	addrs, err := bufio.NewReader(output).ReadString('\n')
	check(t, err)
	run(t, command(ctx, "", clientProgram, strings.Fields(addrs)...))
}

func command(ctx context.Context, dir, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir = dir
	return cmd
}

func run(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, output)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
