//go:build linux

package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/goroce/roce/conformance/rxe/lab"
)

// A guest is an emulated machine with two processors and rxe.
type guest struct {
	*lab.Lab
	roce string
	port int // the last TCP port used
}

func labTrials() []trial {
	return []trial{
		{bench: bench{name: "lab-rxe", unit: gbits}, inLab: func(g *guest) (figures, error) {
			return g.writeBW("ib_write_bw -F -x "+lab.GIDIndex(g.Guest.IPv4), "")
		}},
		{bench: bench{name: "lab-write-64k", unit: gbits}, inLab: func(g *guest) (figures, error) {
			// rxe occupies the standard UDP port, so roce binds another.
			return g.writeBW(g.roce+" perf write_bw", "--bind "+g.Guest.IPv4.String()+":0")
		}},
	}
}

func bootGuest() (*guest, error) {
	if os.Geteuid() != 0 || os.Getenv("ROCE_RXE") == "" {
		return nil, skip("needs root, the lab and ROCE_RXE=1")
	}
	module, err := output(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/goroce/roce"))
	if err != nil {
		return nil, err
	}
	l, err := lab.Start(lab.Options{CPUs: 2})
	if err != nil {
		return nil, err
	}
	g := &guest{Lab: l, roce: filepath.Join(l.Dir, "roce"), port: 18515}
	build := exec.Command("go", "build", "-C", strings.TrimSpace(module), "-o", g.roce, "./cmd/roce")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if _, err := output(build); err != nil {
		g.stop()
		return nil, err
	}
	return g, nil
}

func (g *guest) stop() {
	if err := g.Stop(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
	}
}

// writeBW runs both ends of a tool in the guest, and reads the client's table.
func (g *guest) writeBW(tool, flags string) (figures, error) {
	const shortest = 4 // seconds: the stock tool leaves out the first and the last quarter, in whole seconds
	ctx, cancel := context.WithTimeout(background, *span+lab.Timeout)
	defer cancel()
	g.port++
	line := fmt.Sprintf("%s %s -s 65536 -m 4096 -D %.0f -p %d", tool, flags, max(math.Ceil(span.Seconds()), shortest), g.port)
	script := fmt.Sprintf(`%s >/dev/null & until grep -qi ':%04x ' /proc/net/tcp*; do sleep 0.2; done; %[1]s %[3]v && wait $!`, line, g.port, g.Guest.IPv4)
	table, err := output(g.Guest.Command(ctx, "sh", "-c", script))
	if err != nil {
		return nil, err
	}
	for row := range strings.Lines(table) {
		var size, iters, peak, mibs float64
		if _, err := fmt.Sscan(row, &size, &iters, &peak, &mibs); err == nil {
			return figures{value: mibs * mib * 8 / 1e9}, nil
		}
	}
	return nil, fmt.Errorf("no figures in %q", table)
}
