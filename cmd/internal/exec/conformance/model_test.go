//go:build linux && (amd64 || arm64)

package conformance

import (
	"flag"
	"fmt"
	"testing"
)

var (
	modelFirst = flag.Int("model.first", 1, "the first seed of TestModel")
	modelSeeds = flag.Int("model.seeds", 4, "how many seeds TestModel plays in each of its settings")
)

// TestModel runs testdata/model.c, which conformance/rxe/exec also runs on rxe.
func TestModel(t *testing.T) {
	compileVerbs(t, "model", "model.c", "-O2")
	const faults = "--loss 3% --reorder 2% --duplicate 2%"
	for _, c := range []struct{ name, flags, options string }{
		{"plain", "", ""},
		{"signals", "", "signals"},
		{"checked", "--check", ""},
		{"faults", faults, "lossy"},
		{"faults and signals without extensions", faults + " --no-extensions", "lossy signals"},
	} {
		t.Run(c.name, func(t *testing.T) {
			// Each seed has a job of its own, so that it can be repeated alone with the same faults.
			for seed := *modelFirst; seed < *modelFirst+*modelSeeds; seed++ {
				want(t, fmt.Sprintf("roce exec %s --seed %d -- model %[2]d 1 %s", c.flags, seed, c.options), 0, "agree with the model")
			}
		})
	}
}
