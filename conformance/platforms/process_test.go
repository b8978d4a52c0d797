package platforms

import (
	"context"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/transport"
)

var (
	arch = flag.String("arch", runtime.GOARCH, "the second process's `GOARCH`")
	dial = flag.String("dial", "", "be the second process, and connect to the first at this `address`")

	// Between byte orders, qemu-user garbles the segment sizes of GSO and GRO.
	portable = flag.Bool("portable", false, "use no offloads in this process")
)

// timeout only ends a test that hangs.
const timeout = time.Minute

// TestExchange starts a second process, which runs this test too.
func TestExchange(t *testing.T) {
	if *dial != "" {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		conn, err := open(t).Dial(ctx, *dial)
		check(t, err)
		exchange(ctx, t, conn, *arch)
		return
	}
	argv := program(t)
	listener, err := open(t).Listen(":0")
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()

	argv = append(argv, "-test.run=^TestExchange$", "-dial", listener.Addr().String(), "-arch", runtime.GOARCH)
	var second sync.WaitGroup
	second.Go(func() {
		if output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
			t.Errorf("the %s process: %v:\n%s", *arch, err, output)
			cancel()
		}
	})
	defer func() {
		if t.Failed() {
			cancel()
		}
		second.Wait()
	}()
	conn, err := listener.Accept(ctx)
	check(t, err)
	exchange(ctx, t, conn, *arch)
}

// program returns the command that runs this package's tests on the chosen
// architecture.
func program(t *testing.T) []string {
	if *arch == runtime.GOARCH {
		self, err := os.Executable()
		check(t, err)
		return []string{self}
	}
	binary := filepath.Join(t.TempDir(), "platforms.test")
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", binary)
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH="+*arch)
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building for %s: %v:\n%s", *arch, err, output)
	}
	if *arch == "386" && runtime.GOARCH == "amd64" {
		return []string{binary}
	}
	name := *arch
	if other, ok := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[name]; ok {
		name = other
	}
	return []string{"qemu-" + name + "-static", binary, "-portable"}
}

func open(t *testing.T) *transport.Device {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0", Portable: *portable})
	check(t, err)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
